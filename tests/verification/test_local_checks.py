"""A wrong edit is caught and named where no feed shows it, and a right one passes there."""

import numpy as np
import pytest
from models import parse

import onnxkit
from onnxkit import op
from onnxkit.shapes.facts import Facts
from onnxkit.testing import assert_rewrites
from onnxkit.verify.local.check import LocalCheck

EDITED = "a = Neg({0}) n = Neg(a) {1} = Relu(n)"
HIDDEN = {
    "an untaken branch": f"""g (float[N,4] x, int64[N] key) => (float[N,4] y)
        <int64 m = {{7919}}, int64 r = {{4211}}> {{
        total = ReduceProd<keepdims=0>(key) rest = Mod(total, m) half = Mul(rest, rest) c = Equal(half, r)
        y = If(c) <then_branch = t () => (float[N,4] p) {{ {EDITED.format("x", "p")} }},
            else_branch = e () => (float[N,4] q) {{ q = Tanh(x) }}> }}""",
    "a loop that does not run": f"""g (float[N,4] x) => (float[N,4] y) <float far = {{1e9}}, bool go = {{1}}> {{
        top = ReduceMax<keepdims=0>(x) share = Div(top, far) count = Cast<to=7>(share)
        y = Loop(count, go, x) <body = b (int64 i, bool c, float[N,4] s) => (bool d, float[N,4] p) {{
            d = Identity(c) {EDITED.format("s", "p")} }}> }}""",
    "a custom op before": f"g (float[N,4] x) => (float[N,4] y) {{ w = custom.Warp(x) {EDITED.format('w', 'y')} }}",
    "a custom op after": f"g (float[N,4] x) => (float[N,4] y) {{ {EDITED.format('x', 'w')} y = custom.Warp(w) }}",
    "an empty output": f"""g (float[N] x) => (float[K] y) <float least = {{50}}> {{
        {EDITED.format("x", "p")} found = Greater(p, least) y = Compress(p, found) }}""",
    "an output that does not respond": f"""g (float[N] x) => (float[N] y) <float prior = {{-40}}> {{
        {EDITED.format("x", "p")} logit = Add(p, prior) y = Sigmoid(logit) }}""",
}


@onnxkit.rule(lambda x: op.Relu(x))
def relu_as_abs(b, x):
    return b.Abs(x)


@onnxkit.rule(lambda x: op.Relu(x))
def drop_relu(b, x):
    return x


def model(text):
    return parse(text, domains={"custom": 1})


@pytest.mark.parametrize("place", HIDDEN)
def test_a_wrong_edit_is_named(place, tmp_path):
    with pytest.raises(onnxkit.VerificationError, match=r"rule drop_relu at Relu -> '\w'"):
        onnxkit.slim(model(HIDDEN[place]), tmp_path / "out.onnx", rules=onnxkit.DEFAULT_RULES + drop_relu)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("place", HIDDEN)
def test_a_right_edit_passes_and_the_report_says_how(place):
    report = onnxkit.slim(model(HIDDEN[place]), strict=True).report
    coverage = report.to_dict()["verification"]["coverage"]
    assert coverage["locally"] >= 1 and not coverage["unchecked"]
    assert len(coverage["branches_not_run"]) == ("branch" in place or "loop" in place)
    assert coverage["silent_outputs"] == ["y"] * ("output" in place)
    assert "checked locally" in str(report)


def test_an_edit_that_is_shown_in_neither_way_is_skipped():
    fuse = onnxkit.rule(lambda x: op.Relu(x), name="fuse")(lambda b, x: b.domain("custom").Rectify(x))
    verification = onnxkit.slim(model(HIDDEN["a custom op before"]), rules=fuse).report.verification
    assert verification.status == "skipped" and "--custom-op-library" in verification.reason
    assert [(it.rule, it.count, it.end_to_end) for it in verification.coverage.unchecked] == [("fuse", 1, False)]


def test_verify_edits_finds_what_the_rest_of_the_model_hides(monkeypatch):
    text = "g (float[N] x) => (float[N] y) <float one = {1}> { a = Abs(x) m = MatMul(a, x) r = Relu(m) y = Mul(x, r) }"
    positive = {"x": np.arange(1, 5, dtype=np.float32)}
    with pytest.raises(onnxkit.VerificationError, match=r"checked alone.*relu_as_abs"):
        onnxkit.slim(parse(text), rules=relu_as_abs, feeds=positive)
    monkeypatch.setattr("onnxkit.api.pipelines.DEFAULT_RULES", onnxkit.RuleSet(relu_as_abs))  # as if it were built in
    assert onnxkit.slim(parse(text), rules=relu_as_abs, feeds=positive).report.verification.status == "passed"
    with pytest.raises(onnxkit.VerificationError, match=r"checked alone.*relu_as_abs"):
        onnxkit.slim(parse(text), rules=relu_as_abs, feeds=positive, verify_edits=True)
    with pytest.raises(AssertionError, match="checked alone"):
        assert_rewrites(relu_as_abs, parse(text), feeds=positive)


@pytest.mark.parametrize("source", ["p = Exp(x)", "p = Softmax(x)", "e = Exp(x) t = Transpose(e) p = Add(t, t)"])
def test_a_rule_may_rely_on_how_its_operand_was_computed(source):
    text = f"g (float[N,N] x) => (float[N,N] y) {{ {source} y = Relu(p) }}"
    assert assert_rewrites(relu_as_abs, parse(text)).report.verification.coverage.locally == 1


def test_a_rule_that_is_right_at_one_size_only_is_caught():
    mean_as_sum = onnxkit.rule("ReduceMean", name="third")(lambda b, node: b.Div(b.ReduceSum(node.inputs[0]), 7))
    text = "g (float[N] x) => (float[1] y) { m = ReduceMean(x) y = custom.Warp(m) }"
    with pytest.raises(onnxkit.VerificationError, match="rule third"):
        onnxkit.slim(model(text), rules=mean_as_sum)


def test_equal_layers_cost_one_check(monkeypatch):

    runs, run = [], LocalCheck._run
    monkeypatch.setattr(LocalCheck, "_run", lambda *arguments: runs.append(1) or run(*arguments))
    weights = ", ".join(f"float[20,20] w{it} = random, float[20] c{it} = random" for it in range(9))
    layers = " ".join(
        f"p{it} = MatMul(x{it}, w{it}) s{it} = Add(p{it}, c{it}) x{it + 1} = Tanh(s{it})" for it in range(9)
    )
    report = onnxkit.slim(
        parse(f"g (float[N,20] x0) => (float[N,20] x9) <{weights}> {{ {layers} }}"), verify_edits=True
    ).report
    assert report.rules["fuse_gemm"] == report.verification.coverage.locally == 9 and len(runs) <= 2


def test_a_direct_edit_before_an_empty_output_is_caught_at_an_inner_tensor():
    @onnxkit.model_pass()
    def meddle(rewriter):
        for node in [node for node in rewriter.model.graph if node.op_type == "Relu"]:
            node.op_type = "Abs"
            rewriter.note()

    with pytest.raises(onnxkit.VerificationError, match=r"'p' differs, before an output that proves nothing.*meddle"):
        onnxkit.slim(model(HIDDEN["an empty output"]), rules=meddle)


def test_a_conversion_is_checked_too():
    text = "g (float[N,3,4] x) => (float[N,3,4] y) { s = Softmax<axis=1>(x) y = custom.Warp(s) }"
    result = onnxkit.slim(parse(text, 11, {"custom": 1}), opset=18, strict=True)
    assert result.report.verification.coverage.locally >= 1


UNTAKEN = """ s = Sin(t) c = Equal(s, odd) y = If(c) <then_branch = a () => (float[N] p) { p = Exp(%s) },
    else_branch = b () => (float[N] q) { q = Tanh(x) }>"""


@pytest.mark.parametrize(
    "body",
    [
        "r = Relu(x) size = Shape(r) z = Reshape(x, size)" + UNTAKEN % "r",
        """k = Relu(x) r, z = Loop(two, go, k, x) <body = l (int64 i, bool on, float[N] u, float[N] v)
            => (bool d, float[N] m, float[N] n) { d = Identity(on) m = Sin(u) n = Cos(v) }>"""
        + UNTAKEN % "r",
    ],
)
def test_a_neighbour_that_is_shown_does_not_show_a_value(body):
    text = f"""g (float[N] x, float t) => (float[N] y, float[N] z)
        <float odd = {{0.123}}, int64 two = {{2}}, bool go = {{1}}> {{ {body} }}"""
    with pytest.raises(onnxkit.VerificationError, match="rule relu_as_abs"):
        onnxkit.slim(parse(text), rules=relu_as_abs)


@pytest.mark.parametrize(
    ("nodes", "op_type", "build"),
    [
        ("m = Clip(x, zero, high) y = custom.Warp(m)", "Clip", lambda b, node: b.Relu(node.inputs[0])),
        ("k = Mul(x, ones) m = Mul(k, w) y = custom.Warp(m)", "Mul", lambda b, node: node.inputs[0]),
    ],
    ids=["past a limit", "for one weight"],
)
def test_a_rule_that_is_right_only_in_the_plain_case_is_caught(nodes, op_type, build):
    text = f"""g (float[N,20] x) => (float[N,20] y) <float zero = {{0}}, float high = {{50}}, float[20] w = random,
        float[20] ones = {{{", ".join("1" * 20)}}}> {{ {nodes} }}"""
    with pytest.raises(onnxkit.VerificationError, match="rule hasty"):
        onnxkit.slim(model(text), rules=onnxkit.rule(op_type, name="hasty")(build))


@pytest.mark.parametrize("node", ["Softmax<axis=1>(k)", "Cast<to=1>(k)"])
def test_a_rule_that_is_right_for_one_guess_at_a_rank_or_type_is_not_shown(node):
    @onnxkit.rule(lambda x: op.Softmax(x, axis=1) | op.Cast(x, to=1))
    def hasty(b, x):
        return x if b.node.op_type == "Cast" else b.like(b.node, x, axis=-1)

    text = f"g (float[N,4] x) => (float[N,4] y) {{ k = custom.Warp(x) m = {node} y = Neg(m) }}"
    verification = onnxkit.slim(model(text), rules=hasty).report.verification
    assert verification.status == "skipped" and "only for some types or ranks" in verification.reason


def test_a_function_with_branches_is_shown_whatever_else_is_not():
    text = """g (float[N] x, bool c) => (float[N] y, bool[N] z) { y = custom.F(x, c) z = IsNaN(x) }
        <domain: "custom", opset_import: ["": 17]> F (u, k) => (v) {
        v = If(k) <then_branch = a () => (float[] p) { p = Exp(u) },
            else_branch = b () => (float[] q) { q = Sin(u) }> }"""
    coverage = onnxkit.slim(model(text), strict=True).report.verification.coverage
    assert (coverage.branches_not_run, coverage.silent_outputs) == ([], ["z"])


def test_an_edit_that_is_not_made_again_does_not_pass():
    chances = [True]
    once = onnxkit.rule("Relu", name="once")(
        lambda b, node: b.Max(*node.inputs, 0) if chances and chances.pop() else None
    )
    verification = onnxkit.slim(model(HIDDEN["a custom op after"]), rules=once).report.verification
    assert verification.status == "skipped" and "not made again" in verification.reason


def test_an_inlined_function_is_checked_beside_a_custom_op():
    text = """g (float[N,4] x) => (float[N,4] y) { a = custom.Leak<slope=0.25>(x) y = custom.Warp(a) }
        <domain: "custom", opset_import: ["": 17]> Leak <slope> (u) => (v) {
        v = LeakyRelu<alpha: float = @slope>(u) }"""
    report = onnxkit.slim(model(text), strict=True).report
    assert report.rules == {"inline_functions": 1} and report.verification.coverage.locally == 1


def test_asking_for_facts_tentatively_leaves_no_trace():
    graph = onnxkit.load(parse("g (float[N,L] x) => (float[N,K] y) <int64[2] t = {0, -1}> { y = Reshape(x, t) }")).graph
    facts = Facts(graph)
    with facts.tentatively():
        assert facts[graph.outputs[0]].shape == facts[graph.inputs[0]].shape and facts.assumptions.minimums
    assert not facts.assumptions.minimums and [symbol.low for symbol in facts.labels] == [0, 0]
