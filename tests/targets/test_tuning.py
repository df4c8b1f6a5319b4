import json
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import pytest
from generative import write_folder
from models import ops, parse

import onnxkit
from onnxkit import OptionError
from onnxkit.cli import main
from onnxkit.engines import timing
from onnxkit.engines.timing import Lead, race
from onnxkit.passes import tuning
from onnxkit.targets.spellings import FAMILIES

ENCODER = Path(__file__).parents[2] / "fixtures" / "encoder.onnx"
POINTWISE = "g (float[N,4,5,7] x) => (float[N,6,5,7] y) <float[6,4,1,1] w = random> { y = Conv(x, w) }"
EACH_SPELLING = [(family, name) for family in FAMILIES for name in FAMILIES[family].spellings]


@pytest.fixture
def leads(monkeypatch):
    """Takes the place of the clock: each spelling that a test puts here has that speed-up, and any other has none."""
    given = {}
    monkeypatch.setattr(tuning, "race", lambda _, rivals, __: {it: Lead(given.get(it, 1.0), 0.02) for it in rivals})
    return given


@pytest.mark.parametrize(("family", "name"), EACH_SPELLING)
def test_each_spelling_is_exact_and_a_fixed_point(family, name):
    options = {"target": "onnxruntime", "spellings": {family: name}}
    result = onnxkit.slim(ENCODER, strict=True, **options)
    assert not onnxkit.slim(result.model, verify=False, **options).changed


@pytest.mark.parametrize(
    ("spellings", "has", "lacks"),
    [
        ({"attention": "multi-head"}, "com.microsoft::MultiHeadAttention", "Attention"),
        ({"attention": "unfused"}, "Softmax", "com.microsoft::MultiHeadAttention"),
        ({"residuals": "skip-norm"}, "com.microsoft::SkipLayerNormalization", "Sum"),
        ({"residuals": "add"}, "LayerNormalization", "Sum"),
        ({"projections": "separate"}, "MatMul", "Split"),
    ],
)
def test_a_spelling_decides_the_ops(spellings, has, lacks):
    found = ops(onnxkit.slim(ENCODER, target="onnxruntime", spellings=spellings, verify=False))
    assert has in found
    assert lacks not in found


@pytest.mark.parametrize(
    ("spellings", "message"),
    [
        ({"atention": "unfused"}, "attention"),
        ({"attention": "flash"}, "standard or multi-head or unfused"),
        ({"attention": "multi-head"}, "needs onnxruntime's own ops"),
    ],
)
def test_a_wrong_spelling_is_refused(spellings, message):
    with pytest.raises(OptionError, match=message):
        onnxkit.slim(ENCODER, spellings=spellings)


def test_a_race_tells_a_lead_from_noise_and_drift(monkeypatch):
    rng, now, calls = np.random.default_rng(0), [0.0], count()
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def taking(seconds):
        return lambda: now.__setitem__(0, now[0] + seconds * (1 + next(calls) / 200) * rng.lognormal(0, 0.05))

    found = race(taking(0.01), {"same": taking(0.01), "fast": taking(0.009), "slow": taking(0.02)}, 2)
    assert {name for name, lead in found.items() if lead.is_real} == {"fast"}
    assert found["fast"].speedup == pytest.approx(1.11, abs=0.03)


def test_only_a_lead_above_the_noise_changes_a_default(leads):
    leads |= {"multi-head": 1.2, "unfused": 1.1, "separate": 1.01}
    result = onnxkit.slim(ENCODER, target="onnxruntime", tune=True, strict=True)
    found = result.report.to_dict()["tuning"]
    assert found["spellings"]["attention"] == "multi-head"
    assert "projections" not in found["spellings"]
    assert {"family": "projections", "spelling": "separate", "speedup": 1.01, "noise": 0.02} in found["trials"]
    assert "pointwise" not in {trial["family"] for trial in found["trials"]}
    assert "--spelling attention=multi-head" in str(result.report)
    assert result.to_proto() == onnxkit.slim(ENCODER, target="onnxruntime", spellings=found["spellings"]).to_proto()


def test_the_standard_target_and_given_spellings_limit_the_trials(leads):
    result = onnxkit.slim(ENCODER, opset=23, tune=True, spellings={"projections": "separate"})
    trials = {(it["family"], it["spelling"]) for it in result.report.to_dict()["tuning"]["trials"]}
    assert ("attention", "unfused") in trials
    assert trials.isdisjoint({("attention", "multi-head"), ("residuals", "skip-norm"), ("projections", "packed")})


def test_the_given_sizes_are_timed_on_the_real_clock():
    report = onnxkit.slim(parse(POINTWISE), tune=True, feeds="x:3,4,5,7", threads=1).report
    found = report.to_dict()["tuning"]
    assert (found["inputs"], report.warnings) == ([{"x": [3, 4, 5, 7]}], [])
    assert [(it["spelling"], it["speedup"] > 0) for it in found["trials"]] == [("matmul", True)]
    assert "made-up sizes" in onnxkit.slim(parse(POINTWISE), tune=True).report.warnings[0]


@pytest.mark.parametrize(("name", "text"), [("onnxkit.toml", "# ours\nopset = 21"), ("pyproject.toml", "[project]\n")])
def test_saved_spellings_give_the_same_file_without_tuning(leads, tmp_path, monkeypatch, name, text):
    monkeypatch.chdir(tmp_path)
    leads["matmul"] = 1.5
    Path(name).write_text(text)
    Path("models").mkdir()
    onnx.save(parse(POINTWISE), source := "models/a[1] é.onnx")
    assert main(["slim", source, "-o", "tuned.onnx", "--tune", "--save-spellings", name]) == 0
    assert Path(name).read_text(encoding="utf-8").startswith(text)
    assert main(["slim", source, "-o", "again.onnx"]) == 0
    assert "MatMul" in onnxkit.inspect("again.onnx").op_counts
    assert Path("again.onnx").read_bytes() == Path("tuned.onnx").read_bytes()


def test_a_decoder_is_tuned_on_a_step_with_a_cache(leads, tmp_path):
    leads["unfused"] = 1.3
    write_folder(tmp_path / "llm")
    words = ["slim", tmp_path / "llm", "-o", tmp_path / "out", "--target", "onnxruntime", "--tune", "--strict"]
    words += ["--save-spellings", tmp_path / "onnxkit.toml", "--report", tmp_path / "report.json"]
    assert main([*map(str, words)]) == 0
    (found,) = (it["tuning"] for it in json.loads((tmp_path / "report.json").read_text())["files"].values())
    assert found["inputs"][0]["input_ids"][1] == 1
    assert 'files = "/llm/model.onnx"' in (tmp_path / "onnxkit.toml").read_text()


def test_only_slim_tunes():
    with pytest.raises(OptionError, match="--tune is for slim"):
        onnxkit.quantize(ENCODER, tune=True)
