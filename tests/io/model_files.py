"""Small model files, and the command's answer to them."""

import numpy as np
import onnx
from models import parse, run

from onnxkit.cli import main

FEED = {"x": np.ones((1, 32), np.float32)}


def dense(scale=1.0):
    """A model with one node to remove, and a weight that is large enough to stay on disk."""
    model = parse("g (float[1,32] x) => (float[1,32] y) { same = Identity(x)  y = MatMul(same, w) }")
    weight = np.arange(1024, dtype=np.float32).reshape(32, 32) * scale
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def write(path, model=None, location=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model or dense(), path, save_as_external_data=location is not None, location=location)
    return path


def answer(path):
    """What the file computes. Both onnx and onnxruntime must accept it."""
    onnx.load(path)
    return run(path, FEED)["y"].tolist()


def expected(scale=1.0):
    return run(dense(scale), FEED)["y"].tolist()


def slim(*arguments):
    return main(["slim", *map(str, arguments)])


def listing(folder):
    return sorted(path.name for path in folder.iterdir())
