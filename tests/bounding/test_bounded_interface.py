"""What a bounded model takes and says, what is refused, and what later commands make of it."""

import json

import numpy as np
import onnx
import pytest
from models import parse, run

import onnxkit
from onnxkit.cli import main
from onnxkit.edits import AddOutputs, Append, Bound, IoType, Layout, Rename, SetWeight
from onnxkit.passes.bound.ops import reductions

SPEECH = """g (float[batch,4,frames] x) => (float[batch,6,?] y, float[batch,6,1] pooled)
<float[6,4,3] w = random, float[6] b = random> {
    c = Conv<strides=[2], pads=[1,1]>(x, w, b) y = InstanceNormalization(c, b, b) pooled = GlobalMaxPool(c) }"""
ATTENTION = """g (int64[1,n] input_ids, int64[1,n] attention_mask) => (float[1,n,4] y)
<float[20,4] table = random, float low = {{-1e9}}, float zero = {{0}}> {{
    x = Gather(table, input_ids) t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t)
    is_real = Cast<to=9>(attention_mask) bias = Where(is_real, zero, low) masked = Add(s, bias)
    p = Softmax(masked) mixed = MatMul(p, x) y = {last} }}"""


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def padded(array, most, number=np.nan):
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, most - array.shape[-1])], constant_values=number)


def bounded(text, *edits, **options):
    return onnxkit.slim(parse(text), edits=list(edits), strict=True, **options).to_proto()


def stored(model):
    return json.loads({entry.key: entry.value for entry in model.metadata_props}["onnxkit.bounds"])


def test_the_true_sizes_come_last_and_in_the_order_given():
    text = "g (float[1,2,h,w] x, float k) => (float[1,2,1,1] y) { a = Add(x, k) y = GlobalAveragePool(a) }"
    model, x = bounded(text, Bound("w", 9), Bound("x", 2, 7)), normal(1, 2, 3, 5)
    assert [port.name for port in model.graph.input] == ["x", "k", "w", "h"]
    given = np.pad(x, [(0, 0), (0, 0), (0, 4), (0, 4)], constant_values=np.inf)
    sizes = {"w": np.array([5], np.int32), "h": np.array([3], np.int32)}
    actual = run(model, {"x": given, "k": np.ones((), np.float32), **sizes})["y"]
    np.testing.assert_allclose(actual, x.mean((2, 3), keepdims=True) + 1, rtol=1e-5)


def test_the_metadata_and_the_report_give_each_valid_size():
    result = onnxkit.slim(parse(SPEECH), edits=[Bound("frames", 16)])
    outputs = stored(result.to_proto())["outputs"]
    assert list(outputs) == ["y"] and outputs["y"][:2] == [None, None]
    assert [eval(outputs["y"][2], {"frames": frames}) for frames in (1, 2, 3, 16)] == [1, 1, 2, 8]
    assert result.report.to_dict()["bounds"]["outputs"] == outputs


@pytest.mark.parametrize("dims", [{}, {"batch": 3}], ids=["dynamic batch", "fixed batch"])
def test_each_row_has_its_own_size(dims):
    model, lengths = bounded(SPEECH, Bound("x", 2, 16, per_row=True), dims=dims), [5, 16, 10]
    rows = [normal(1, 4, length) for length in lengths]
    actual = run(model, {"x": np.vstack([padded(row, 16) for row in rows]), "frames": np.array(lengths, np.int32)})
    for index, row in enumerate(rows):
        for name, want in run(parse(SPEECH), {"x": row}).items():
            np.testing.assert_allclose(actual[name][index, :, : want.shape[2]], want[0], atol=1e-5)


def test_a_mask_that_hides_the_padding_needs_no_node_and_no_input():
    text = ATTENTION.format(last="Relu(mixed)")
    model = bounded(text, Bound("n", 8))
    assert [port.name for port in model.graph.input] == ["input_ids", "attention_mask"]
    assert len(model.graph.node) == len(bounded(text, dims={"n": 8}).graph.node)


def test_a_mask_that_one_op_ignores_is_not_trusted():
    text = ATTENTION.format(last="Softmax<axis=1>(mixed)")
    feed = {"input_ids": np.array([[3, 7, 1]]), "attention_mask": np.ones((1, 3), np.int64)}
    given = {name: padded(data, 8, 999) for name, data in feed.items()} | {"n": np.array([3], np.int32)}
    actual = run(bounded(text, Bound("n", 8)), given)["y"]
    np.testing.assert_allclose(actual[:, :3], run(parse(text), feed)["y"], atol=1e-6)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('a = Relu(x) ["finder"] i = NonZero(a) y = Cast<to=1>(i)', "finder.*depends on the data.*split --at a"),
        ('["spectrum"] y = DFT(x)', "spectrum.*cannot be bounded"),
        ('["plugin"] y = com.example.Warp(x)', "plugin.*cannot be bounded"),
    ],
)
def test_what_cannot_be_bounded_is_refused_by_name(body, words):
    model = parse(f"g (float[1,n,1] x) => (float[] y) {{ {body} }}")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.opset_import.add(domain="com.example", version=1)
    with pytest.raises(onnxkit.ModelError, match=words):
        onnxkit.slim(model, edits=[Bound("n", 8)])


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("x:1=8", "fixed at 4"),
        ("x:5=8", "no axis 5"),
        ("frame=8", "frames"),
        ("frames=0", "whole number"),
        ("frames", "INPUT:AXIS=MOST"),
        ("frames=8,chunk=2", "only the bound of the context"),
    ],
)
def test_a_bad_flag_is_explained(tmp_path, capsys, flag, words):
    onnx.save(parse(SPEECH), path := tmp_path / "model.onnx")
    assert main(["slim", str(path), "--bound", flag]) == 2
    assert words in capsys.readouterr().err


def test_a_second_run_changes_nothing_and_another_bound_is_refused():
    model = bounded(SPEECH, Bound("frames", 16))
    assert not onnxkit.slim(model, edits=[Bound("frames", 16)], strict=True).changed
    with pytest.raises(onnxkit.OptionError, match="bounded already"):
        onnxkit.slim(model, edits=[Bound("frames", 32)])


SPAN = "g (float[1,t] x) => (float[1,t] y) { y = Sigmoid(x) }"
SCORES = np.float32([[-3, -1, -2]])


@pytest.mark.parametrize("step", ["softmax", "argmax", "l2norm"])
def test_a_step_that_is_appended_after_the_bound_sees_no_padding(step):
    want = run(bounded(SPAN, Append("y", step)), {"x": SCORES})["y"]
    model = bounded(SPAN, Bound("t", 8), Append("y", step))
    got = run(model, {"x": padded(SCORES, 8), "t": np.array([3], np.int32)})["y"]
    np.testing.assert_allclose(got[..., :3], want, atol=1e-6)


@pytest.mark.parametrize("edit", [Append("y", "softmax"), Layout("y", "nwc"), AddOutputs("c"), SetWeight("b", 1)])
def test_a_later_edit_that_would_see_the_padding_is_refused(edit):
    with pytest.raises(onnxkit.OptionError, match="before --bound"):
        onnxkit.edit(bounded(SPEECH, Bound("frames", 16)), [edit])


def test_the_metadata_follows_later_names_and_types():
    renaming = Rename({"x": "sound", "y": "scores", "frames": "length"})
    bounds = stored(bounded(SPEECH, Bound("frames", 16), renaming, IoType("scores", "float16")))
    assert [(size["name"], size["axes"]) for size in bounds["sizes"]] == [("length", {"sound": [2]})]
    assert eval(bounds["outputs"]["scores"][2], {"length": 5}) == 3


def test_a_mask_of_the_models_own_stays_above_the_padding():
    text = "g (float[1,t] x) => (float[1,t] y, int64[1,1] best) { y = Softmax(x) best = ArgMax<axis=1>(x) }"
    model, size = bounded(text, Bound("t", 8)), np.array([2], np.int32)
    assert run(model, {"x": np.full((1, 8), np.finfo(np.float32).min), "t": size})["y"][0, :2].tolist() == [0.5, 0.5]
    assert run(model, {"x": np.full((1, 8), -np.inf, np.float32), "t": size})["best"] == 0


def test_a_deviation_of_one_element_is_no_fault():
    text = """g (float[1,4,t] x) => (float[1,4,1] y) <int64[1] last = {2}, float one = {1}> {
        mean = ReduceMean<axes=[2]>(x) d = Sub(x, mean) squares = Mul(d, d) sum = ReduceSum(squares, last)
        size = Shape<start=2>(x) count = Cast<to=1>(size) fewer = Sub(count, one) y = Div(sum, fewer) }"""
    x = normal(1, 4, 7)
    got = run(bounded(text, Bound("t", 30)), {"x": padded(x, 30), "t": np.array([7], np.int32)})["y"]
    np.testing.assert_allclose(got, x.var(2, ddof=1, keepdims=True), rtol=1e-5)


def test_compare_pads_the_feeds_of_the_original():
    model = bounded(SPEECH, Bound("frames", 16))
    assert onnxkit.compare(parse(SPEECH), model).verification.status == "passed"
    other = parse(SPEECH.replace("GlobalMaxPool", "GlobalAveragePool"))
    assert onnxkit.compare(other, model).verification.status == "failed"
    assert onnxkit.compare(parse(SPEECH), model, max_error=0.01).verification.status == "passed"


def test_verification_finds_a_wrong_mask(monkeypatch):
    monkeypatch.setitem(reductions.NEUTRAL, "GlobalMaxPool", 100)
    with pytest.raises(onnxkit.VerificationError):
        bounded(SPEECH, Bound("frames", 16))


@pytest.mark.parametrize("is_bounded_before", [False, True])
def test_calibration_takes_any_size_and_leaves_the_padding_out(is_bounded_before):
    samples = [{"x": normal(1, 4, length)} for length in range(6, 30, 3)]
    source = bounded(SPEECH, Bound("frames", 64)) if is_bounded_before else parse(SPEECH)
    edits = [] if is_bounded_before else [Bound("frames", 64)]
    model = onnxkit.quantize(source, edits=edits, calibration=samples, target="npu", max_error=0.03).to_proto()
    assert "QuantizeLinear" in {node.op_type for node in model.graph.node}
    x = normal(1, 4, 31)
    want = run(parse(SPEECH), {"x": x})["y"]
    got = run(model, {"x": padded(x, 64, 0), "frames": np.array([31], np.int32)})["y"][..., :16]
    assert np.linalg.norm(got - want) < 0.06 * np.linalg.norm(want)


def test_masks_survive_calibration_on_samples_without_padding():
    text = """g (float[1,4,n] x) => (float[1,4,n] y) {
        t = Transpose<perm=[0,2,1]>(x) s = MatMul(t, x) p = Softmax(s) m = MatMul(p, t)
        y = Transpose<perm=[0,2,1]>(m) }"""
    samples = [{"x": normal(index, 4, 16)[-1:]} for index in range(1, 24)]
    result = onnxkit.quantize(parse(text), edits=[Bound("n", 16)], calibration=samples, target="npu", max_error=0.02)
    x = normal(1, 4, 3) / 2
    got = run(result.to_proto(), {"x": padded(x, 16, 0), "n": np.array([3], np.int32)})["y"][..., :3]
    np.testing.assert_allclose(got, run(parse(text), {"x": x})["y"], atol=0.1)


def test_a_sample_past_the_bound_is_refused():
    with pytest.raises(onnxkit.OptionError, match="past the bound of 16"):
        bounded(SPEECH, Bound("frames", 16), feeds=[{"x": normal(1, 4, 17)}])
