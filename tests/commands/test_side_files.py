"""Feeds, plans and reports: they are read with clear errors, and never land on another file of the run."""

import io
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

SAMPLE = np.random.default_rng(0).standard_normal((8, 32))


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "quantize model.onnx -o q.onnx --save-plan model.onnx",
        "quantize model.onnx -o q.onnx --save-plan ./q.onnx",
        "quantize model.onnx --save-plan model.quant.onnx",
        "quantize model.onnx -o q.onnx --external-data --save-plan q.onnx.data",
        "quantize model.onnx --save-plan r.json --report r.json",
        "quantize model.onnx --plan link.json --report link.json",
        "quantize model.onnx --calibration . -o feed.npz",
        "slim model.onnx -o r.json --report r.json",
        "slim model.onnx --report link.json",
        "slim model.onnx --feed feed.npz -o feed.npz",
        "compare model.onnx model.onnx --report link.json",
    ],
)
def test_no_output_lands_on_another_file_of_the_run(cli, write, line):
    os.link(write(), "link.json")
    np.savez("feed.npz", x=SAMPLE)
    before = contents()
    run = cli(line)
    assert (run.code, contents()) == (2, before)
    assert "would overwrite" in run.err or "weights may go" in run.err


def test_a_data_file_does_not_take_the_name_of_the_input(cli, write):
    before = write("out.onnx.data").read_bytes()
    assert cli("slim out.onnx.data -o out.onnx --external-data").code == 0
    assert Path("out.onnx.data").read_bytes() == before


def test_two_models_do_not_share_a_default_output(cli, write):
    write("a.onnx"), write("a")
    assert "a.slim.onnx" in cli("slim a.onnx a").err


def test_a_report_replaces_the_old_one_whole(cli, write):
    Path("r.json").write_text("old")
    os.link("r.json", "kept.txt")
    assert cli("slim --report r.json", write()).code == 0
    assert (Path("kept.txt").read_text(), Path("r.json").read_text()[0]) == ("old", "{")


def archive(save=np.savez, **arrays):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


def zipped(name, data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as folder:
        folder.writestr(name, data)
    return file.getvalue()


PACKED = archive(np.savez_compressed, x=SAMPLE)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"", "it is empty"),
        (b"1,2,3\n", "not in numpy's .npz format"),
        (archive(x=np.array([{}], object)), "Python objects"),
        (PACKED[:200], "not a zip file"),
        (PACKED[:80] + bytes(40) + PACKED[120:], ""),
        (zipped("x.txt", b"text"), "not an array"),
        (zipped("x.npy", b"\x93NUMPY\1\0\x10\0{'descr': ((((( "), ""),
    ],
    ids=range(8),
)
def test_a_bad_feed_file_gets_one_clear_line(cli, write, data, cause):
    Path("feed.npz").write_bytes(data)
    run = cli("slim --feed feed.npz", write())
    assert (run.code, run.err.count("\n"), "pickle" in run.err) == (2, 1, False)
    assert "cannot read the feed feed.npz" in run.err and cause in run.err


def test_a_calibration_folder_from_a_mac_is_read(cli, write):
    np.savez("a.npz", x=SAMPLE)
    Path("._a.npz").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X        ")
    assert cli("quantize --calibration .", write()).code == 0


def test_feed_sizes_may_have_spaces_and_large_ones_get_usable_advice(cli, write):
    assert cli("slim", write(), "--feed", "x:2, 32").code == 0
    assert "give them as arrays" in cli("slim model.onnx --feed x:99999999,32").err


@pytest.mark.skipif(sys.platform != "linux", reason="needs a file name that is not UTF-8")
def test_a_latin_1_file_name_works_with_external_data(cli, write):
    assert cli("slim --external-data --strict", write(os.fsdecode(b"caf\xe9.onnx"))).code == 0


def test_the_settings_that_were_found_are_not_overwritten(cli, write):
    write(), Path("onnxkit.toml").write_text("opset = 20")
    assert (cli("slim model.onnx -o onnxkit.toml").code, Path("onnxkit.toml").read_text()) == (2, "opset = 20")


def test_a_feed_whose_name_is_too_long_gets_a_clear_error(cli, write):
    done = cli("slim", write(), "--feed", f"x:{'a' * 300}.npy")
    assert done.code == 2 and "cannot read the feed" in done.err
