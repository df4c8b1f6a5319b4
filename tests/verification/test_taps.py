import numpy as np
import pytest
from models import parse, run

import onnxkit
from onnxkit.verify.taps import Taps

TEXT = """g (float[2] x, bool go) => (float[2] y, float[2] z) <int64 n = {3}> {
    y = Loop(n, go, x) <body = b (int64 i, bool c, float[2] p) => (bool d, float[2] q) {
        d = Identity(c) doubled = Add(p, p) q = Neg(doubled) }>
    z = If(go) <then_branch = t () => (float[2] u) { negated = Neg(x) u = Abs(negated) },
        else_branch = e () => (float[2] v) { v = Relu(x) }> }"""


@pytest.mark.parametrize(
    ("name", "go", "expected"),
    [
        ("doubled", True, [2, 4, -4, -8, 8, 16]),
        ("doubled", False, []),
        ("negated", True, [-1, -2]),
        ("negated", False, []),
    ],
)
def test_a_tensor_inside_a_body_is_shown_for_every_time_that_it_ran(name, go, expected):
    taps = Taps(onnxkit.load(parse(TEXT)))
    output = taps.show(taps.values[name])
    found = run(onnxkit.to_proto(taps.executable().model), {"x": np.float32([1, 2]), "go": np.array(go)})
    assert found[output].tolist() == expected
