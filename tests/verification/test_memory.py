"""Made-up feeds are sized by the memory that the shapes predict."""

import math

import pytest
from models import parse

import onnxkit

SPATIAL = """g (float[batch,4,height,width] x) => (float[batch,?,?] y) <int64[3] flat = {{0, 4, -1}}> {{
    i = Identity(x)  k = Reshape(i, flat)  q = Transpose<perm=[0,2,1]>(k)  {} }}"""


@pytest.mark.parametrize(
    "attention",
    [
        "s = MatMul(q, k)  p = Softmax(s)  y = MatMul(k, p)",
        "y = Attention<q_num_heads=4, kv_num_heads=4>(q, q, q)",
    ],
    ids=["spelled out", "fused"],
)
def test_attention_over_all_pixels_gets_small_pictures(attention):
    verification = onnxkit.slim(parse(SPATIAL.format(attention), 23), strict=True).report.verification
    shapes = [feed["x"] for feed in verification.feeds]
    assert max(batch * (height * width) ** 2 * 4 for batch, _, height, width in shapes) < 200 << 20
    assert {shape[0] for shape in shapes} == {1, 2, 3}
    assert all(shape[2] != shape[3] for shape in shapes)


def test_a_cheap_model_keeps_large_pictures():
    verification = onnxkit.slim(parse(SPATIAL.format("y = Relu(q)"))).report.verification
    assert max(math.prod(feed["x"][2:]) for feed in verification.feeds) == 128 * 96


def test_inspect_shows_the_peak():
    """The input and both branches are alive when the second is computed."""
    text = "g (float[n,1000] x) => (int64[n,1] y) { a = Relu(x)  b = Tanh(x)  c = Add(a, b)  y = ArgMax<axis=1>(c) }"
    found = onnxkit.inspect(parse(text), dims={"n": 5})
    assert found.peak_bytes == found.to_dict()["peak_bytes"] == 3 * 5 * 1000 * 4
    assert "peak memory" in str(found)


def test_the_tensors_inside_a_function_count():
    text = """g (float[n,4] x) => (float[n,4] y) { y = local.Attend(x) }
        <domain: "local", opset_import: ["": 17]>
        Attend(x) => (y) { t = Transpose(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x) }"""
    assert onnxkit.inspect(parse(text, domains={"local": 1}), dims={"n": 1000}).peak_bytes == (2 * 1000 + 4) * 1000 * 4
