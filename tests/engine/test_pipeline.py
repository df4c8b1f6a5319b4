"""Passes compose: each exact stretch is verified alone, and lossy passes share one budget."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from models import parse, run

import onnxkit
from onnxkit import op

LAYERS = """g (float[N,64] x) => (float[N,64] y)
    <float[64,64] u = random, float[64,64] v = random, float[64,64] w = random> {
    [first] p = MatMul(x, u) [second] q = MatMul(x, v) t = Tanh(p) m = Mul(t, q) y = MatMul(m, w) }"""
FEEDS = [{"x": np.random.default_rng(seed).standard_normal((16, 64), np.float32) / 4} for seed in range(4)]


def test_a_wrong_rule_that_fires_only_in_float16_is_named():
    @onnxkit.rule(lambda x: op.Tanh(x))
    def cheap_tanh(b, x):
        return b.Softsign(x) if b.dtype(x) == ir.DataType.FLOAT16 else None

    with pytest.raises(onnxkit.VerificationError, match="rule cheap_tanh"):
        onnxkit.slim(parse(LAYERS), fp16=True, rules=onnxkit.DEFAULT_RULES + cheap_tanh)


@pytest.mark.parametrize("activations", ["float", "dynamic", "static"])
def test_a_quantised_model_is_slim_and_keeps_its_notes(activations):
    model = parse(LAYERS)
    for node in model.graph.node[:2]:
        node.doc_string = f"about {node.name}"
        node.metadata_props.add(key="origin", value=node.name)
    result = onnxkit.quantize(model, calibration=FEEDS, max_error=0.2, activations=activations, prefer="size")
    assert result.report.to_dict()["quantization"]["quantized_layers"] == 3
    assert not onnxkit.slim(result.model, verify=False).report.rules
    notes = {(node.doc_string, node.metadata_props.get("origin")) for node in result.model.graph}
    assert {("about first", "first"), ("about second", "second")} <= notes


@pytest.mark.parametrize("budget", [0.006, 0.008, 0.01])
def test_quantisation_and_half_precision_hold_one_budget(budget):
    result = onnxkit.quantize(parse(LAYERS), calibration=FEEDS, max_error=budget, fp16=True, keep_io_types=True)
    report = result.report.to_dict()
    assert report["quantization"]["quantized_layers"] and report["precision"]["converted_nodes"]
    for feed in FEEDS:
        want, got = run(parse(LAYERS), feed)["y"], run(result.to_proto(), feed)["y"]
        assert np.linalg.norm(got - want) / np.linalg.norm(want) <= budget


@pytest.mark.parametrize("output", ["other.onnx", "m.onnx"])
def test_the_original_is_loaded_once_and_is_what_the_result_is_held_against(tmp_path, monkeypatch, output):
    @onnxkit.rule(lambda x: op.Tanh(x))
    def cheap_tanh(b, x):
        return b.Softsign(x)

    onnx.save(parse(LAYERS), source := tmp_path / "m.onnx")
    loaded, session = [], onnxruntime.InferenceSession
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda it, *rest, **named: loaded.append(it) or session(it, *rest, **named)
    )
    with pytest.raises(onnxkit.VerificationError, match="rule cheap_tanh"):
        onnxkit.slim(source, tmp_path / output, rules=cheap_tanh, rtol=1e-4)
    loaded.clear()
    assert onnxkit.slim(source, tmp_path / output).report.verification.status == "passed"
    assert loaded.count(source) == 1
