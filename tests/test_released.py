"""What the first release wrote, and what was written for it, must keep working. Nothing in `released/` is edited."""

import json
import re
import runpy
from pathlib import Path

import pytest
from report_keys import keys

import onnxkit
from onnxkit.cli import main

RELEASED = Path(__file__).parent / "released"
HALF = "--fp16 --keep-io-types --keep-fp32 down --max-error 0.01"


def stored(name):
    return json.loads((RELEASED / f"{name}.json").read_text(encoding="utf-8"))


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model.onnx", "half.onnx"):
        Path(name).write_bytes((RELEASED / name).read_bytes())


@pytest.mark.parametrize(("command", "flags"), stored("flags").items())
def test_every_flag_is_still_there(command, flags, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(flags.split()) <= set(re.findall(r"--?[\w-]+", capsys.readouterr().out.partition("\n\n")[0]))


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("slim", "slim model.onnx --report report.json"),
        ("half", f"slim model.onnx {HALF} --report report.json"),
        ("quantize", "quantize model.onnx --prefer size --report report.json"),
        ("compare", "compare model.onnx model.onnx --layers --report report.json"),
        ("inspect", "inspect model.onnx --json"),
        ("bench", "bench model.onnx --json --runs 1"),
    ],
)
def test_every_key_of_a_report_is_still_there(name, line, capsys):
    assert main(line.split()) == 0
    text = capsys.readouterr().out if "--json" in line else Path("report.json").read_text(encoding="utf-8")
    assert keys(stored(name)) <= keys(json.loads(text))


def test_a_program_runs(tmp_path):
    runpy.run_path(str(RELEASED / "program.py"))["main"]("model.onnx", tmp_path)


def test_settings_apply():
    assert main(["slim", "model.onnx", "--config", str(RELEASED / "settings.toml")]) == 0
    summary = onnxkit.inspect("model.slim.onnx")
    assert (summary.opsets, summary.inputs[0].shape, summary.op_counts["Softplus"]) == ({"": 21}, [1, 16], 1)


def test_a_plan_applies():
    report = onnxkit.quantize("model.onnx", plan=RELEASED / "plan.json").report
    assert report.to_dict()["quantization"]["plan"] == stored("plan")


def test_a_converted_model_counts_as_done():
    assert main(f"slim half.onnx --check {HALF}".split()) == 0
