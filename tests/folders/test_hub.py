"""Data files stay where optimum and transformers.js fetch them."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import parse, run

import onnxkit
from onnxkit.cli import main
from onnxkit.io import hub
from onnxkit.io.load import data_locations

SECTION, SETTING = "transformers.js_config", "use_external_data_format"
WEIGHTS = np.random.default_rng(0).normal(0, 0.2, (3, 32, 32)).astype(np.float32)
CHUNKS = ["model.onnx_data", "model.onnx_data_1", "model.onnx_data_2"]


def hub_folder(setting, chunks, **section):
    model = parse("""g (float[1,32] x) => (float[1,32] y) {
        a = MatMul(x, w0)  b = Tanh(a)  c = MatMul(b, w1)  d = Tanh(c)  e = Identity(d)  y = MatMul(e, w2)
    }""")
    for index, weight in enumerate(WEIGHTS):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{index}"))
        if chunks:
            onnx.external_data_helper.set_external_data(model.graph.initializer[-1], CHUNKS[index % chunks])
    Path("in/onnx").mkdir(parents=True)
    onnx.save(model, "in/onnx/model.onnx")
    Path("in/config.json").write_text(json.dumps({"model_type": "bert", SECTION: {SETTING: setting, **section}}))


def section(folder):
    return json.loads(Path(folder, "config.json").read_text())[SECTION]


def assert_computes(path):
    x = np.ones((1, 32), np.float32)
    expected = np.tanh(np.tanh(x @ WEIGHTS[0]) @ WEIGHTS[1]) @ WEIGHTS[2]
    np.testing.assert_allclose(run(Path(path), {"x": x})["y"], expected, atol=0.05)


@pytest.mark.parametrize("setting", [2, {"model": 2}, {"model.onnx": 2}, None])
@pytest.mark.parametrize(
    ("words", "folder"),
    [
        ("slim in -o out --fp16 --keep-io-types", "out"),
        ("quantize in -o out --scheme int8/channel/float --no-verify", "out"),
        ("slim in --in-place", "in"),
        ("slim in/onnx/model.onnx --in-place", "in"),
    ],
)
def test_chunks_keep_their_names_and_the_settings_their_bytes(setting, words, folder):
    hub_folder(setting, chunks=2)
    config = Path("in/config.json").read_bytes()
    assert main(words.split()) == 0
    assert data_locations(Path(folder, "onnx/model.onnx")) == set(CHUNKS[:2])
    assert Path(folder, "config.json").read_bytes() == config
    assert_computes(f"{folder}/onnx/model.onnx")


@pytest.mark.parametrize(("flags", "folder"), [(["-o", "out"], "out"), (["--in-place"], "in")])
def test_weights_that_outgrow_their_chunks_get_more(flags, folder, monkeypatch):
    hub_folder(False, chunks=0, device_config={"webgpu": {SETTING: False}, "wasm": {}})
    monkeypatch.setattr(hub, "LARGEST_CHUNK", 5000)
    for _ in range(2):
        assert main(["slim", "in", "--external-data", *flags]) == 0
    assert data_locations(Path(folder, "onnx/model.onnx")) == set(CHUNKS)
    three = {SETTING: {"model.onnx": 3}}
    assert section(folder) == {**three, "device_config": {"webgpu": three, "wasm": {}}}
    assert_computes(f"{folder}/onnx/model.onnx")


@pytest.mark.parametrize(("output", "count"), [("c", 2), ("a", 1), ("x", 0)])
def test_a_smaller_model_beside_the_original_gets_its_own_count(output, count):
    hub_folder(3, chunks=3)
    onnxkit.slim("in/onnx/model.onnx", "in/onnx/cut.onnx", outputs=output)
    assert data_locations(Path("in/onnx/cut.onnx")) == set(["cut.onnx_data", "cut.onnx_data_1"][:count])
    assert section("in") == {SETTING: {"model.onnx": 3, "cut.onnx": count}}


def test_an_optimum_export_gets_the_name_that_optimum_fetches():
    hub_folder(None, chunks=0)
    shutil.move("in/onnx/model.onnx", "in")
    Path("in/config.json").write_text('{"model_type": "bert"}')
    onnxkit.slim("in", "out", external_data=True)
    assert data_locations(Path("out/model.onnx")) == {"model.onnx_data"}
    assert Path("out/config.json").read_text() == '{"model_type": "bert"}'


@pytest.mark.parametrize("config", ['{"port": 80}', "no JSON"])
def test_another_kind_of_config_changes_no_name(config):
    hub_folder(None, chunks=0)
    Path("config.json").write_text(config)
    onnxkit.slim("in/onnx/model.onnx", "out.onnx", external_data=True)
    assert data_locations(Path("out.onnx")) == {"out.onnx.data"}


def test_chunks_that_another_model_needs_are_refused_and_not_renamed(capsys):
    hub_folder(2, chunks=2)
    shutil.copy("in/onnx/model.onnx", "in/onnx/model.onnx.bak")
    assert main(["slim", "in", "--in-place"]) == 2
    assert "another model needs" in capsys.readouterr().err
    assert_computes("in/onnx/model.onnx.bak")


def test_a_read_only_config_is_not_replaced_but_its_copy_is(capsys):
    hub_folder(False, chunks=0)
    config = Path("in/config.json")
    config.chmod(0o444)
    before = config.read_bytes()
    assert main(["slim", "in/onnx/model.onnx", "-o", "in/onnx/model_q4.onnx", "--external-data"]) == 2
    assert "read-only" in capsys.readouterr().err
    assert config.read_bytes() == before and list(Path("in/onnx").iterdir()) == [Path("in/onnx/model.onnx")]
    assert main(["slim", "in", "-o", "out", "--external-data"]) == 0
    assert section("out") == {SETTING: {"model.onnx": 1}}
