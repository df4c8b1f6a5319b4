"""Positions and angles stay float32, whatever the made-up feeds show."""

import numpy as np
import pytest
from halving import FLOAT, FLOAT16, Halved
from models import parse, run

import onnxkit

RATES = "float[1,8] rates = {1, 0.316, 0.1013, 0.0316, 0.01017, 0.00316, 0.00103, 0.000316}"
ANGLES = {
    "timestep": "a = Mul(t, rates)",
    "product": "a = MatMul(t, rates)",
    "rotary": "s = Shape(x) e = Expand(rates, s) f = Cast<to=1>(i) a = Mul(f, e)",
    "expanded product": "s = Shape(rates) e = Expand(rates, s) f = Cast<to=1>(i) a = MatMul(f, e)",
    "offset": "f = CastLike(i, x) m = Mul(f, rates) b = Tanh(x) a = Add(m, b)",
    "shifted": "f = Cast<to=1>(i) p = Add(f, t) a = Mul(p, rates)",
    "wrapped": "f = Floor(t) p = Sub(t, f) a = Mul(p, rates)",
}


@pytest.mark.parametrize("keep_io_types", [True, False])
@pytest.mark.parametrize("form", ANGLES)
def test_an_angle_keeps_its_digits(form, keep_io_types):
    halved = Halved(
        f"""g (float[n,1] t, int64[n,1] i, float[n,8] x) => (float[n,8] y) <{RATES}, float[8,8] w = random> {{
        {ANGLES[form]} c = Cos(a) h = Add(c, x) y = MatMul(h, w) }}""",
        keep_io_types=keep_io_types,
    )
    assert halved.types["w"] == FLOAT16
    halved.assert_close(t=[[981.3], [4099.6]], i=[[4099], [30001]], x=np.zeros((2, 8)))


@pytest.mark.parametrize(
    "body",
    [
        "f = Cast<to=1>(i) c = Less(f, t) m = Cast<to=1>(c) y = Add(m, x)",
        "f = Cast<to=1>(i) d = Sub(t, f) y = Mul(d, x)",
        "k = Cast<to=7>(t) c = Greater(k, i) m = Cast<to=1>(c) h = Tanh(t) y = Add(m, h)",
    ],
)
def test_a_float_input_that_holds_positions_stays_float32(body):
    halved = Halved(f"g (float[n] t, int64[n] i, float[n] x) => (float[n] y) {{ {body} }}")
    assert halved.types["t"] == FLOAT and "input 't' stays float32" in halved.report.warnings[0]
    halved.assert_close(t=[4097.0], i=[4096], x=[1.0])


def test_a_small_angle_from_a_layer_is_halved():
    halved = Halved("""g (float[1,2,n] x) => (float[1,2,n] y) <float[2,2,1] w = random> {
        c = Conv(x, w) s = Sin(c) y = Add(c, s) }""")
    assert halved.casts == 0


@pytest.mark.parametrize("half", ["fp16", "bf16"])
def test_eyelike_gives_the_type_that_its_output_declares(half):
    text = "g (float[3,4] x) => (float[3,4] y) { t = Tanh(x) y = EyeLike<k=1>(t) }"
    model = onnxkit.slim(parse(text, 21), keep_io_types=True, rules=[], **{half: True}).to_proto()
    assert next(node for node in model.graph.node if node.op_type == "EyeLike").output == ["y"]
    if half == "fp16":
        found = run(model, {"x": np.ones((3, 4), np.float32)})["y"]
        assert found.dtype == np.float32 and np.array_equal(found, np.eye(3, 4, 1))
