"""A wrong result fails and is blamed; a right one never does."""

import importlib.util

import numpy as np
import onnx
import pytest
from models import parse

import onnxkit
from onnxkit import op
from onnxkit.cli import main
from onnxkit.rewrite import model_pass
from onnxkit.verify.claims import Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.outputs import compare_outputs
from onnxkit.verify.reference import Reference, VerificationOptions
from onnxkit.verify.verdict import decide
from onnxkit.verify.workload import Single

CLUTTERED = """g (float[N,4] x) => (float[N,4] y) { a = Identity(x)  [rectify] r = Relu(a)  b = Identity(r)
    [squash] t = Tanh(b)  c = Cast <to = 1> (t)  y = Sub(c, x) }"""
CUSTOM = "g (float[N] x) => (float[N] y) { i = Neg(x)  y = custom.Op(i) }"


@onnxkit.rule(lambda x: op.Tanh(op.Relu(x)))
def drop_relu(b, x):
    return b.Tanh(x)


def verdict(original, result, opset=17):
    first, second = (Executable(onnxkit.load(parse(text, opset))) for text in (original, result))
    return decide(compare_outputs(Reference.of(first, VerificationOptions()), Single(second), Exact()))


def test_a_wrong_rule_is_named_with_its_nodes_and_nothing_is_written(tmp_path):
    rules = onnxkit.DEFAULT_RULES + drop_relu
    with pytest.raises(onnxkit.VerificationError) as caught:
        onnxkit.slim(parse(CLUTTERED), tmp_path / "out.onnx", rules=rules)
    for part in ("output 'y' differs", "rule drop_relu", "Relu 'rectify'", "Tanh 'squash'", "--skip drop_relu"):
        assert part in str(caught.value)
    assert caught.value.report.verification.status == "failed"
    assert not list(tmp_path.iterdir())
    assert onnxkit.slim(parse(CLUTTERED), rules=rules, skip="drop_relu").report.verification.status == "passed"


def test_the_command_exits_1_and_keeps_an_earlier_output(tmp_path, capsys):
    source, result, plugin = tmp_path / "model.onnx", tmp_path / "out.onnx", tmp_path / "wrong.py"
    onnx.save(parse(CLUTTERED), source)
    result.write_bytes(b"earlier")
    plugin.write_text(
        "from onnxkit import op, rule\n@rule(lambda x: op.Tanh(x))\ndef wrong(b, x):\n    return b.Erf(x)"
    )
    assert main(["slim", str(source), "-o", str(result), "--plugin", str(plugin)]) == 1
    assert "--skip wrong" in capsys.readouterr().err
    assert result.read_bytes() == b"earlier"


def test_a_result_that_holds_for_one_size_only_fails():
    original = "g (float[N,M] x) => (float[N,M] y) { y = Softmax(x) }"
    frozen = "g (float[N,M] x) => (float[N,M] y) <int64[2] s = {2, -1}> { r = Reshape(x, s)  y = Softmax(r) }"
    assert verdict(original, frozen).status == "failed"


DECISIONS = {
    "ArgMax": "y = ArgMax <axis = 1> (t)",
    "TopK": "v, y = TopK(t, two)",
    "Greater": "c = Greater(t, level)  y = Cast <to = 7> (c)",
    "Cast": "y = Cast <to = 7> (t)",
    "NonMaxSuppression": "s = Reshape(t, row)  y = NonMaxSuppression(boxes, s, two)",
}


def deciding(name, nudge, decision=None):
    """Every score is within a rounding of 1, or off by `nudge`."""
    boxes = ", ".join(f"{2 * index}, 0, {2 * index + 1}, 1" for index in range(16))
    return f"""g (float[2,8] x) => (int64[?,?] y) <int64[1] two = {{2}}, int64[3] row = {{1, 1, 16}},
        float level = {{1}}, float nudge = {{{nudge}}}, float[1,16,4] boxes = {{{boxes}}}>
        {{ n = Mul(x, nudge)  t = Add(n, level)  {decision or DECISIONS[name]} }}"""


@pytest.mark.parametrize("name", DECISIONS)
def test_near_ties_may_flip_while_their_floats_agree(name):
    verification = verdict(deciding(name, 1e-6), deciding(name, -1e-6))
    assert verification.status == "passed"
    assert verification.flipped_share > 0.2
    assert "near ties" in verification.reason


@pytest.mark.parametrize("name", DECISIONS)
def test_decisions_on_other_floats_fail(name):
    assert verdict(deciding(name, 0.5), deciding(name, -0.5)).status == "failed"


def test_a_wrong_deciding_op_is_no_near_tie():
    wrong = deciding("TopK", 0.5, "v, y = TopK <largest = 0> (t, two)")
    assert verdict(deciding("TopK", 0.5), wrong).status == "failed"


def chaotic(first):
    steps = " ".join(f"m{index} = Mul(s{index}, k)  s{index + 1} = Sin(m{index})" for index in range(4))
    return f"""g (float[N,64] x) => (float[N,64] s4) <float k = {{40}}, float a = {{3}}, float b = {{0.33333334}}>
        {{ {first}  {steps} }}"""


def test_an_ill_conditioned_model_is_skipped_with_both_figures():
    verification = verdict(chaotic("s0 = Div(x, a)"), chaotic("s0 = Mul(x, b)"))
    assert verification.status == "skipped"
    assert verification.reason.count("of its scale") == 2


def test_a_quantised_model_is_no_false_alarm():
    def model(first):
        return f"""g (float[1000,1000] x) => (float[1000,1000] y) <float a = {{3}}, float b = {{0.33333334}},
            float s = {{0.01}}, int8 z = {{0}}>
            {{ {first}  q = QuantizeLinear(t, s, z)  y = DequantizeLinear(q, s, z) }}"""

    verification = verdict(model("t = Div(x, a)"), model("t = Mul(x, b)"))
    assert not verification.outputs["y"].passed
    assert verification.status == "skipped"


@pytest.mark.parametrize("draw", ["RandomNormalLike(x)", "RandomUniform <shape = [2, 3]> ()", "Dropout(x, half, on)"])
def test_randomness_is_pinned(draw):
    def model(last):
        return f"""g (float[2,3] x) => (float[2,3] y) <float half = {{0.5}}, bool on = {{1}}>
            {{ r = {draw}  s = {draw}  i = Identity(r)  y = {last} }}"""

    assert onnxkit.slim(parse(model("Sub(i, s)")), strict=True).report.verification.status == "passed"
    assert verdict(model("Sub(i, s)"), model("Sub(i, r)")).status == "failed"


def test_a_custom_op_is_skipped_with_the_reason_and_strict_fails(tmp_path):
    model = parse(CUSTOM, domains={"custom": 1})
    verification = onnxkit.slim(model).report.verification
    assert verification.status == "skipped"
    assert "custom" in verification.reason
    onnx.save(model, source := tmp_path / "model.onnx")
    assert main(["slim", str(source), "--strict"]) == 1
    assert list(tmp_path.iterdir()) == [source]
    assert main(["slim", str(source)]) == 0


RUNTIME_ONLY = """g (float[N,4] x) => (float[N,4] y) <float[4] w = positive>
    { t = Tanh(x)  i = Identity(t)  y = SimplifiedLayerNormalization(i, w) }"""


def test_a_checker_fault_of_the_original_is_a_warning():
    report = onnxkit.slim(parse(RUNTIME_ONLY)).report
    assert (report.checker_passed, report.verification.status) == (False, "passed")
    assert "the original fails the ONNX checker" in report.warnings[0]


@pytest.mark.parametrize("text", [CLUTTERED, RUNTIME_ONLY], ids=["valid", "runtime-only"])
def test_a_new_checker_fault_fails_even_without_verification(text):
    @model_pass()
    def break_types(rewriter):
        nodes = [node for node in rewriter.model.graph if node.op_type == "Tanh"]
        for node in nodes:
            node.op_type = "Not"
        rewriter.note(len(nodes))

    with pytest.raises(onnxkit.VerificationError, match=r"fails the ONNX checker.*--skip break_types"):
        onnxkit.slim(parse(text), rules=onnxkit.DEFAULT_RULES + break_types, verify=False)


@pytest.fixture
def _no_onnxruntime(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "onnxruntime" else find(name))


@pytest.mark.usefixtures("_no_onnxruntime")
@pytest.mark.parametrize("options", [{}, {"fp16": True}, {"bf16": True}])
def test_without_onnxruntime_the_reference_evaluator_runs(options):
    verification = onnxkit.slim(parse(CLUTTERED), **options).report.verification
    assert (verification.status, verification.provider) == ("passed", "onnx.reference")
    with pytest.raises(onnxkit.VerificationError, match="--skip drop_relu"):
        onnxkit.slim(parse(CLUTTERED), rules=onnxkit.DEFAULT_RULES + drop_relu, **options)


def test_the_provider_is_reported_and_an_unknown_one_refused():
    assert onnxkit.slim(parse(CLUTTERED), provider="cpu").report.verification.provider == "CPUExecutionProvider"
    with pytest.raises(onnxkit.OptionError, match="CPUExecutionProvider"):
        onnxkit.slim(parse(CLUTTERED), provider="abacus")


def test_the_users_tolerance_decides():
    @onnxkit.rule(lambda x: op.Tanh(x))
    def nearly(b, x):
        return b.Div(b.Sinh(x), b.Add(b.Cosh(x), np.float32(1e-3)))

    with pytest.raises(onnxkit.VerificationError):
        onnxkit.slim(parse(CLUTTERED), rules=nearly)
    for tolerance in ({"rtol": 1e-2}, {"atol": 1e-2}):
        assert onnxkit.slim(parse(CLUTTERED), rules=nearly, **tolerance).report.verification.status == "passed"


def test_outputs_that_are_all_nan_prove_nothing():
    original = "g (float[N] x) => (float[N] y) { z = Sub(x, x)  y = Div(z, z) }"
    verification = onnxkit.slim(parse(original)).report.verification
    assert verification.status == "skipped"
    assert "NaN" in verification.reason


def test_a_few_floats_are_also_fed_as_negative_numbers():
    wrong = onnxkit.rule("Relu", name="wrong")(lambda b, node: b.Abs(node.inputs[0]))
    with pytest.raises(onnxkit.VerificationError, match="--skip wrong"):
        onnxkit.slim(parse("g (float[3] x) => (float[3] y) { y = Relu(x) }"), rules=wrong)
