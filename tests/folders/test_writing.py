"""What a run on a folder writes, and what it must leave alone."""

import errno
import os
import shutil
import sys
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import files_in, parse, run

import onnxkit
from onnxkit.cli import main
from onnxkit.io import write
from onnxkit.io.load import data_locations

WEIGHT = np.arange(1024, dtype=np.float32).reshape(32, 32) / 1024
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs links and modes")


def save(name, data=None):
    model = parse("g (float[1,32] x) => (float[1,32] y) { same = Identity(x)  y = MatMul(same, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, name, format="protobuf", save_as_external_data=bool(data), location=data)


def save_sharing(name, owner, location):
    model = onnx.load(owner, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    Path(name).write_bytes(model.SerializeToString())


def assert_computes(name, dtype=np.float32):
    answer = run(Path(name), {"x": np.ones((1, 32), dtype)})["y"]
    np.testing.assert_allclose(answer[0], WEIGHT.sum(0), rtol=2e-3)


def contents(folder):
    return {path: Path(folder, path).read_bytes() for path in files_in(Path(folder))}


def test_an_unrelated_folder_stays_and_an_earlier_result_is_replaced():
    for name in ("base", "tuned"):
        save(f"{name}/model.onnx")
        Path(name, "notes.md").write_text(f"{name:5}")
    before = contents("tuned")
    with pytest.raises(onnxkit.ModelError, match=r"notes\.md, which would be lost"):
        onnxkit.slim("base", "tuned")
    assert contents("tuned") == before
    onnxkit.slim("base", "out", external_data=True)
    onnxkit.slim("base", "out", fp16=True)
    assert files_in(Path("out")) == files_in(Path("base"))
    assert_computes("out/model.onnx", np.float16)


@pytest.mark.parametrize(
    "words",
    [
        "quantize in -o out --calibration out/x.npz",
        "slim in -o out --feed out/x.npz",
        "slim in -o out --report out/labels.json",
        "quantize in -o out --save-plan out/labels.json",
    ],
)
def test_a_result_does_not_clash_with_the_runs_other_files(words, capsys):
    save("in/model.onnx")
    np.savez("in/x.npz", x=np.ones((1, 32), np.float32))
    Path("in/labels.json").write_text("{}")
    before = contents(shutil.copytree("in", "out"))
    assert main(words.split()) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert contents("out") == before


def two_models():
    save("in/a.onnx", "a.bin")
    save("in/sub/b.onnx")
    return contents("in")


def test_in_place_on_a_full_disk_changes_nothing(monkeypatch):
    def fail(self, file):
        raise OSError(errno.ENOSPC, "No space left")

    before = two_models()
    monkeypatch.setattr(write.SingleFile, "write", fail)
    assert main(["slim", "in", "--in-place", "--no-verify"]) == 2
    assert contents("in") == before


@pytest.mark.parametrize("has_hard_links", [True, False])
@pytest.mark.parametrize("failing", range(4))
def test_in_place_is_undone_after_an_interrupt_at_any_rename(failing, has_hard_links, monkeypatch):
    before, rename, calls = two_models(), Path.replace, count()

    def rename_or_fail(source, target):
        if next(calls) == failing:
            raise KeyboardInterrupt
        return rename(source, target)

    def refuse(*paths):
        raise PermissionError

    monkeypatch.setattr(Path, "replace", rename_or_fail)
    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    assert main(["slim", "in", "--in-place", "--no-verify"]) == 130
    assert contents("in") == before


@needs_posix
@pytest.mark.parametrize("data", [None, "w.bin"])
@pytest.mark.parametrize("name", ["a.onnx", "z.onnx"])
def test_in_place_keeps_a_link_between_models(name, data):
    save("in/m.onnx", data)
    Path("in", name).symlink_to("m.onnx")
    before = files_in(Path("in"))
    assert main(["slim", "in", "--in-place", "--fp16"]) == 0
    assert Path("in", name).is_symlink()
    assert files_in(Path("in")) == before
    assert_computes(f"in/{name}", np.float16)


@needs_posix
def test_in_place_with_hard_links_and_shared_weights():
    save("in/a.onnx", "w.bin")
    os.link("in/a.onnx", "in/b.onnx")
    assert main(["slim", "in", "--in-place", "--fp16"]) == 0
    assert [data_locations(Path("in", name)) for name in ("a.onnx", "b.onnx")] == [{"a.onnx.data"}, {"w.bin"}]
    assert_computes("in/a.onnx", np.float16)
    assert_computes("in/b.onnx", np.float16)


@pytest.mark.parametrize("source", ["top/in/sub", "top/in/sub/b.onnx"])
def test_in_place_spares_the_weights_of_a_model_in_a_folder_above(source):
    save("top/in/sub/b.onnx", "w.bin")
    save_sharing("top/a.onnx", "top/in/sub/b.onnx", "in/sub/w.bin")
    assert main(["slim", source, "--in-place", "--fp16"]) == 0
    assert_computes("top/a.onnx")
    assert_computes("top/in/sub/b.onnx", np.float16)


@pytest.mark.parametrize("data", ["w.bin", "m.onnx_data", "m.onnx.data"])
def test_a_model_that_is_only_copied_keeps_the_weights_that_it_shared(data):
    save("in/m.onnx", data)
    shutil.copy("in/m.onnx", "in/m.onnx.bak")
    for _ in range(2):
        onnxkit.slim("in", "out", fp16=True)
        assert_computes("out/m.onnx.bak")
        assert_computes("out/m.onnx", np.float16)


def test_temporary_files_do_not_reach_a_result():
    save("in/m.onnx", ".onnxkit-0123456789ab.tmp")
    Path("in/.onnxkit-ba9876543210.tmp").write_text("left by a kill")
    onnxkit.slim("in", "out")
    assert files_in(Path("out")) == [Path("m.onnx"), Path("m.onnx.data")]
    assert_computes("out/m.onnx")


@needs_posix
def test_a_result_keeps_the_modes_of_files_and_folders():
    save("in/sub/m.onnx", "w.bin")
    Path("in/run.sh").write_text("")
    modes = {"": 0o750, "sub": 0o700, "sub/m.onnx": 0o640, "sub/w.bin": 0o600, "run.sh": 0o755}
    for name, mode in modes.items():
        Path("in", name).chmod(mode)
    onnxkit.slim("in", "out")
    onnxkit.slim("in").save("saved")
    for folder in ("out", "saved"):
        assert {name: Path(folder, name).stat().st_mode & 0o777 for name in modes} == modes


@needs_posix
def test_links_that_dangle_or_lead_back_stay_links():
    save("in/v2/MODEL.ONNX")
    links = {"latest": "v2", "self": ".", "v2/up": "..", "gone.onnx": "nowhere", "LICENSE": "../none", "loop": "loop"}
    for name, target in links.items():
        Path("in", name).symlink_to(target)
    Path("in/outside").symlink_to("..")
    for _ in range(2):
        result = onnxkit.slim("in", "out")
    assert list(result.models) == ["v2/MODEL.ONNX"]
    assert result.report.warnings == ["gone.onnx is a link to nowhere, which is missing"]
    assert {name: str(Path("out", name).readlink()) for name in links} == links
    assert_computes("out/latest/MODEL.ONNX")
    with pytest.raises(onnxkit.ModelError, match="a link to nowhere"):
        onnxkit.load("in/gone.onnx")


def test_default_names_drop_an_extension_in_upper_case():
    save("M.ONNX")
    assert main(["edit", "M.ONNX", "--metadata", "a=b"]) == 0
    assert_computes("M.edit.onnx")


def test_a_result_spares_the_weights_of_a_model_above_it():
    save("source/model.onnx")
    save("top/out/model.onnx", "w.bin")
    save_sharing("top/big.onnx", "top/out/model.onnx", "out/w.bin")
    with pytest.raises(onnxkit.ModelError, match=r"w\.bin, which would be lost"):
        onnxkit.slim("source", "top/out")
    assert_computes("top/big.onnx")


@needs_posix
def test_in_place_does_not_follow_a_link_out_of_the_folder(capsys):
    save("mine/model.onnx")
    save("shared/other.onnx")
    Path("mine/linked").symlink_to("../shared")
    before = contents("shared")
    assert main(["slim", "mine", "--in-place", "--fp16"]) == 2
    assert "behind a link" in capsys.readouterr().err
    assert contents("shared") == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf_8_can_be_merged():
    odd = os.fsdecode(b"\xff.onnx")
    save("model.onnx")
    shutil.copy("model.onnx", odd)
    onnxkit.merge(["model.onnx", odd], "both.onnx")
    assert len(run(Path("both.onnx"), {"x": np.ones((1, 32), np.float32)})) == 2


@pytest.mark.parametrize(
    "words",
    [
        "slim in -o out --report out/side.json",
        "edit in -o out --metadata a=b --report out/side.json",
        "quantize in -o out --scheme int8/channel/float --save-plan out/side.json",
    ],
)
def test_a_report_or_a_plan_may_go_into_the_new_folder(words):
    save("in/model.onnx")
    for _ in range(2):
        assert main(words.split()) == 0
        assert sorted(path.name for path in Path("out").glob("*.*n*")) == ["model.onnx", "side.json"]


def test_the_report_of_a_failed_run_may_go_into_the_new_folder():
    save("in/model.onnx")
    words = "quantize in -o out --scheme int4/32/float --max-error 1e-6 --report out/side.json"
    assert main(words.split()) == 1
    assert [path.name for path in Path("out").iterdir()] == ["side.json"]
