"""Windows neither replaces nor removes a file that is open or mapped. Linux can say whether one is."""

import errno
import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from generative import write_folder
from models import parse

import onnxkit
from onnxkit.cli import main


def in_use():
    names = [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            names.append(str(link.readlink()))
    return [Path(name) for name in names if name.startswith("/") and Path(name).is_file()]


def write_model(path, external_data):
    model = parse("g (float[N,600] x) => (float[N,600] y) { c = Identity(x) p = MatMul(c, w) y = Tanh(p) }")
    weight = np.random.default_rng(0).standard_normal((600, 600), np.float32) / 25
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, path, save_as_external_data=external_data, location="weights.bin")
    return weight


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(
    "line",
    [
        "slim m.onnx --in-place",
        "slim m.onnx --in-place --fp16",
        "slim m.onnx -o m.onnx --tune",
        "edit m.onnx -o m.onnx --rename x=z",
        "quantize m.onnx -o m.onnx",
        "slim llm --in-place",
        "slim llm -o out",
        "bench m.onnx --profile --runs 1",
    ],
)
def test_no_file_is_replaced_or_removed_while_it_is_in_use(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    write_model("m.onnx", external_data=True)
    write_folder(tmp_path / "llm")
    touched, busy = [], []

    def watched(function):
        def call(*paths, dir_fd=None):
            folder = Path(f"/proc/self/fd/{dir_fd}") if dir_fd else Path()
            touched.extend(places := [(folder / it).resolve() for it in paths])
            busy.extend(file for file in in_use() if any(map(file.is_relative_to, places)))
            return function(*paths, **({"dir_fd": dir_fd} if dir_fd else {}))

        return call

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    assert main(line.split()) == 0
    assert touched
    assert not busy


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("refusal_after", [None, 0, 1000])
def test_weights_arrive_whole_however_much_the_kernel_copies(tmp_path, monkeypatch, external_data, refusal_after):
    weight, copy, calls = write_model(tmp_path / "m.onnx", external_data), getattr(os, "copy_file_range", None), []

    def refusing(source, target, _, *offsets):
        calls.append(offsets)
        if len(calls) > 1 or not refusal_after:
            raise OSError(errno.EXDEV, "another file system")
        return copy(source, target, refusal_after, *offsets)

    if copy and refusal_after is not None:
        monkeypatch.setattr(os, "copy_file_range", refusing)
    onnxkit.slim(tmp_path / "m.onnx", tmp_path / "out.onnx", verify=False)
    np.testing.assert_array_equal(
        onnx.numpy_helper.to_array(onnx.load(tmp_path / "out.onnx").graph.initializer[0]), weight
    )
