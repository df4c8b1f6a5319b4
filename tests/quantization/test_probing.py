"""What calibration and probes measure, against plain runs of the whole model."""

import numpy as np
import onnx
import onnxruntime
import pytest
import threadpoolctl
from models import run
from quantizable import build, error, feeds

import onnxkit
from onnxkit import op, terminal
from onnxkit.compress.quantize import compressor, layer_statistics
from onnxkit.compress.search import search
from onnxkit.verify.claims import Approximate
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Reference, VerificationOptions
from onnxkit.verify.workload import Single

DEPTH = 16
CHAIN = (
    f"g (float[N,64] x) => (float[N,64] h{DEPTH}) <{', '.join(f'float[64,64] w{i}' for i in range(DEPTH))}> {{ "
    "h0 = Identity(x) "
    + " ".join(f"[l{i}] p{i} = MatMul(h{i}, w{i})  t{i} = Tanh(p{i})  h{i + 1} = Add(h{i}, t{i})" for i in range(DEPTH))
    + "}"
)
DATA = feeds(64, 64)


def section(**options):
    return onnxkit.quantize(build(CHAIN), calibration=DATA, **options).report.to_dict()["quantization"]


def test_probes_that_share_a_run_find_what_lone_ones_do(monkeypatch):
    shared = section(max_error=0.2)["sensitivity"]
    monkeypatch.setattr(search, "_NOTABLE", 0)
    alone = section(max_error=0.2)["sensitivity"]
    ratios = [shared[layer]["int8/channel/float"] / alone[layer]["int8/channel/float"] for layer in alone]
    assert len(ratios) == DEPTH
    assert ratios != [1] * DEPTH
    assert ratios == pytest.approx([1] * DEPTH, abs=0.35)


def test_the_reported_error_is_that_against_the_original():
    model = build(CHAIN)
    result = onnxkit.quantize(model, calibration=DATA, max_error=0.05)
    session = onnxruntime.InferenceSession(result.to_proto().SerializeToString())
    pairs = [(run(model, feed)[f"h{DEPTH}"], session.run(None, feed)[0]) for feed in DATA]
    worst = max(np.linalg.norm(got - want) / np.linalg.norm(want) for want, got in pairs)
    assert result.report.to_dict()["quantization"]["error"] == pytest.approx(worst, rel=1e-3)


@pytest.mark.parametrize(("budget", "bits", "is_measured"), [(0.9, 4, False), (0.05, 8, False), (0.05, 4, True)])
def test_a_large_model_is_probed_only_if_its_cheapest_plan_misses(monkeypatch, budget, bits, is_measured):
    monkeypatch.setattr(compressor, "trials_for", lambda work: 4)
    found = section(max_error=budget, weights=bits, prefer="size")
    assert bool(found["sensitivity"]) == is_measured
    assert (found["quantized_layers"] < DEPTH) == is_measured
    assert [row["measured_error"] for row in found["thresholds"] if row["chosen"]] == [found["error"]]


def test_numpy_keeps_to_the_threads(monkeypatch):
    counts, equalize = [], layer_statistics.equalize

    def counting(*arguments):
        counts.extend(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
        return equalize(*arguments)

    monkeypatch.setattr(layer_statistics, "equalize", counting)
    section(scheme="int8/channel/float", threads=1)
    assert set(counts) == {1}


@pytest.mark.parametrize(("seconds", "lines"), [(0, ["rounding: 0%"]), (20, [])])
def test_a_pipe_gets_a_line_of_progress_now_and_then(monkeypatch, capsys, seconds, lines):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LINES", seconds)
    with terminal.showing_progress(), terminal.progress("rounding", 4, "weight"):
        pass
    assert capsys.readouterr().err.splitlines() == lines


def test_a_trial_starts_with_the_feed_that_stopped_the_last(monkeypatch):
    model = build("g (float[N,4] x) => (float[N,4] y) <float[4] b> { y = Add(x, b) }")
    data = [{"x": np.full((2, 4), size, np.float32)} for size in (100, 100, 1, 100)]
    reference = Reference.of(Executable(onnxkit.load(model)), VerificationOptions(data))
    changed = build("g (float[N,4] x) => (float[N,4] y) <float[4] b> { y = Add(x, b) }", b=lambda it: it + 1)
    candidate, seen, samples = Single(Executable(onnxkit.load(changed))), [], reference.scorer.samples
    monkeypatch.setattr(reference.scorer, "samples", lambda index, run: seen.append(index) or samples(index, run))
    for limit in (0.1, 0.1):
        assert reference.measure(candidate, Approximate(limit), limit).score.error > limit
    assert seen == [0, 1, 2, 2]
    (outputs,) = reference.measure(candidate, Approximate(9), 9).ways
    for feed, got in zip(data, outputs, strict=True):
        np.testing.assert_array_equal(got["y"], run(changed, feed)["y"])


def test_a_wrong_rule_after_the_quantisation_is_not_hidden_by_the_budget(monkeypatch):
    @onnxkit.rule(lambda x, scale: op.Mul(op.Cast(x, to=onnx.TensorProto.FLOAT), scale))
    def skew(b, x, scale):
        return b.Div(b.Cast(x, to=onnx.TensorProto.FLOAT), b.Div(1.01, scale))

    monkeypatch.setattr(VerificationOptions, "checks_locally", lambda self, rule: False)  # as if it were built in
    with pytest.raises(onnxkit.VerificationError, match="rule skew"):
        section(scheme="int8/channel/dynamic-tensor", max_error=0.9, rules=[skew])


def test_a_search_under_another_engine_probes_in_onnxruntime():
    pytest.importorskip("openvino")
    model = build("g (float[1,8,9,9] x) => (float[1,8,7,7] y) <float[8,8,3,3] w> { y = Conv(x, w) }")
    *data, unseen = feeds(1, 8, 9, 9, count=5)
    result = onnxkit.quantize(model, calibration=data, provider="openvino")
    assert result.report.verification.provider == "openvino"
    assert 0 < error(model, result, unseen) < 0.05
