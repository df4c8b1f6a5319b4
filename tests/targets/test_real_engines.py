"""Small models on each installed engine. The judge is the benchmarks' own loader, which shares no code with onnxkit."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import parse, run
from quantizable import build

import onnxkit
from onnxkit.engines.catalog import ENGINES

BENCHMARKS = Path(__file__).parents[2] / "tools" / "benchmarks"
JUDGE = """import dataclasses, json, sys, numpy, pathlib, _engines
feed, expected = dict(numpy.load("feed.npz")), [numpy.load("expected.npy")]
answers = [_engines.ask(sys.argv[1], pathlib.Path(name), feed, expected) for name in sys.argv[2:]]
print(json.dumps([dataclasses.asdict(answer) for answer in answers]))"""
AWKWARD = """g (float[1,4,6,6] x) => (float[1,4,4,4] y)
<float[4,4,3,3] w = random, int64[8] pads = {0,0,1,1,0,0,1,1}, int64 axis = {3}, float[4,4] m = random> {
    p = Pad<mode = "wrap">(x, pads)  c = Conv<kernel_shape = [3,3]>(p, w)  s = Softsign(c)  t = Sum(s, c, x)
    d = MaxPool<kernel_shape = [2,2], dilations = [2,2]>(t)  k = CumProd(d, axis)
    y = Einsum<equation = "nchw,oc->nohw">(k, m) }"""
LAYERS = """g (float[1,8,8,8] x) => (float[1,16] y) <float[8,8,3,3] w, float[8] b, float[512,16] m> {
    c = Conv<kernel_shape = [3,3], pads = [1,1,1,1]>(x, w, b)  s = Softsign(c)  f = Flatten(s)  y = MatMul(f, m) }"""


def installed(*names):
    def mark(name):
        return pytest.mark.skipif(find_spec(ENGINES[name].module) is None, reason=f"needs the {name} extra")

    return pytest.mark.parametrize("engine", [pytest.param(name, marks=mark(name)) for name in names])


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(BENCHMARKS), prepend=";" if sys.platform == "win32" else ":")


def saved(model):
    """Stores the model with a feed and its right output."""
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    feed = {"x": np.random.default_rng(0).standard_normal(shape).astype(np.float32) / 2}
    onnx.save(model, "model.onnx")
    np.savez("feed.npz", **feed)
    np.save("expected.npy", run(model, feed)["y"])
    return "model.onnx"


def errors_on(engine, *files):
    """For each file its error, which is 0 where the engine only builds, or None unless it runs whole."""
    done = subprocess.run([sys.executable, "-c", JUDGE, engine, *files], capture_output=True, text=True, check=True)
    answers = json.loads(done.stdout)
    return [None if answer["refusal"] or answer["on_cpu"] else answer["error"] or 0 for answer in answers]


@installed(*ENGINES)
def test_a_model_that_the_engine_refused_runs_whole_and_right(engine):
    model = saved(parse(AWKWARD, 26))
    onnxkit.slim(model, "by_table.onnx", target=engine, strict=True)
    report = onnxkit.slim(model, "by_engine.onnx", engine=engine, feeds="feed.npz", strict=True).report
    before, by_table, by_engine = errors_on(engine, model, "by_table.onnx", "by_engine.onnx")
    assert before is None or engine == "opencv"
    assert by_table < 0.01 and by_engine < 0.01
    assert report.to_dict()["target"]["was_run"] == (engine != "tensorrt")


@installed("webgpu", "qnn", "tensorrt")
def test_a_quantised_model_runs_whole(engine):
    model = saved(build(LAYERS))
    result = onnxkit.quantize(model, "small.onnx", engine=engine, calibration="feed.npz", prefer="size", strict=True)
    assert result.report.after.size_bytes < 0.4 * result.report.before.size_bytes
    assert errors_on(engine, "small.onnx")[0] < 0.075


@installed("webgpu", "tensorrt")
def test_a_half_model_is_taken_whole(engine):
    result = onnxkit.slim(saved(build(LAYERS)), engine=engine, fp16=True, keep_io_types=True, strict=True)
    assert result.report.to_dict()["target"]["partitions"]["after"] == 1


@installed("webgpu")
def test_inspect_asks_the_engine(engine):
    found = onnxkit.inspect(saved(build(LAYERS)), engine=engine).to_dict()["target"]
    assert ([node["op"] for node in found["illegal"]], found["partitions"], found["left"]) == (["Softsign"], 2, [])


@installed("webgpu", "opencv", "tract")
def test_bench_times_the_engine(engine):
    benchmark = onnxkit.bench(saved(build(LAYERS)), providers=["cpu", engine], runs=2, warmup=1)
    assert [row.provider for row in benchmark.measurements] == ["CPUExecutionProvider", engine]
    assert bool(benchmark.warnings) == (engine == "webgpu")


def test_a_missing_engine_gets_its_install_command(monkeypatch):
    monkeypatch.setattr(ENGINES["tract"], "module", "no_such_package", raising=False)
    with pytest.raises(onnxkit.OptionError, match=r"^[^\n]*pip install 'onnxkit\[tract\]'$"):
        onnxkit.slim(build(LAYERS), engine="tract")
