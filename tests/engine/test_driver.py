from functools import partial

import pytest
from models import ops, parse, slimmed

import onnxkit
from onnxkit import op

RELU = "g (float[N] x) => (float[N] y) { a = Relu(x) [last] y = Abs(a) }"


def test_rules_that_undo_each_other_are_named():
    @onnxkit.rule(lambda x: op.Abs(x))
    def there(b, x):
        return b.Sign(x)

    @onnxkit.rule(lambda x: op.Sign(x))
    def back(b, x):
        return b.Abs(x)

    with pytest.raises(onnxkit.RuleError, match=r"keep firing: (there, back|back, there)"):
        slimmed(RELU, rules=there + back)


def test_a_rule_that_declines_leaves_no_trace():
    @onnxkit.rule("Abs")
    def hesitate(b, node):
        b.Mul(b.Neg(node.inputs[0]), 3)
        return b.decline("on second thought")

    result = slimmed(RELU, rules=hesitate)
    assert not result.changed and not result.model.graph.initializers
    assert len(result.model.graph[0].outputs[0].uses()) == 1
    assert [str(refusal) for refusal in result.report.refusals] == ["hesitate at Abs 'last': on second thought"]


def test_a_replacement_keeps_the_names_of_the_value_and_the_node():
    @onnxkit.rule(lambda x: op.Abs(op.Relu(x)))
    def drop_abs(b, x):
        return b.Max(x, 0)

    (node,) = slimmed(RELU, rules=drop_abs).model.graph
    assert (node.op_type, node.name, node.outputs[0].name) == ("Max", "last", "y")


def test_an_op_that_the_target_does_not_run_is_not_built():
    @onnxkit.rule(lambda c, x: op.And(c, x))
    def choose(b, c, x):
        return b.Where(c, x, c)

    result = slimmed("g (bool[N] c, bool[N] x) => (bool[N] y) { y = And(c, x) }", rules=choose)
    assert "does not run Where" in result.report.refusals[0].reason


def test_rules_reach_into_loop_and_scan_bodies():
    text = """g (float[T,2] x, float[2] s) => (float[2] y, float[T,2] z) <int64 n = {2}, bool go = {1}> {
        y = Loop(n, go, s) <body = b (int64 i, bool c, float[2] p) => (bool d, float[2] q)
            { d = Identity(c) a = Neg(p) e = Neg(a) q = Tanh(e) }>
        z = Scan(x) <num_scan_inputs = 1, body = b (float[2] r) => (float[2] o)
        { k = Cast<to=1>(r) o = Add(k, s) }> }"""
    assert ops(slimmed(text)) == {"Loop": 1, "Identity": 1, "Tanh": 1, "Scan": 1, "Add": 1}


def test_skip_leaves_a_rule_out():
    text = "g (float[N] x) => (float[N] y) { a = Identity(x) y = Relu(a) }"
    assert ops(slimmed(text, skip="remove_identity")) == {"Identity": 1, "Relu": 1}
    with pytest.raises(onnxkit.OptionError, match="did you mean 'remove_identity'"):
        slimmed(text, skip="remove_identiy")


def test_rules_leave_an_unknown_opset_alone():
    model = parse("g (float[N] x) => (float[N] y) { a = Cast<to=1>(x) y = Relu(a) }", opset=99, ir_version=10)
    assert ops(onnxkit.slim(model, verify=False)) == {"Cast": 1, "Relu": 1}


def test_a_node_with_an_unknown_attribute_is_left_alone():
    model = parse("g (float[N] x) => (float[N] y) { a = Identity<twist=1>(x) y = Relu(a) }")
    assert ops(onnxkit.slim(model, verify=False)) == {"Identity": 1, "Relu": 1}


def test_before_ir_version_4_listed_weights_are_constants():
    model = parse("g (float[N] x, float k = {2}) => (float[N] y) { n = Neg(k) y = Mul(x, n) }", opset=8, ir_version=3)
    assert ops(onnxkit.slim(model, strict=True)) == {"Mul": 1}


def chain(op_text, count):
    nodes = " ".join(op_text.format(new=f"x{index + 1}", old=f"x{index}") for index in range(count))
    return f"g (float[N,2] x0) => (float[a,b] x{count}) {{ {nodes} }}"


def fan(count):
    nodes = " ".join(f"a{index} = LeakyRelu<alpha={index // 2}.0>(s)" for index in range(count))
    terms = ", ".join(f"a{index}" for index in range(count))
    return f"g (float[N] x) => (float[N] y) {{ s = Identity(x) {nodes} y = Sum({terms}) }}"


@pytest.mark.parametrize(
    "text_of",
    [
        fan,
        partial(chain, "{new} = Identity({old})"),
        partial(chain, "{new} = Transpose({old})"),
        partial(chain, "{new}n = Neg({old}) {new}m = Neg({new}n) {new} = Add({new}m, x0)"),
    ],
)
def test_visits_grow_as_the_graph_does(text_of):
    def visits(count):
        seen = []
        spy = onnxkit.rule(name="spy")(lambda b, node: seen.append(node))
        onnxkit.apply_rules(onnxkit.load(parse(text_of(count))), spy + onnxkit.DEFAULT_RULES)
        return len(seen)

    assert visits(100) >= 100 and visits(400) <= 4.2 * visits(100)
