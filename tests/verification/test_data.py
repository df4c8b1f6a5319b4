"""`--feed` and `--calibration` take the same data."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import parse
from PIL import Image

import onnxkit
from onnxkit.cli import main
from onnxkit.data.feeds import bind
from onnxkit.data.reader import Data

LAYER = "g (float[2,16] x) => (float[2,16] y) <float[16,16] w = random> { h = MatMul(x, w) y = Tanh(h) }"
TWO_INPUTS = """g (float[2,16] x, float[2,n] z) => (float[2,16] y, float[2,n] u) <float[16,16] w = random> {
    y = MatMul(x, w) u = Neg(z) }"""
NET = "g (float[1,3,8,8] x) => (float[1,16,6,6] y) <float[16,3,3,3] w = random> { y = Conv(x, w) }"
BATCHES = np.random.default_rng(0).standard_normal((3, 2, 16), np.float32)
SCHEME = "int8/channel/static-minmax"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(LAYER), "m.onnx")
    for folder in ("archives", "arrays"):
        Path(folder).mkdir()
    for index, batch in enumerate(BATCHES):
        np.savez(f"archives/{index}.npz", x=batch)
        np.save(f"arrays/{index}.npy", batch)
        Path(f"cases/test_data_set_{index}").mkdir(parents=True)
        onnx.save_tensor(onnx.numpy_helper.from_array(batch), f"cases/test_data_set_{index}/input_0.pb")
    np.save("stack.npy", BATCHES)
    np.save("rows.npy", BATCHES.reshape(6, 16))


def report_of(line):
    assert main([*line.split(), "--report", "report.json"]) == 0
    return json.loads(Path("report.json").read_text(encoding="utf-8"))


def quantized(calibration):
    return onnxkit.quantize("m.onnx", calibration=calibration, scheme=SCHEME).to_proto()


@pytest.mark.parametrize("word", ["archives", "arrays", "cases", "stack.npy", "rows.npy", "x:stack.npy", "x:rows.npy"])
def test_each_form_of_arrays_serves_both_flags(word):
    feeds = bind(Data.of(word).feeds(), onnxkit.load("m.onnx"))
    np.testing.assert_array_equal([feed["x"] for feed in feeds], BATCHES)
    assert len(report_of(f"slim m.onnx --feed {word}")["verification"]["feeds"]) == 3
    assert quantized(word) == quantized([{"x": batch} for batch in BATCHES])


@pytest.mark.parametrize(
    "line",
    [
        "slim m.onnx --rename x=features --fp16 --keep-io-types",
        "slim m.onnx --tune",
        "edit m.onnx --dynamic x:0=batch",
        "edit m.onnx --set-weight w=0.5",
        "compare m.onnx m.onnx",
        "split m.onnx -o parts --at h",
        "merge m.onnx m.onnx -o both.onnx --connect y=x",
        "quantize m.onnx --scheme int8/channel/float",
    ],
)
def test_every_command_takes_bare_arrays_and_warns_of_a_dangling_link(line):
    Path("arrays/gone.npy").symlink_to("nowhere")
    report = report_of(f"{line} --feed arrays")
    assert sum("gone.npy" in warning for warning in report["warnings"]) == 1


def test_bench_takes_bare_arrays_and_warns_of_a_dangling_link():
    Path("arrays/gone.npy").symlink_to("nowhere")
    result = onnxkit.bench("m.onnx", feeds="arrays", runs=1)
    assert result.measurements[0].inputs == {"x": [2, 16]}
    assert "gone.npy" in result.warnings[0]


def test_pictures_feed_the_input_that_an_edit_makes_in_the_same_run():
    onnx.save(parse(NET), "net.onnx")
    Path("photos").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)).save("photos/a.png")
    report = report_of("slim net.onnx --image-input x:resize --fp16 --keep-io-types --feed photos")
    assert report["precision"]["ranges"] == "user"
    assert {"x": [1, 9, 12, 3]} in report["verification"]["feeds"]


def test_a_file_fills_the_input_that_is_not_named():
    feeds = bind(Data.of(["arrays", "z:2,5"]).feeds(), onnxkit.load(parse(TWO_INPUTS)))
    assert [feed["z"] for feed in feeds] == [(2, 5)] * 3
    report = onnxkit.quantize(parse(TWO_INPUTS), calibration=["arrays", "z:2,5"], scheme=SCHEME).report
    assert "the calibration data of input 'z' is made up" in report.warnings


def test_stacks_of_different_lengths_are_refused():
    np.save("short.npy", BATCHES[:2])
    with pytest.raises(onnxkit.OptionError, match="3 for 'x', 2 for 'z'"):
        onnxkit.slim(parse(TWO_INPUTS), feeds=["x:stack.npy", "z:short.npy"])


def test_sizes_alone_are_no_real_calibration_data():
    report = onnxkit.quantize(parse(TWO_INPUTS), calibration="z:2,5", scheme=SCHEME).report
    assert {tuple(feed["z"]) for feed in report.verification.feeds} == {(2, 5)}
    assert any("generated feeds" in warning for warning in report.warnings)
    with pytest.raises(onnxkit.OptionError, match="needs real data"):
        onnxkit.prune("m.onnx", calibration="x:2,16")
