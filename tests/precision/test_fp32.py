import numpy as np
import onnx
import pytest
from models import parse, run

import onnxkit

FLOAT = """g (float[n,8] x, bool c) => (float[n,8] y) <float[8,8] w = random> {
    m = MatMul(x, w)  s = Shape(m)  ones = ConstantOfShape<value = float[1] {1}>(s)  i = Cast<to = 7>(ones)
    f = Cast<to = 1>(i)
    y = If<then_branch = a () => (float[n,8] p) { k = Constant<value = float {2}>()  t = Mul(m, k)  p = Add(t, f) },
           else_branch = b () => (float[n,8] q) { q = Tanh(m) }>(c) }"""
FEED = {"x": np.random.default_rng(0).standard_normal((3, 8)).astype(np.float32), "c": np.array(True)}


def other_model(kind):
    if kind == "double":
        return parse(FLOAT.replace("float", "double").replace("to = 1>", "to = 11>"), 22)
    return onnxkit.slim(parse(FLOAT, 22), **{kind: True}).to_proto()


def float_types(model):
    graphs = [model.graph, *(item.g for node in model.graph.node for item in node.attribute if item.HasField("g"))]
    ports = (port for graph in graphs for port in (*graph.input, *graph.output, *graph.value_info))
    types = {port.type.tensor_type.elem_type for port in ports}
    types |= {tensor.data_type for graph in graphs for tensor in graph.initializer}
    return types - {onnx.TensorProto.BOOL, onnx.TensorProto.INT64}


@pytest.mark.parametrize(("kind", "error"), [("fp16", 2e-3), ("bf16", 2e-2), ("double", 1e-6)])
def test_the_whole_model_becomes_float32(kind, error):
    result = onnxkit.slim(other_model(kind), fp32=True, strict=True).to_proto()
    onnx.checker.check_model(result, full_check=True)
    assert float_types(result) == {onnx.TensorProto.FLOAT}
    want = run(parse(FLOAT, 22), FEED)["y"]
    np.testing.assert_allclose(run(result, FEED)["y"], want, atol=error * np.abs(want).max(), strict=True)
    assert not onnxkit.slim(result, fp32=True).changed


def test_the_ports_may_keep_their_types():
    options = {"fp32": True, "keep_io_types": True}
    result = onnxkit.slim(other_model("fp16"), strict=True, **options).to_proto()
    assert run(result, FEED | {"x": FEED["x"].astype(np.float16)})["y"].dtype == np.float16
    assert {tensor.data_type for tensor in result.graph.initializer} <= {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64}
    assert not onnxkit.slim(result, **options).changed


def test_the_lowest_double_still_masks():
    text = """g (double[2,3] x) => (double[2,3] y) <double[2,1] mask = {0, -1.7e308}> {
        s = Add(x, mask)  y = Softmax(s) }"""
    result = onnxkit.slim(parse(text), fp32=True, strict=True).to_proto()
    np.testing.assert_allclose(run(result, {"x": np.ones((2, 3), np.float32)})["y"], 1 / 3, rtol=1e-6)


def test_a_model_that_needs_double_fails():
    text = """g (double[8] x) => (double[8] y) <double big = {1e9}> { s = Add(x, big)  y = Sub(s, big) }"""
    with pytest.raises(onnxkit.VerificationError, match="after --fp32"):
        onnxkit.slim(parse(text), fp32=True)


def test_a_tiny_epsilon_stays_positive():
    text = "g (double[4] x) => (double[4] y) <double e = {1e-60}> { a = Relu(x)  b = Add(a, e)  y = Div(a, b) }"
    result = onnxkit.slim(parse(text), fp32=True, strict=True).to_proto()
    assert run(result, {"x": np.float32([-1, 0, 1, 2])})["y"].tolist() == [0, 0, 1, 1]
