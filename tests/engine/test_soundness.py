"""Models that tempt a wrong rewrite, written by design and at random."""

import json
from pathlib import Path

import onnx
import pytest
import random_graphs
import traps

import onnxkit

FOLDER = Path(__file__).parents[2] / "fixtures" / "traps"
EXACT_TRAPS = [path for path in sorted(FOLDER.glob("*.json")) if not json.loads(path.read_text())["flags"]]


@pytest.mark.parametrize("path", EXACT_TRAPS, ids=lambda path: path.stem)
def test_trap(path, tmp_path):
    spec, source, result = json.loads(path.read_text()), path.with_suffix(".onnx"), tmp_path / "out" / "model.onnx"
    if not source.exists():
        onnx.save(onnx.parser.parse_model(path.with_suffix(".onnxtxt").read_text()), source := tmp_path / "in.onnx")
    result.parent.mkdir()
    onnxkit.slim(source, result)
    traps.check_structure(spec, source, result)
    if spec["compare"]:
        traps.check_values(spec, source, result)
    assert not onnxkit.slim(result, verify=False).changed


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_random_graphs(first_seed):
    ran = sum(random_graphs.check(seed)["graphs that ran"] for seed in range(first_seed, first_seed + 50))
    assert ran > 40
