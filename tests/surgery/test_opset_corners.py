"""Conversions whose faults show only on particular sizes or calls."""

import numpy as np
import pytest
from models import parse, run

import onnxkit


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_converts(model, opset, *feeds):
    onnxkit.convert_opset(converted := onnxkit.load(model), opset)
    for result in (onnxkit.to_proto(converted), onnxkit.slim(model, opset=opset, verify=False).to_proto()):
        for feed in feeds:
            for name, expected in run(model, feed).items():
                np.testing.assert_allclose(run(result, feed)[name], expected, 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("opset", [11, 17, 23])
def test_a_resize_picks_the_same_pixels_for_any_scales(opset):
    model = parse("g (float[1,1,h,w] x, float[4] s) => (float[1,1,a,b] y) { y = Resize(x, s) }", 10)
    factors = (0.3, 0.6, 0.95, 1, 1.1, 1.5, 2)
    assert_converts(model, opset, *({"x": normal(1, 1, 7, 9), "s": np.float32([1, 1, 1.1, it])} for it in factors))


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("is_ranked", [True, False])
def test_a_flattened_softmax_takes_empty_axes(axis, is_ranked):
    model = parse(f"g (float[a,b,c,d] x) => (float[a,b,c,d] y) {{ y = Softmax<axis={axis}>(x) }}", 11)
    if not is_ranked:
        model.graph.input[0].type.tensor_type.ClearField("shape")
    shapes = (2, 3, 2, 2), (0, 2, 2, 2), (2, 0, 2, 2), (2, 2, 2, 0), (0, 2, 0, 2)
    assert_converts(model, 13, *({"x": normal(*shape)} for shape in shapes))


@pytest.mark.parametrize("callee", ["F", "G"])
@pytest.mark.parametrize(
    ("body", "given", "opset"),
    [
        ("a, b = Split(u, o)", "int64[2] given = {1, 3}", 23),
        ("k = Constant<value=float[4]{1,2,3,4}>() a = LayerNormalization(u, k, o)", "float[4] given = random", 16),
    ],
)
def test_a_function_whose_caller_omits_an_input(body, given, opset, callee):
    head = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    text = f"""g (float[4] x) => (float[n] y, float[m] z) <{given}>
        {{ y = local.{callee}(x) z = local.{callee}(x, given) }}
        {head} F (u, o) => (v) {{ {body} c = Abs(a) d = Exp(c) v = Neg(d) }}"""
    text += f"{head} G (u, o) => (v) {{ v = local.F(u, o) }}" * (callee == "G")
    assert_converts(parse(text, 17, {"local": 1}), opset, {"x": normal(4)})


def test_the_mask_of_a_dropout_stays_as_it_was():
    assert_converts(parse("g (float[n] x) => (float[n] y, bool[n] m) { y, m = Dropout(x) }", 10), 23, {"x": normal(3)})


def test_an_op_is_not_raised_past_its_last_version():
    text = "g (float[1,3,4,4] x) => (float[1,3,4,4] y) { y = ImageScaler<scale=0.5, bias=[0.0,0.0,0.0]>(x) }"
    assert onnxkit.slim(parse(text, 8), target="onnxruntime", strict=True).report.after.opsets == {"": 8}
    with pytest.raises(onnxkit.OptionError, match=r"ImageScaler.*last version"):
        onnxkit.slim(parse(text, 8), opset=13)


def test_a_lowered_norm_with_statistics_takes_offsets_and_empty_sizes():
    text = """g (float[n,h,4] x) => (float[n,h,4] y, float[n,h,1] m, float[n,h,1] r) <float[4] s = random> {
        y, m, r = LayerNormalization(x, s) }"""
    offset = np.float32([[[1023, 1025, 1021, 1027]]])
    assert_converts(parse(text, 17), 16, {"x": offset}, {"x": normal(2, 0, 4)}, {"x": normal(2, 3, 4)})


def test_an_op_that_is_replaced_by_its_definition_takes_empty_sizes():
    text = "g (float[n,h,8] x, float[n,h,2] c) => (float[n,h,8] y) { y = RotaryEmbedding<num_heads=2>(x, c, c) }"
    feeds = ({"x": normal(*sizes, 8), "c": normal(*sizes, 2)} for sizes in ((0, 2), (2, 0), (2, 3)))
    assert_converts(parse(text, 23), 18, *feeds)


def test_a_sum_of_two_that_broadcasts_goes_down_to_an_add():
    model = parse("g (float[2,3] x, float[3] z) => (float[2,3] y) { y = Sum(x, z) }")
    assert onnxkit.slim(model, opset=7, strict=True).report.after.op_counts == {"Add": 1}


@pytest.mark.parametrize("verify_edits", [False, True])
def test_an_attention_that_returns_its_masked_scores_is_lowered(verify_edits):
    """onnxruntime's kernel hides a score as the lowest number, and the standard as -inf."""
    text = """g (float[1,1,3,4] q) => (float[1,1,3,4] y, float[1,1,3,3] scores) {
        y, "", "", scores = Attention<qk_matmul_output_mode=2, is_causal=1>(q, q, q) }"""
    q = np.random.default_rng(0).standard_normal((1, 1, 3, 4), np.float32)
    model = onnxkit.slim(parse(text, 23), opset=21, strict=True, verify_edits=verify_edits).to_proto()
    want = np.where(np.tri(3), q @ q.swapaxes(2, 3) / 2, -np.inf)
    np.testing.assert_allclose(run(model, {"q": q})["scores"], want, atol=1e-6)
