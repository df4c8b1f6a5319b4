"""A model may return one tensor twice, and every command leaves it so."""

import shlex

import numpy as np
import onnx
import pytest
from models import parse, run

from onnxkit.cli import main

TWICE = """g (float[1,32] x) => (float[1,32] y, float[1,32] a, float[1,32] y)
    <float[32,32] u = random, float[32,32] w = random> { p = MatMul(x, u) a = Relu(p) y = MatMul(a, w) }"""


@pytest.mark.parametrize(
    ("lines", "outputs"),
    [
        ("slim m.onnx", "yay"),
        ("slim m.onnx --fp16 --keep-io-types", "yay"),
        ("quantize m.onnx --max-error 0.1", "yay"),
        ("edit m.onnx --add-outputs p", "yayp"),
        ("edit m.onnx --drop-outputs a", "yy"),
        ("edit m.onnx --rename y=z", "zaz"),
        ("edit m.onnx --io-type y=float64", "yay"),
        ("edit m.onnx --append y:l2norm", "yay"),
        ("edit m.onnx --dynamic x:0=batch", "yay"),
        ("edit m.onnx --replace a:y=my.Layer", "yay"),
        ("edit m.onnx --set-weight w=1 --remove a", "yay"),
        ("edit m.onnx --inputs p --opset 18", "yay"),
        ("split m.onnx -o parts --at a; merge parts/part1.onnx parts/part2.onnx", "yay"),
        ("split m.onnx -o parts --max-size 5kB; merge parts/part1.onnx parts/part2.onnx", "yay"),
        ("edit m.onnx -o n.onnx --rename y=z,a=b; merge m.onnx n.onnx", "yayzbz"),
    ],
)
def test_an_output_stays_repeated(lines, outputs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(TWICE), "m.onnx")
    for line in f"{lines} -o out.onnx".split(";"):
        assert main([*shlex.split(line), "--strict"]) == 0, capsys.readouterr().err
    model = onnx.load("out.onnx")
    assert "".join(value.name for value in model.graph.output) == outputs
    assert run(model, {model.graph.input[0].name: np.ones((1, 32), np.float32)}).keys() == set(outputs)
