import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from models import parse

import onnxkit

pytestmark = pytest.mark.skipif(find_spec("openvino") is None, reason="needs the openvino extra")
ENCODER = Path(__file__).parents[2] / "fixtures" / "encoder.onnx"
ON_OPENVINO = {"provider": "openvino", "target": "openvino"}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino.tools.ovc", None)


@pytest.mark.parametrize("opset", [None, 23])
def test_a_result_is_verified_in_openvino(tmp_path, opset):
    result = onnxkit.slim(ENCODER, tmp_path / "out.onnx", opset=opset, strict=True, external_data=True, **ON_OPENVINO)
    assert result.report.verification.provider == "openvino"


def test_a_wrong_rule_is_caught_and_named():
    @onnxkit.rule("Tanh")
    def drop_tanh(b, node):
        return node.inputs[0]

    model = parse("g (float[N] x) => (float[N] y) { t = Tanh(x) y = Neg(t) }")
    with pytest.raises(onnxkit.VerificationError, match="drop_tanh"):
        onnxkit.slim(model, rules=drop_tanh, **ON_OPENVINO)


def test_outputs_keep_their_names_and_unused_inputs_are_taken():
    model = parse(
        "g (float[2] x, float[2] u) => (float[2] b, float[2] a, float[2] c) { a = Neg(x) b = Abs(x) c = Identity(a) }"
    )
    got = onnxkit.Runner(model, "openvino")(np.float32([1, -2]), np.float32([0, 0]))
    assert [got[name].tolist() for name in "abc"] == [[-1, 2], [1, 2], [-1, 2]]


def test_its_nodes_are_profiled():
    (profile,) = onnxkit.bench(ENCODER, providers=["openvino"], runs=2, profile=True).profiles
    assert (profile.provider, "FullyConnected" in profile.ops) == ("openvino", True)
