"""Models with layers that are large enough to quantise, and data for them."""

import re

import numpy as np
import onnx
from models import parse, run

from onnxkit import quantize

MLP = """g (float[N,64] x) => (float[N,32] y) <float[64,96] w1, float[96] b1, float[96,32] w2> {
    [first] a = Gemm(x, w1, b1)  r = Relu(a)  [second] y = MatMul(r, w2) }"""


def build(text, opset=17, **edits):
    """A float initializer without a value gets seeded weights, which `name=function` may change."""
    head, declared, body = re.fullmatch(r"(.*?)<(.*?)>\s*(\{.*)", text, re.DOTALL).groups()
    model, rng = parse(head + body, opset), np.random.default_rng(0)
    for shape, name in re.findall(r"float\[([\d,]*)\] (\w+)", declared):
        array = rng.normal(0, 0.2, [int(size) for size in shape.split(",") if size])
        array = edits.get(name, lambda it: it)(array).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def feeds(*shape, count=4):
    return [{"x": normal(*shape, seed=seed)} for seed in range(count)]


def planned(model, calibration, layers, **options):
    return quantize(model, calibration=calibration, plan={"format_version": 1, "layers": layers}, **options)


def error(model, result, feed):
    """Relative L2, measured without any of the package's own code."""
    pairs = zip(run(model, feed).values(), run(result.to_proto(), feed).values(), strict=True)
    return max(np.linalg.norm(got - want) / np.linalg.norm(want) for want, got in pairs)


def section(result):
    return result.report.to_dict()["quantization"]
