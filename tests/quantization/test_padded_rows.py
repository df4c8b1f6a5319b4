"""NaN in a padded row stays there, although one range serves all rows and calibration saw no padding."""

import numpy as np
import pytest
from models import run
from quantizable import build, normal

import onnxkit

LAYERS = "a = MatMul(h, w1)  r = Relu(a)  y = MatMul(r, w2)"
SOFTMAX = "hidden = Constant<value_float=-inf>()  m = Where(real, x, hidden)  p = Softmax(m)  h = Mul(p, x)"
REAL = np.arange(16).reshape(1, 16, 1) < 12

MASKS = {
    "booleans": ("bool[1,t,1] real", SOFTMAX, np.ones_like(REAL), REAL),
    "pad tokens": (
        "int64[1,t,1] real0",
        f"pad = Constant<value_int=0>()  real = Greater(real0, pad)  {SOFTMAX}",
        np.arange(1, 17).reshape(1, 16, 1),
        REAL * 7,
    ),
    "additive": (
        "float[1,t,1] bias",
        "m = Add(x, bias)  p = Softmax(m)  h = Mul(p, x)",
        np.zeros(REAL.shape, np.float32),
        np.where(REAL, 0, -np.inf).astype(np.float32),
    ),
    "floats that keep": (
        "float[1,t,1] keep",
        "z = Mul(x, keep)  n = ReduceL2<axes=[2]>(z)  h = Div(z, n)",
        np.ones(REAL.shape, np.float32),
        REAL.astype(np.float32),
    ),
    "zero by zero": (
        "int64[1,t,1] keep",
        "f = Cast<to=1>(keep)  z = Mul(x, f)  n = ReduceL2<axes=[2]>(z)  h = Div(z, n)",
        np.ones(REAL.shape, np.int64),
        REAL * 1,
    ),
}


def quantized(port, body, unpadded):
    model = build(f"g (float[1,t,64] x, {port}) => (float[1,t,64] y) <float[64,64] w1, float[64,64] w2> {{ {body} }}")
    data = [{"x": normal(1, 16, 64, seed=seed), port.split()[1]: unpadded} for seed in range(4)]
    return model, onnxkit.quantize(model, calibration=data, scheme="int8/channel/dynamic-tensor")


@pytest.mark.parametrize("kind", MASKS)
def test_real_rows_are_spared(kind):
    port, masking, unpadded, padded = MASKS[kind]
    model, result = quantized(port, f"{masking}  {LAYERS}", unpadded)
    feed = {"x": normal(1, 16, 64, seed=9), port.split()[1]: padded}
    want, got = run(model, feed)["y"], run(result.to_proto(), feed)["y"]
    assert np.isnan(want[0, 12:]).any()
    assert np.linalg.norm(got[0, :12] - want[0, :12]) < 0.1 * np.linalg.norm(want[0, :12])


def test_a_model_that_guards_its_softmax_gets_no_further_guard():
    guarded = SOFTMAX.replace(
        "h = Mul(p, x)", "bad = IsNaN(p)  zero = Constant<value_float=0.0>()  h = Where(bad, zero, p)"
    )
    _, result = quantized("bool[1,t,1] real", f"{guarded}  {LAYERS}", np.ones_like(REAL))
    assert "Abs" not in result.report.after.op_counts
