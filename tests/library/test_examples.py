import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import ops, parse, run

import onnxkit

EXAMPLES = Path(__file__).parents[2] / "examples"
NETWORK = """g (float[n,3,8,8] image) => (float[n,2,3,3] y)
<float[4,3,3,3] u = random, float[4] bias = random, float[2,4,1,1] v = random, float[1] slope = {0.25}> {
    first = Conv <strides = [2, 2]> (image, u, bias) hidden = Relu(first) second = Conv(hidden, v)
    y = PRelu(second, slope) }"""


@pytest.mark.parametrize(
    ("plugin", "op"), [("fuse_custom_op.py", "com.microsoft::FusedConv"), ("port_graphsurgeon_script.py", "LeakyRelu")]
)
def test_plugins(plugin, op):
    result = onnxkit.slim(parse(NETWORK), plugins=[EXAMPLES / plugin], rules=[], strict=True)
    assert ops(result)[op] == 1


def test_preprocessing(tmp_path, monkeypatch):
    onnx.save(model := parse(NETWORK), source := tmp_path / "model.onnx")
    monkeypatch.setattr(sys, "argv", ["", str(source), str(tmp_path / "out.onnx")])
    runpy.run_path(EXAMPLES / "add_preprocessing.py", run_name="__main__")
    pixels = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
    image = ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2).astype(np.float32)
    expected = run(model, {"image": image})["y"]
    np.testing.assert_allclose(run(tmp_path / "out.onnx", {"pixels": pixels})["y"], expected, atol=1e-4)
