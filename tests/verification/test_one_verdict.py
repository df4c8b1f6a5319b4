"""Results that must not be called `passed`, whichever command judges them."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from generative import WORDS, write_folder, write_tokenizer
from models import parse, run

import onnxkit
from onnxkit import edits, op
from onnxkit.cli import main

LAYER = "g (float[n,64] x) => (float[n,64] y) <float[64,64] w = random> { h = MatMul(x, w)  y = Relu(h) }"
FEED = {"x": np.random.default_rng(0).standard_normal((64, 64), np.float32)}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scaled(model, factor):
    for weight in model.graph.initializer:
        array = onnx.numpy_helper.to_array(weight)
        weight.CopyFrom(onnx.numpy_helper.from_array((array * factor).astype(array.dtype), weight.name))
    return model


def stamped(model):
    stamp = {"version": 1, "dtype": "float16", "keep_fp32": [], "keep_io_types": True, "max_error": 0.5, "nodes": 2}
    onnx.helper.set_model_props(model, {"onnxkit.half": json.dumps(stamp)})
    return model


def compared(result, **options):
    return onnxkit.compare(parse(LAYER), result, **options).verification.status


def test_metadata_never_widens_the_limits():
    half = onnxkit.slim(parse(LAYER), fp16=True, keep_io_types=True).to_proto()
    assert compared(stamped(scaled(parse(LAYER), 1.005))) == "failed"
    assert compared(stamped(scaled(half, 1.1))) == "failed"


def test_a_graph_in_half_gets_the_half_limits_without_any_metadata():
    half = onnxkit.slim(parse(LAYER), fp16=True, keep_io_types=True).to_proto()
    del half.metadata_props[:]
    assert (compared(half), compared(half, rtol=1e-7)) == ("passed", "failed")


def test_a_half_tensor_that_no_output_needs_widens_nothing():
    decoy = parse(LAYER.replace("y = Relu(h)", "y = Relu(h) unused = Cast<to=10>(h)"))
    assert compared(scaled(decoy, 1.005)) == "failed"


def test_compare_sees_the_floats_before_a_decision():
    text = LAYER.replace("float[n,64] y", "int64[n,1] y").replace("Relu(h)", "ArgMax<axis=1>(h)")
    verification = onnxkit.compare(parse(text), scaled(parse(text), 1.01)).verification
    assert (verification.status, verification.reason[:11]) == ("failed", "'h' differs")


def test_a_folder_that_lacks_a_model_fails():
    Path("a").mkdir()
    for name in ("one", "two"):
        onnx.save(parse(LAYER), f"a/{name}.onnx")
    shutil.copytree("a", "b")
    Path("b/two.onnx").unlink()
    verification = onnxkit.compare("a", "b").verification
    assert (verification.status, verification.reason) == ("failed", "the second folder lacks two.onnx")
    assert onnxkit.compare("b", "a").verification.status == "passed"


def test_compare_judges_a_folder_by_the_metric_of_quantize():
    write_folder(Path("in"))
    quantized = onnxkit.quantize("in", "out", scheme="int8/channel/float", max_error=0.05).report.verification
    again = onnxkit.compare("in", "out", max_error=0.05).verification
    assert "KL" in again.reason
    assert again.errors == pytest.approx(quantized.errors, rel=0.5)


def test_a_scheme_that_ruins_the_model_is_not_passed():
    model = parse("""g (float[n,64] x) => (float[n,64] y) <float[64,64] w = random, float[64,64] v = random> {
        h = MatMul(x, w)  k = MatMul(x, v)  y = Sub(h, k) }""")
    w, v = (onnx.numpy_helper.to_array(weight) for weight in model.graph.initializer)
    model.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(w + v / 50, "v"))
    result = onnxkit.quantize(model, scheme="int4/32/float")
    want, got = run(model, FEED)["y"], run(result.to_proto(), FEED)["y"]
    assert np.linalg.norm(got - want) > np.linalg.norm(want)
    assert result.report.verification.status == "skipped"
    onnx.save(model, "m.onnx")
    assert main(["quantize", "m.onnx", "--scheme", "int4/32/float", "--strict"]) == 1


REFUSED = """g (double[n,4] x) => (double[n,4] y, float[n,4] z) {
    a = Neg(x) y = Acosh(a) c = Cast<to=1>(x) i = Identity(c) z = Relu(i) }"""


@pytest.mark.parametrize(
    "command",
    [
        lambda model: onnxkit.slim(model),
        lambda model: onnxkit.edit(model, [edits.Rename({"z": "out"})]),
        lambda model: onnxkit.split(model, at="c"),
        lambda model: onnxkit.merge([model, parse("g (float[n,4] z) => (float[n,4] out) { out = Neg(z) }")]),
    ],
)
def test_a_file_that_the_runtime_refuses_is_not_passed(command):
    with pytest.raises(Exception, match="NOT_IMPLEMENTED"):
        run(parse(REFUSED), {})
    verification = command(parse(REFUSED)).report.verification
    assert verification.status == "skipped"
    assert "refuses" in verification.reason


def test_a_rule_that_inserts_a_plugin_op_is_not_called_wrong():
    @onnxkit.rule(lambda x: op.Relu(x))
    def to_plugin(b, x):
        return b.domain("vendor").FastRelu(x)

    result = onnxkit.slim(parse(LAYER), rules=to_plugin)
    assert "vendor::FastRelu" in result.report.after.op_counts
    assert result.report.verification.status == "skipped"
    assert "--custom-op-library" in result.report.verification.reason


@pytest.mark.parametrize("layer", ["m = Mul(x, k)", "p = MatMul(x, w) m = Mul(p, k)", "s = Mul(x, k) m = MatMul(s, w)"])
def test_a_users_rule_is_checked_where_the_feeds_stay_below_its_threshold(layer):
    @onnxkit.rule(lambda x: op.Clip(x, 0, 6))
    def relu6_as_relu(b, x):
        return b.Relu(x)

    text = """g (float[n,8] x) => (float[n,8] y)
        <float low = {0}, float high = {6}, float k = {0.01}, float[8,8] w = random> { %s y = Clip(m, low, high) }"""
    bounded = onnxkit.slim(parse(text % "m = Tanh(x)"), rules=relu6_as_relu, strict=True)
    assert bounded.report.rules["relu6_as_relu"] == 1
    with pytest.raises(onnxkit.VerificationError, match=r"checked alone.*relu6_as_relu"):
        onnxkit.slim(parse(text % layer), rules=relu6_as_relu)


def test_a_rewrite_that_is_wrong_only_in_the_third_row_fails_its_local_check():
    @onnxkit.rule(lambda x: op.Relu(x))
    def two_rows(b, x):
        return b.Max(b.Slice(x, starts=[0], ends=[2], axes=[0]), 0)

    model = parse("g (float[n,4] x) => (float[n,4] y) { r = Relu(x) y = vendor.Op(r) }", domains={"vendor": 1})
    with pytest.raises(onnxkit.VerificationError, match=r"checked alone.*two_rows"):
        onnxkit.slim(model, rules=two_rows)


def test_an_output_that_responds_only_to_a_picture_is_compared_in_three_rows():
    text = """g (float[n,3,32,32] x) => (float[n,3,1,1] y)
        <float limit = {20}, int64[1] zero = {0}, int64[1] two = {2}, float one = {1}> {
        mean = GlobalAveragePool(x) %s bright = Sub(m, limit) y = Relu(bright) }"""
    wrong = """head = Slice(mean, zero, two, zero) end = Shape(mean) rows = Slice(end, zero, two) n = Gather(rows, zero)
        tail = Slice(mean, two, n, zero) more = Add(tail, one) m = Concat<axis=0>(head, more)"""
    verification = onnxkit.compare(parse(text % "m = Identity(mean)"), parse(text % wrong)).verification
    assert (verification.status, verification.reason[:18]) == ("failed", "output 'y' differs")


def test_a_brief_report_says_why_it_was_skipped(capsys):
    onnx.save(parse(LAYER.replace("Relu", "plugins.Relu"), domains={"plugins": 1}), "custom.onnx")
    assert main(["slim", "custom.onnx", "--brief"]) == 0
    assert "verification skipped; the original does not run" in capsys.readouterr().out


def test_a_budget_does_not_excuse_a_lost_output():
    labelled = LAYER.replace("y)", "y, int64[n,1] label)").replace("Relu(h)", "Relu(h) label = ArgMax<axis=1>(h)")
    lost = onnxkit.compare(parse(labelled), parse(LAYER), max_error=0.1).verification
    assert (lost.status, lost.reason) == ("failed", "the result lacks the output 'label'")
    assert onnxkit.compare(parse(labelled), parse(LAYER), metric="label=none").verification.status == "passed"


def test_compare_notes_another_order_and_the_limits_of_a_half_type():
    text = "g (float[n] x) => (float[n] a, float[n] b) { a = Relu(x) b = Tanh(x) }"
    swapped = parse(text.replace("float[n] a, float[n] b", "float[n] b, float[n] a"))
    verification = onnxkit.compare(parse(text), swapped).verification
    assert (verification.status, verification.reason) == ("passed", "the result has its outputs in another order")
    half = onnxkit.slim(parse(LAYER), fp16=True).model
    assert "float16, so it gets that type's limits" in onnxkit.compare(parse(LAYER), half).verification.reason


def test_compare_does_not_pass_what_the_checker_refuses():
    misdeclared = parse(LAYER.replace("float[n,64] y", "float[n,65] y"))
    with pytest.raises(onnx.shape_inference.InferenceError):
        onnx.checker.check_model(misdeclared, full_check=True)
    assert compared(misdeclared) == "skipped"
    assert onnxkit.compare(misdeclared, misdeclared).verification.status == "passed"


@pytest.mark.parametrize("budget", [None, 0.1])
def test_a_custom_op_is_not_called_wrong_under_a_budget_either(budget):
    assert compared(parse(LAYER.replace("Relu", "plugins.Relu"), domains={"plugins": 1}), max_error=budget) == "skipped"


@pytest.mark.parametrize("verify", [True, False])
def test_turning_verification_off_does_not_pass_a_quantised_branch_that_never_ran(verify):
    text = """g (float[n,64] x) => (float[n,64] y) <float[64,64] w = random, float[64,64] v = random,
        float far = {1e9}> {
        h = MatMul(x, w) top = ReduceMax<keepdims=0>(h) is_far = Greater(top, far)
        y = If(is_far) <then_branch = a () => (float[n,64] p) { p = MatMul(h, v) },
                        else_branch = b () => (float[n,64] q) { q = Relu(h) }> }"""
    verification = onnxkit.quantize(parse(text), calibration=FEED, verify=verify).report.verification
    assert (verification.status, "never ran" in verification.reason) == ("skipped", True)


def test_a_budget_holds_on_all_of_the_text():
    write_tokenizer(Path())
    Path("text.txt").write_text("\n".join([*[WORDS[4]] * 19, WORDS[5]]))
    text = f"""g (int64[n,length] input_ids) => (float[n,length,8] y) <float[{len(WORDS)},8] table = random> {{
        y = Gather(table, input_ids) }}"""
    wrong = parse(text)
    table = onnx.numpy_helper.to_array(wrong.graph.initializer[0]).copy()
    table[5] *= 2  # only the last line has this word
    wrong.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(table, "table"))
    report = onnxkit.compare(parse(text), wrong, feeds="text.txt", tokenizer="tokenizer.json", max_error=0.05)
    assert (report.verification.status, len(report.verification.feeds)) == ("failed", 20)


@pytest.mark.parametrize("joins", [True, False])
def test_scores_are_judged_apart_from_boxes_that_were_scattered_beside_them(joins):
    def detector(gain):
        start = "raw = Concat<axis=1>(zeros, scores)" if joins else "raw = Pad(scores, pads)"
        return parse(
            f"""g (float[1,8] x) => (float[1,6] y) <float[8,4] w = random, float[8,2] v = random,
                float gain = {{{gain}}}, float far = {{10000}}, float[1,2] zeros = {{5000, 5000}},
                int64[4] pads = {{0,2,0,0}}, int64[1,2,2] where = {{0,0, 0,1}}> {{
                logits = MatMul(x, w) chances = Sigmoid(logits) scores = Mul(chances, gain) {start}
                offsets = MatMul(x, v) boxes = Mul(offsets, far) y = ScatterND(raw, where, boxes) }}"""
        )

    feed = {"x": FEED["x"][:1, :8]}
    np.testing.assert_allclose(run(detector(1.1), feed)["y"][0, 2:], 1.1 * run(detector(1), feed)["y"][0, 2:], 1e-5)
    verification = onnxkit.compare(detector(1), detector(1.1), max_error=0.05).verification
    assert (verification.status, verification.errors["y"]) == ("failed", pytest.approx(0.1, 1e-3))


def test_an_edit_for_one_model_of_a_folder_is_not_fed_what_the_original_generated():
    by_file = {"decoder_model.onnx": {"dims": {"batch": 1}}}
    result = onnxkit.slim(write_folder(Path("in"), "text"), by_file=by_file, strict=True)
    assert result.models["decoder_model.onnx"].graph.inputs[0].shape[0] == 1
    assert "each is handled alone" in result.report.warnings[0]
