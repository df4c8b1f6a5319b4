import json
import os
import shutil
from pathlib import Path

import onnx
import pytest

from onnxkit.api import jobs
from onnxkit.cli import cache
from onnxkit.cli.parallel import _sharing_files

CHECK = "slim model.onnx --check --cache seen"


def with_data(write, name, location="weights.bin"):
    model = onnx.load(write(name))
    weight = model.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), weight.name))
    onnx.save(model, name, save_as_external_data=True, location=location)
    return Path(name)


@pytest.fixture
def started(monkeypatch):
    """The models that were really slimmed."""
    sources, start = [], jobs.start
    monkeypatch.setattr(
        jobs, "start", lambda source, *rest, **named: sources.append(source) or start(source, *rest, **named)
    )
    return sources


def test_jobs_give_what_one_process_gives(cli, write):
    names = [write(f"{name}.onnx").name for name in "abc"]
    Path("b.onnx").write_bytes(b"broken")
    runs = []
    for count in (1, 2):
        run = cli(f"slim --brief --jobs {count} --report report.json", *names)
        models = [(it["model"], it["after"]) for it in json.loads(Path("report.json").read_text())]
        runs.append((run.code, run.out, run.err, models, Path("c.slim.onnx").read_bytes()))
        Path("c.slim.onnx").unlink()
    assert runs[0] == runs[1]
    assert (runs[1][0], [name for name, _ in runs[1][3]]) == (2, ["a.onnx", "c.onnx"])


def test_models_that_share_a_file_take_turns(cli, write):
    a, b, c = with_data(write, "a.onnx"), with_data(write, "b.onnx", "other.bin"), Path(shutil.copy("a.onnx", "c.onnx"))
    assert _sharing_files([a, b, c]) == [[b], [a, c]]
    assert _sharing_files([a, b, Path()]) == [[a, b, Path()]]


def test_a_slim_file_is_skipped_until_something_changes(cli, write, started, monkeypatch):
    with_data(write, "model.onnx")
    assert [cli(CHECK).code, cli(CHECK).code, cli("slim model.onnx --in-place --cache seen").code] == [1, 1, 0]

    def is_skipped(*flags):
        started.clear()
        assert cli(CHECK, *flags).rows == ["model.onnx is slim already"]
        return not started

    assert [is_skipped(), is_skipped()] == [False, True]
    assert Path("seen/.gitignore").read_text() == "*\n"
    assert [is_skipped("--opset", 17), is_skipped("--opset", 17), is_skipped("--report", "r.json")] == [
        False,
        True,
        False,
    ]
    Path("onnxkit.toml").write_text('skip = ["fuse_gemm"]')
    assert [is_skipped(), is_skipped()] == [False, True]
    data, stamp = Path("weights.bin"), Path("weights.bin").stat()
    data.write_bytes(b"\1" + data.read_bytes()[1:])
    os.utime(data, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert [is_skipped(), is_skipped()] == [False, True]
    monkeypatch.setattr(cache, "_installation", lambda: ["another version"])
    assert not is_skipped()


def test_a_skipped_file_still_gets_its_warnings(cli, write, started):
    write(text="g (float[2] x) => (float[2] y) { y = Bernoulli(x) }")
    first, second = (cli(CHECK, "--target", "tensorrt") for _ in range(2))
    assert (len(started), second.err) == (1, first.err)
    assert "Bernoulli" in second.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--jobs 0", "1 or more"),
        ("--cache seen", "needs --check or --in-place"),
        ("--tune --jobs 2", "the machine to itself"),
        ("--tune --check", "cannot go with --check"),
        ("--save-spellings s.toml", "needs --tune"),
        ("--tune --save-spellings model.onnx", "model.onnx"),
        ("--spelling attention", "FAMILY=NAME"),
        ("--threads 0", "1 or more"),
    ],
)
def test_wrong_usage(cli, write, flags, message):
    write()
    run = cli(f"slim model.onnx {flags}")
    assert (run.code, message in run.err) == (2, True)


@pytest.mark.parametrize("flags", ["--cache seen", "--jobs 2"])
def test_an_impossible_data_file_gets_a_clear_error(cli, write, flags):
    path = with_data(write, "a.onnx")
    path.write_bytes(path.read_bytes().replace(b"weights.bin", b"weights\0bin"))
    run = cli(f"slim a.onnx --check {flags}", write())
    assert (run.code, run.err.startswith("error: "), run.err.count("\n")) == (2, True, 1)
