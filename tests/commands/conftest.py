import shutil
from types import SimpleNamespace

import onnx
import pytest
from models import parse

from onnxkit.cli import main

WASTEFUL = """g (float[n,32] x) => (float[n,32] y) <float[32,32] w = random> {
    copy = Identity(x) product = MatMul(copy, w) y = Tanh(product) }"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty repository."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        try:
            code = main([*line.split(), *map(str, more)])
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err, rows=[" ".join(row.split()) for row in out.splitlines()])

    return run


@pytest.fixture
def write(tmp_path):
    """Saves a model, by default one that slims from three nodes to two."""

    def save(name="model.onnx", text=WASTEFUL):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(parse(text, domains={"com.example": 1} if "com.example" in text else None), path)
        return path

    return save


@pytest.fixture(scope="module")
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no browser is installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program).new_page()
