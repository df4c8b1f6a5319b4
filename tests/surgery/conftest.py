from types import SimpleNamespace

import onnx
import pytest
from models import parse

from onnxkit.cli import main


@pytest.fixture
def edit(tmp_path, monkeypatch, capsys):
    """Runs a command on `m.onnx`, which is written first if a model is given."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)

    def run(model, *flags, command="edit", code=0, opset=17):
        if model is not None:
            domains = {"custom": 1} if "custom." in str(model) else None
            onnx.save(parse(model, opset, domains) if isinstance(model, str) else model, "m.onnx")
        found = main([command, "m.onnx", "-o", "out.onnx", "--strict", *map(str, flags)])
        out, err = capsys.readouterr()
        assert found == code, err
        return SimpleNamespace(model=None if code else onnx.load("out.onnx"), out=out, err=err)

    return run
