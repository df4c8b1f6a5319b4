import sys

import numpy as np
import pytest
from models import parse

import onnxkit
from onnxkit.api.runner import Runner
from onnxkit.cli import main

MODEL = parse(
    "g (float[N] x, float[N] y) => (float[N] sum, float[N] difference) { sum = Add(x, y) difference = Sub(x, y) }"
)
X, Y = np.array([3.0, 4.0]), np.array([1.0, 2.0])


def test_arrays_go_in_by_position_or_name_and_come_out_as_arrays():
    total, difference = Runner(MODEL)(X, y=Y)
    assert (total.tolist(), difference.tolist(), total.dtype) == ([4, 6], [2, 2], np.float32)


def test_the_first_installed_provider_runs():
    assert Runner(MODEL, ["missing", "cpu"]).provider == "CPUExecutionProvider"
    with pytest.raises(onnxkit.OptionError, match="provider is named 'missing'"):
        Runner(MODEL, "missing")


@pytest.mark.parametrize(
    ("arguments", "named", "message"),
    [
        ((X,), {}, "input 'y' is missing"),
        ((X, Y, Y), {}, "takes x, y, but got 3"),
        ((X, Y), {"x": X}, "input 'x' is given twice"),
        ((X,), {"z": Y}, "no input is named 'z'"),
    ],
)
def test_a_wrong_call_is_explained(arguments, named, message):
    with pytest.raises(onnxkit.OptionError, match=message):
        Runner(MODEL)(*arguments, **named)


def test_without_torch_the_error_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["export", "model.pt2"]) == 2
    assert "pip install 'onnxkit[torch]'" in capsys.readouterr().err
    assert Runner(MODEL)(X, Y).sum.tolist() == [4, 6]
