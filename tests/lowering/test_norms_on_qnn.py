"""QNN computes in float16, where the square in a spelled-out RMS norm overflows."""

import numpy as np
import pytest
from models import parse, run

import onnxkit

NORM = """g (float[1,4,64] x) => (float[1,4,64] y)
<float[64] w = random, float two = {2}, float epsilon = {1e-5}, int64[1] axes = {-1}> {
    squares = Pow(x, two) mean = ReduceMean(squares, axes) sum = Add(mean, epsilon) root = Sqrt(sum)
    unit = Div(x, root) y = Mul(unit, w) }"""


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [({"target": "qnn"}, True), ({"target": "qnn", "opset": 21}, False), ({"target": "npu"}, False)],
)
def test_the_opset_is_raised_for_the_engines_own_norm(options, is_fused):
    model, feed = parse(NORM, 18), {"x": np.linspace(-700, 700, 256, dtype=np.float32).reshape(1, 4, 64)}
    result = onnxkit.slim(model, strict=True, **options).to_proto()
    assert ([node.op_type for node in result.graph.node] == ["RMSNormalization"]) == is_fused
    np.testing.assert_allclose(run(result, feed)["y"], run(model, feed)["y"], atol=1e-5)
    assert not onnxkit.slim(result, **options).changed
