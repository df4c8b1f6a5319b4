"""A hub folder in the types that transformers.js loads by name."""

import json

import numpy as np
import onnx
import pytest
from generative import write_folder
from models import parse, run

import onnxkit
from onnxkit.cli import main

ENCODER = """g (float[n,128] x) => (float[n,128] y) <float[128,128] u = random, float[128,128] v = random> {
    a = MatMul(x, u) r = Relu(a) y = MatMul(r, v) }"""
FEED = {"x": np.random.default_rng(0).standard_normal((64, 128), np.float32)}
SUFFIXES = {"fp16": "_fp16", "q8": "_quantized", "q4": "_q4", "q4f16": "_q4f16"}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "hub" / "onnx").mkdir(parents=True)
    (folder.parent / "config.json").write_text('{"model_type": "bert"}')
    onnx.save(parse(ENCODER), folder / "model.onnx")
    for name in ("model_quantized.onnx", "model_q4.onnx", "model_bnb4.onnx"):
        onnx.save(parse("g (float[n,128] x) => (float[n,128] y) { y = Neg(x) }"), folder / name)
    np.savez("data.npz", **FEED)


def quantize(*flags):
    return main(["quantize", "hub", "-o", "web", "--target", "web", "--calibration", "data.npz", *flags])


def test_each_kind_is_written_under_its_name(tmp_path, capsys):
    assert quantize("--variants", ",".join(SUFFIXES), "--max-error", "0.2", "--report", "report.json") == 0
    want, table = run(parse(ENCODER), FEED)["y"], json.loads((tmp_path / "report.json").read_text())["variants"]
    sizes = [(tmp_path / "web/onnx/model.onnx").stat().st_size]
    for dtype, suffix in SUFFIXES.items():
        path = tmp_path / f"web/onnx/model{suffix}.onnx"
        error = np.linalg.norm(run(path, FEED)["y"] - want) / np.linalg.norm(want)
        assert 0 < error < 0.2 and table[dtype]["error"] == pytest.approx(error, rel=0.5, abs=1e-3)
        sizes.append(path.stat().st_size)
    assert sizes[0] > 1.9 * sizes[1] > 3.4 * sizes[2] > 5 * max(sizes[3:])
    assert (tmp_path / "web/onnx/model_bnb4.onnx").read_bytes() == (tmp_path / "hub/onnx/model_bnb4.onnx").read_bytes()
    assert "onnx/model_q4f16.onnx" in capsys.readouterr().out


def test_a_kind_that_misses_the_budget_leaves_no_file_of_its_name(tmp_path, capsys):
    assert quantize("--variants", "q8,q4", "--max-error", "0.2") == 0
    assert quantize("--variants", "q8,q4", "--max-error", "0.02") == 1
    names = {path.name for path in (tmp_path / "web/onnx").iterdir()}
    assert names == {"model.onnx", "model_quantized.onnx", "model_bnb4.onnx"}
    printed = capsys.readouterr()
    assert "q4 is not written" in printed.err and "not written" in printed.out


def test_a_half_model_that_stays_in_float32_is_not_written(tmp_path, capsys):
    assert quantize("--variants", "fp16", "--max-error", "0.00001") == 1
    assert not (tmp_path / "web/onnx/model_fp16.onnx").exists()
    assert "of the weights get 16 bits" in capsys.readouterr().err


def test_without_variants_the_run_names_the_dtype(capsys):
    assert quantize() == 0
    assert 'dtype "fp32"' in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--variants", "q5"], ["--variants", "q8", "--fp16"]])
def test_bad_usage(flags):
    assert quantize(*flags) == 2


def test_the_caches_of_a_decoder_have_the_type_that_its_config_gives(tmp_path):
    config = write_folder(tmp_path / "chat") / "config.json"
    settings = {"transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}}}
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    models = onnxkit.quantize(tmp_path / "chat", variants="fp16,q4f16", target="web", max_error=0.5).models
    for name, cache_type in [("model_fp16.onnx", "FLOAT"), ("model_q4f16.onnx", "FLOAT16")]:
        assert [port.dtype.name for port in models[name].graph.outputs][:2] == ["FLOAT", cache_type]
