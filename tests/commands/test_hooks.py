"""The hooks' entry lines. tools/try_hooks.py runs them under the real pre-commit."""

from pathlib import Path

import onnx
import pytest
import yaml

from onnxkit.verify.reference import Reference

MANIFEST = Path(__file__).parents[2] / ".pre-commit-hooks.yaml"
HOOKS = {hook["id"]: hook["entry"].removeprefix("onnxkit ") for hook in yaml.safe_load(MANIFEST.read_text())}


def files():
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().iterdir() if path.is_file()}


@pytest.fixture
def models(cli, write):
    model = onnx.load(write("with space.onnx"))
    weight = model.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), weight.name))
    onnx.save(model, "external.onnx", save_as_external_data=True, location="weights.bin")
    return "with space.onnx", "external.onnx"


def test_the_manifest_is_valid():
    clientlib = pytest.importorskip("pre_commit.clientlib")
    assert [hook["id"] for hook in clientlib.load_manifest(MANIFEST)] == ["onnxkit-slim", "onnxkit-check"]


def test_slim_changes_files_once_and_is_brief(cli, models, monkeypatch):
    before = files()
    run = cli(HOOKS["onnxkit-slim"], *models)
    assert (run.code, run.err, len(run.rows)) == (0, "", 2)
    assert all("3 -> 2 nodes" in row and row.endswith("verification passed") for row in run.rows)
    assert (after := files()).keys() == before.keys()
    monkeypatch.setattr(Reference, "__init__", lambda *_, **__: pytest.fail("a slim model was verified"))
    for hook in HOOKS.values():
        run = cli(hook, *models)
        assert (run.code, run.rows) == (0, [f"{name} is slim already" for name in models])
    assert files() == after


def test_check_fails_and_changes_nothing(cli, models):
    before = files()
    run = cli(HOOKS["onnxkit-check"], *models)
    assert run.code == 1
    assert run.rows[0].startswith("with space.onnx would change: 3 -> 2 nodes")
    assert files() == before


def test_extra_args_come_before_the_files(cli, models):
    assert cli(HOOKS["onnxkit-slim"], "--dim", "n=1", "--outputs=product", *models).code == 0
    output = onnx.load("external.onnx").graph.output[0]
    assert (output.name, output.type.tensor_type.shape.dim[0].dim_value) == ("product", 1)


def test_a_model_that_cannot_be_verified_is_not_replaced(cli, write):
    write(
        text="""g (float[2] x, seq(float[2]) s) => (float[2] y, seq(float[2]) t) {
        copy = Identity(s) t = SequenceInsert(copy, x) y = com.example.Warp(x) }"""
    )
    Path("onnxkit.toml").write_text("verify = false")
    before = files()
    assert cli(HOOKS["onnxkit-slim"], "model.onnx").code == 1
    assert files() == before


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("pointer", ["external.onnx", "weights.bin"])
def test_a_pointer_is_a_notice(cli, models, hook, pointer):
    Path(pointer).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    run = cli(HOOKS[hook], "external.onnx")
    assert (run.code, run.err) == (0, "external.onnx: skipped, because Git LFS has not fetched it\n")
    assert cli("slim external.onnx").code == 2
