"""Each feature of the pattern language, with a match and its near misses."""

import math

import numpy as np
import pytest
from models import ops, parse

import onnxkit
from onnxkit import op, rule
from onnxkit.testing import assert_declines, assert_rewrites

example = op.domain("com.example")


def model(body, constants="", inputs="float[2,3] x, float[2,3] z", outputs="float[2,3] y", opset=17):
    weights = f"<{constants}>" if constants else ""
    return parse(f"g ({inputs}) => ({outputs}) {weights} {{ {body} }}", opset, {"com.example": 1})


def captures(pattern, *text, **more):
    """What the function gets at each match, with values by name. Misses give their reasons instead."""
    names = pattern.__code__.co_varnames[: pattern.__code__.co_argcount]
    found = []

    def plain(item):
        if isinstance(item, list):
            return [*map(plain, item)]
        return item.tolist() if isinstance(item, np.ndarray) else getattr(item, "name", item)

    def note(*given):
        if (match := tuple(map(plain, given))) not in found:
            found.append(match)

    probe = rule(pattern)(eval(f"lambda b, {', '.join(names)}: note({', '.join(names)})", {"note": note}))
    misses = onnxkit.explain(probe, model(*text, **more)).misses
    return found or misses[0].reason


def test_commutative_operands_match_in_either_order():
    swish = lambda x: x * op.Sigmoid(x)  # noqa: E731
    assert captures(swish, "s = Sigmoid(x) y = Mul(x, s)") == [("x",)]
    assert captures(swish, "s = Sigmoid(x) y = Mul(s, x)") == [("x",)]
    assert captures(swish, "s = Sigmoid(x) y = Mul(s, z)") == "x would be both 'z' and 'x'"
    assert "'s' comes from Tanh, not Sigmoid" in captures(swish, "s = Tanh(x) y = Mul(s, x)")
    assert captures(lambda x: op.Max(x, 0.0), "y = Max(c, x)", "float c = {0}") == [("x",)]
    assert "not a constant" in captures(lambda x: x - 1, "y = Sub(c, x)", "float c = {1}")


def test_python_operators_stand_for_ops():
    body = "a = Neg(x) p = Pow(two, a) d = Div(two, p) s = Sub(two, d) m = MatMul(s, w) y = Mul(m, two)"
    pattern = lambda x, w: np.float64(2) * ((2 - 2 / 2**-x) @ w)  # noqa: E731
    assert captures(pattern, body, "float two = {2}, float[3,3] w = random") == [("x", "w")]


@pytest.mark.parametrize(
    ("wanted", "constant", "matches"),
    [
        (0, "float c = {0}", True),
        (0, "float c = {1e-9}", False),
        (0, "float c = {-0.0}", False),
        (1e-60, "float c = {0}", False),
        (0.1, "float c = {0.1}", True),
        (1, "float[1,1] c = {1}", True),
        (1, "float[1,1,1] c = {1}", False),
        (1, "float[3] c = {1, 1, 1}", False),
        ([0.1, 0.2, 0.3], "float[3] c = {0.1, 0.2, 0.3}", True),
        (np.array([[0, 1, 2]]), "float[1,3] c = {0, 1, 2}", True),
        ([0, 1, 2], "float[1,3] c = {0, 1, 2}", False),
        ([0, 1, 2], "float[3] c = {-0.0, 1, 2}", False),
        (op.near(math.sqrt(2)), "float c = {1.4142137}", True),
        (op.near(math.sqrt(2)), "float c = {1.414}", False),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_numbers_match_exactly(wanted, constant, matches):
    assert (captures(lambda x: x + wanted, "y = Add(x, c)", constant) == [("x",)]) == matches


def test_constants_are_captured_as_arrays_or_numbers():
    array, scalar = (lambda x, c: x + op.constant(c)), (lambda x, c: x + op.scalar(c))
    assert captures(array, "y = Add(c, x)", "float[3] c = {1, 2, 3}") == [("x", [1, 2, 3])]
    assert captures(scalar, "c = Constant <value_float = 2.0> () y = Add(c, x)") == [("x", 2)]
    assert "does not act as a scalar" in captures(scalar, "y = Add(c, x)", "float[3] c = {1, 2, 3}")
    twice = lambda x, c: (x + op.constant(c)) / c  # noqa: E731
    assert captures(twice, "a = Add(x, c) y = Div(a, c)", "float c = {4}") == [("x", 4)]


def test_an_input_with_a_default_is_no_constant():
    found = captures(lambda x: x + 1, "y = Add(x, c)", "float c = {1}", inputs="float[2,3] x, float c")
    assert "'c' is not a constant" in found


def test_attributes_are_matched_captured_or_default():
    given, default = "y = LeakyRelu <alpha = 0.2> (x)", "y = LeakyRelu(x)"
    assert captures(lambda x, a: op.LeakyRelu(x, alpha=a), default) == [("x", pytest.approx(0.01))]
    assert captures(lambda x: op.LeakyRelu(x, alpha=0.2), given) == [("x",)]
    assert captures(lambda x: op.LeakyRelu(x), "y = LeakyRelu <alpha = 0.01> (x)") == [("x",)]
    assert "not 0.3" in captures(lambda x: op.LeakyRelu(x, alpha=0.3), given)
    assert "the pattern must name" in captures(lambda x: op.LeakyRelu(x), given)
    assert captures(lambda x, a: op.LeakyRelu(x, attributes=a), given) == [("x", {"alpha": pytest.approx(0.2)})]


def test_an_axis_may_be_counted_from_either_end():
    assert captures(lambda x: op.Softmax(x, axis=-1), "y = Softmax <axis = 1> (x)") == [("x",)]
    assert captures(lambda x: op.Softmax(x), "y = Softmax <axis = 1> (x)") == [("x",)]
    assert "axis=0, not -1" in captures(lambda x: op.Softmax(x, axis=-1), "y = Softmax <axis = 0> (x)")
    assert "not [-1]" in captures(lambda x: op.Unsqueeze(x, axes=[-1]), "y = Unsqueeze(x, a)", "int64[1] a = {1}")


def test_a_keyword_is_an_attribute_or_an_input_as_the_opset_has_it():
    pattern = lambda x, axes: op.ReduceMean(x, axes=axes)  # noqa: E731
    assert captures(pattern, "y = ReduceMean <axes = [1]> (x)") == [("x", [1])]
    assert captures(pattern, "y = ReduceMean(x, a)", "int64[1] a = {1}", opset=18) == [("x", [1])]
    assert "not a constant" in captures(pattern, "y = ReduceMean(x, a)", inputs="float[2,3] x, int64[1] a", opset=18)
    assert captures(lambda x, z: op.Reshape(x, shape=op.Shape(z)), "s = Shape(z) y = Reshape(x, s)") == [("x", "z")]


def test_optional_inputs():
    pattern = lambda x, lo, hi: op.Clip(x, op.optional(op.scalar(lo)), op.optional(hi))  # noqa: E731
    assert captures(pattern, "y = Clip(x)") == [("x", None, None)]
    assert captures(pattern, "y = Clip(x, c)", "float c = {1}") == [("x", 1, None)]
    assert captures(pattern, 'y = Clip(x, "", c)', "float c = {1}") == [("x", None, "c")]
    assert "extra input 'c'" in captures(lambda x: op.Clip(x), "y = Clip(x, c)", "float c = {1}")
    assert "lacks an input" in captures(lambda x, lo: op.Clip(x, lo), "y = Clip(x)")


def test_variadic_inputs():
    body = "r = Relu(x) y = Sum(x, z, r, z)"
    assert captures(lambda xs: op.Sum(op.many(xs)), body) == [(["x", "z", "r", "z"],)]
    assert captures(lambda a, xs, c: op.Sum(a, op.many(xs), c), body) == [("x", ["z", "r"], "z")]
    assert captures(lambda a, x, c: op.Sum(op.many(a), op.Relu(x), op.many(c)), body) == [(["x", "z"], "x", ["z"])]


def test_alternatives_and_named_values():
    pattern = lambda x, t: op.Abs(op.named(t, op.Neg(x) | op.Abs(x))) | op.Sqrt(x * x)  # noqa: E731
    assert captures(pattern, "n = Neg(x) y = Abs(n)") == [("x", "n")]
    assert captures(pattern, "n = Mul(x, x) y = Sqrt(n)") == [("x", None)]
    assert "not Neg; or" in captures(pattern, "n = Relu(x) y = Abs(n)")


def test_inner_nodes_with_other_readers_match_only_when_shared():
    body, outputs = "n = Neg(x) y = Abs(n) w = Relu(n)", "float[2,3] y, float[2,3] w"
    assert "'n' is read by Relu" in captures(lambda x: op.Abs(-x), body, outputs=outputs)
    assert "'n' is an output" in captures(lambda x: op.Abs(-x), "n = Neg(x) y = Abs(n)", outputs="float y, float n")
    assert captures(lambda x: op.Abs(op.shared(-x)), body, outputs=outputs) == [("x",)]


def test_custom_domains():
    body = 'y = com.example.Warp <mode = "fast"> (x, z)'
    assert captures(lambda x, z, m: example.Warp(x, z, mode=m), body) == [("x", "z", "fast")]
    assert "mode=fast" in captures(lambda x, z: example.Warp(x, z), body)

    @rule(lambda x: op.Relu(-x))
    def fuse(b, x):
        return b.domain("com.other", 3).NegRelu(x, slope=0.5)

    result = assert_rewrites(fuse, model("n = Neg(x) y = Relu(n)"), verify=False)
    assert ops(result) == {"com.other::NegRelu": 1}
    assert result.report.after.opsets["com.other"] == 3


def test_a_node_with_several_outputs():
    @rule(lambda x, axis: op.Concat(*op.Split(x, axis=axis, outputs=2), axis=axis))
    def cancel(b, x):
        return x

    joined = "y = Concat <axis = 1> "
    ports = {"inputs": "float[2,6] x", "outputs": "float[2,n] y"}
    assert_rewrites(cancel, model(f"p, q = Split <axis = 1> (x) {joined}(p, q)", **ports))
    assert_declines(cancel, model(f"p, q = Split <axis = 1> (x) {joined}(q, p)", **ports))
    assert_declines(cancel, model(f"p, q, r = Split <axis = 1> (x) {joined}(p, q)", **ports))


@rule(lambda x, u, v: (x @ u, x @ v))
def merge_products(b, x, u, v):
    return b.Split(b.MatMul(x, b.Concat(u, v, axis=1)), axis=1, outputs=2)


def test_a_pattern_with_several_results():
    weights = "float[3,3] u = random, float[3,3] v = random"
    siblings = model("p = MatMul(x, u) r = Relu(p) q = MatMul(x, v) y = Add(r, q)", weights)
    assert ops(assert_rewrites(merge_products, siblings))["MatMul"] == 1
    alone = onnxkit.explain(merge_products, model("y = MatMul(x, u)", weights))
    assert alone.misses[0].reason == "no other MatMul nearby gives result 2"


@pytest.mark.parametrize("between", ["Relu(p)", "Identity(p)"])
def test_results_that_depend_on_each_other_do_not_match(between):
    ports = {"inputs": "float[3,3] x", "outputs": "float[3,3] y"}
    chained = model(f"p = MatMul(x, u) r = {between} y = MatMul(x, r)", "float[3,3] u = random", **ports)
    assert_declines(merge_products, chained)
    assert "computed from its result" in onnxkit.explain(merge_products, chained).misses[0].reason


def test_a_later_match_is_tried_when_the_function_declines_the_first():
    @rule(lambda x, c: op.Relu(x) * c)
    def scale_first(b, x, c):
        staged = b.Relu(b.Mul(x, c))
        return staged if (b.scalar(c) or 0) > 0 and b.shape(x) == (2, 3) and b.dtype(x).name == "FLOAT" else None

    assert_rewrites(scale_first, model("r = Relu(x) y = Mul(c, r)", "float c = {2}"))
    assert_declines(scale_first, model("r = Relu(x) y = Mul(c, r)", "float c = {-2}"))


def test_rules_can_be_made_in_a_loop():
    def cancelling(name):
        @rule(lambda x: getattr(op, name)(getattr(op, name)(x)), name=f"cancel_{name}")
        def cancel(b, x, unused=None):
            return x

        return cancel

    rules = cancelling("Neg") + cancelling("Not")
    assert onnxkit.slim(model("n = Neg(x) y = Neg(n)"), rules=rules).report.rules == {"cancel_Neg": 1}
    assert "cancel_Not" in rules


@pytest.mark.parametrize(
    ("pattern", "function", "message"),
    [
        (lambda x: op.Sigmod(x), None, "did you mean 'Sigmoid'"),
        ("Sigmod", None, "did you mean 'Sigmoid'"),
        (lambda x: op.Softmax(x, axs=1), None, "did you mean 'axis'"),
        (lambda x: x, None, "must end in an op"),
        (lambda x: op.Relu(x) or op.Tanh(x), None, "alternatives with `|`"),
        (lambda x: op.Relu("x"), None, "not str"),
        (lambda x: op.Relu(op.Split(x, outputs=2)), None, "unpack the outputs"),
        (lambda x: x + op.constant(1), None, "one of the pattern's variables"),
        (lambda x, y: op.Relu(x), lambda b, y: y, "does not capture"),
        (lambda x: op.Relu(x), lambda x: x, "builder first"),
    ],
)
def test_a_mistake_is_reported_where_the_rule_is_defined(pattern, function, message):
    with pytest.raises(TypeError, match=message):
        rule(pattern)(function)
