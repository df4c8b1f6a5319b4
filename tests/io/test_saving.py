import errno
import os
import subprocess
import sys
from itertools import count
from pathlib import Path
from shutil import copytree

import numpy as np
import onnx
import pytest
from model_files import answer, dense, expected, listing, slim, write

import onnxkit
from onnxkit.io import save, wire
from onnxkit.io import write as writing
from onnxkit.io.load import data_locations


@pytest.mark.parametrize(
    ("location", "flags", "files"),
    [(None, [], []), (None, ["--external-data"], ["out.onnx.data"]), ("sub.bin", [], ["out.onnx.data"])],
)
def test_the_layout_is_kept_and_a_rerun_changes_nothing(location, flags, files, tmp_path):
    source, out = write(tmp_path / "in" / "m.onnx", location=location), tmp_path / "out.onnx"
    contents = []
    for _ in range(2):
        assert slim(source, "-o", out, *flags) == 0
        assert listing(tmp_path) == ["in", "out.onnx", *files]
        contents.append([(tmp_path / name).read_bytes() for name in ("out.onnx", *files)])
    assert contents[0] == contents[1]
    assert answer(out) == expected()


def test_a_model_past_the_limit_of_protobuf_moves_to_one_aligned_file(tmp_path, monkeypatch):
    model = dense()
    for size in (257, 1 << 18, 259):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(size, np.float32), f"w{size}"))
    loaded = onnxkit.load(model)
    monkeypatch.setattr(wire, "MAX_MESSAGE_BYTES", 4000)
    onnxkit.save(loaded, out := tmp_path / "out.onnx")
    tensors = onnx.load(out, load_external_data=False).graph.initializer
    assert [int(tensor.external_data[1].value) for tensor in tensors] == [0, 4096, 8192, 8192 + (1 << 20)]
    assert answer(out) == expected()


@pytest.mark.parametrize("location", ["weights.bin", "sub/weights.bin"])
def test_in_place_keeps_the_name_of_the_data_file(location, tmp_path):
    (tmp_path / "sub").mkdir()
    path = write(tmp_path / "m.onnx", location=location)
    path.chmod(0o640)
    mode = path.stat().st_mode
    assert slim(path, "--in-place") == 0
    assert {item.relative_to(tmp_path).as_posix() for item in tmp_path.rglob("*")} == {"m.onnx", "sub", location}
    assert (answer(path), len(onnx.load(path).graph.node), path.stat().st_mode) == (expected(), 1, mode)


@pytest.mark.parametrize(("location", "fresh"), [("weights.bin", "m.onnx.data"), ("m.onnx.data", "m.onnx.1.data")])
def test_in_place_leaves_a_data_file_that_another_model_uses(location, fresh, tmp_path):
    path = write(tmp_path / "m.onnx", location=location)
    (other := tmp_path / "m.onnx.bak").write_bytes(path.read_bytes())
    stamp = (tmp_path / location).stat()
    assert slim(path, "--in-place") == 0
    assert data_locations(path) == {fresh}
    assert (tmp_path / location).stat().st_mtime_ns == stamp.st_mtime_ns
    assert answer(path) == answer(other) == expected()


def test_another_output_gets_its_own_name_for_the_data_file(tmp_path):
    out = write(tmp_path / "out.onnx", dense(2.0), location="old.bin")
    assert slim(write(tmp_path / "m.onnx"), "-o", out, "--external-data") == 0
    assert (data_locations(out), answer(out)) == ({"out.onnx.data"}, expected())


def test_the_weights_of_the_input_are_never_overwritten(tmp_path, capsys):
    (tmp_path / "sub").mkdir()
    path = write(tmp_path / "m.onnx", location="sub/out.onnx.data")
    assert slim(path, "-o", tmp_path / "sub" / "out.onnx.data") == 2
    assert "holds the weights of the input" in capsys.readouterr().err
    assert slim(path, "-o", tmp_path / "sub" / "out.onnx") == 0
    assert data_locations(tmp_path / "sub" / "out.onnx") == {"out.onnx.1.data"}
    assert answer(path) == expected()


@pytest.fixture
def cached(tmp_path):
    """A model as the Hugging Face cache holds it."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    write(blobs / "m.onnx", location="m.onnx_data")
    snapshot.mkdir(parents=True)
    for name, blob in (("m.onnx", "1a"), ("m.onnx_data", "2b")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    return snapshot / "m.onnx"


@pytest.mark.parametrize(("flags", "name"), [([], "m.slim.onnx"), (["--in-place"], "m.onnx")])
def test_links_into_a_cache_are_followed_and_their_targets_left_alone(flags, name, cached, tmp_path):
    before = {path: path.read_bytes() for path in (tmp_path / "blobs").iterdir()}
    assert slim(cached, "--strict", *flags) == 0
    assert answer(cached.with_name(name)) == expected()
    assert {path: path.read_bytes() for path in (tmp_path / "blobs").iterdir()} == before


@pytest.mark.parametrize("flags", [[], ["--outputs", "y"]])
def test_nothing_is_written_beside_the_input(flags, tmp_path):
    path = write(tmp_path / "in" / "m.onnx", location="w.bin")
    os.utime(path.parent, ns=(0, 0))  # which shows a write even to a user whom permissions do not stop
    path.parent.chmod(0o555)
    try:
        assert slim(path, "-o", tmp_path / "out.onnx", "--strict", *flags) == 0
        assert path.parent.stat().st_mtime_ns == 0
    finally:
        path.parent.chmod(0o755)


@pytest.mark.parametrize("location", [None, "m.onnx.data"])
@pytest.mark.parametrize(("fault", "code"), [(OSError(errno.ENOSPC, "No space left"), 2), (KeyboardInterrupt(), 130)])
def test_a_full_disk_or_an_interrupt_leaves_the_folder_as_it_was(location, fault, code, tmp_path, monkeypatch):
    def fail(file, pieces, size):
        file.write(next(pieces))
        raise fault

    path = write(tmp_path / "m.onnx", location=location)
    before = {item: item.read_bytes() for item in tmp_path.iterdir()}
    monkeypatch.setattr(writing, "_write", fail)
    assert slim(path, "--in-place") == code
    assert {item: item.read_bytes() for item in tmp_path.iterdir()} == before


def shifted():
    """Computes something else, with its weight at another offset, so that a mix of old and new files shows."""
    model = dense(2.0)
    model.graph.initializer.insert(0, onnx.numpy_helper.from_array(np.zeros(512, np.float32), "first"))
    return onnxkit.load(model)


def test_a_kill_between_any_two_renames_leaves_the_old_model_or_the_new(tmp_path, monkeypatch):
    path, rename, moments = write(tmp_path / "live" / "m.onnx", location="m.onnx.data"), Path.replace, []

    def rename_and_copy(source, target):
        rename(source, target)
        moments.append(copytree(path.parent, tmp_path / str(len(moments))))

    monkeypatch.setattr(Path, "replace", rename_and_copy)
    onnxkit.save(shifted(), path, external_data=True)
    assert [answer(folder / "m.onnx") for folder in moments] == [expected(2.0)] * 3
    assert listing(path.parent) == ["m.onnx", "m.onnx.data"]
    monkeypatch.undo()
    (stand_in,) = data_locations(killed := moments[0] / "m.onnx")
    onnxkit.save(onnxkit.load(killed), killed)
    assert (data_locations(killed), killed.with_name(stand_in).exists()) == ({"m.onnx.data"}, False)


@pytest.mark.parametrize("failing", range(3))
def test_an_interrupt_at_any_rename_leaves_the_old_model_or_the_new(failing, tmp_path, monkeypatch):
    path, rename, calls = write(tmp_path / "m.onnx", location="m.onnx.data"), Path.replace, count()

    def rename_or_fail(source, target):
        if next(calls) == failing:
            raise KeyboardInterrupt
        rename(source, target)

    monkeypatch.setattr(Path, "replace", rename_or_fail)
    with pytest.raises(KeyboardInterrupt):
        onnxkit.save(shifted(), path, external_data=True)
    assert answer(path) == expected(2.0 if failing else 1.0)
    assert listing(tmp_path) == ["m.onnx", "m.onnx.data"]


def test_a_draft_that_is_not_published_vanishes(tmp_path):
    with save.staged(onnxkit.load(dense()), tmp_path / "out.onnx", external_data=True) as draft:
        assert answer(draft.path) == expected()
    assert listing(tmp_path) == []


def test_weights_that_changed_since_loading_are_not_used(tmp_path):
    model = onnxkit.load(path := write(tmp_path / "m.onnx"))
    path.write_bytes(b"other")
    with pytest.raises(onnxkit.ModelError, match="changed after the model was loaded"):
        onnxkit.save(model, tmp_path / "out.onnx")


def test_a_model_is_saved_while_python_exits(tmp_path):
    source, out = write(tmp_path / "m.onnx"), tmp_path / "out.onnx"
    script = "import atexit, sys, onnxkit; atexit.register(onnxkit.save, onnxkit.load(sys.argv[1]), sys.argv[2])"
    subprocess.run([sys.executable, "-c", script, source, out], check=True)
    np.testing.assert_array_equal(answer(out), answer(source))
