"""These run on the oldest onnx and onnxruntime too, where each flaw is real."""

from pathlib import Path

import numpy as np
import pytest
from models import ops, parse, run

import onnxkit
from onnxkit import OptionError
from onnxkit.targets.releases import NEWEST, Release, installed

ENCODER = Path(__file__).parents[2] / "fixtures" / "encoder.onnx"
NORM = """g (float[N,256] x) => (float[N,256] y) <float tiny = {1e-5}> {
    m = ReduceMean<axes=[1]>(x) c = Sub(x, m) s = Mul(c, c) v = ReduceMean<axes=[1]>(s)
    e = Add(v, tiny) r = Sqrt(e) y = Div(c, r) }"""
POOL = """g (float[1,1,6,6] x) => (float[1,1,4,4] y) {
    y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x) }"""
TANH = "g (float[N] x) => (float[N] y) { y = Tanh(x) }"


@pytest.mark.parametrize(
    ("text", "limits"), [("1.22", (22, 10)), ("1.23.2", (23, 11)), ("1.30", (26, 13)), ("2.0.0.dev1", (28, 14))]
)
def test_what_a_release_loads(text, limits):
    assert (Release.named(text).newest_opset, Release.named(text).newest_ir_version) == limits


@pytest.mark.parametrize(("version", "message"), [("1.9", "older than 1.22"), ("new", "such as"), (1.3, "a string")])
def test_a_wrong_version_is_refused(version, message):
    with pytest.raises(OptionError, match=message):
        onnxkit.slim(ENCODER, runtime_version=version)


def test_the_target_follows_the_installed_release():
    after = onnxkit.slim(ENCODER, target="onnxruntime", strict=True).report.after
    assert after.opsets[""] == (23 if installed().newest_opset >= 23 else 21)


def test_an_old_release_gets_what_it_loads():
    report = onnxkit.slim(ENCODER, target="onnxruntime", runtime_version="1.22", strict=True).report
    assert (report.after.opsets[""], report.after.ir_version, report.hints) == (21, 10, [])
    assert report.after.op_counts["com.microsoft::MultiHeadAttention"] == 2


@pytest.mark.parametrize(("opset", "lowered"), [(17, 17), (23, 22)])
def test_a_model_that_is_too_new_is_lowered(opset, lowered):
    result = onnxkit.slim(parse(TANH, opset, ir_version=11), runtime_version="1.22", verify=False)
    assert (result.changed, result.model.opset_imports[""], result.model.ir_version) == (True, lowered, 10)
    assert run(result.to_proto(), {"x": np.zeros(1, "f")})["y"] == 0


def test_a_model_that_cannot_be_lowered_gets_a_warning():
    model = parse("g (float[2] x) => (float4e2m1[2] y) { y = Cast<to=23>(x) }", 23)
    (warning,) = onnxkit.slim(model, runtime_version="1.22", verify=False).report.warnings
    assert warning.startswith("onnxruntime 1.22 will not load opset 23: cannot convert")


def test_an_opset_that_the_release_lacks_is_refused():
    with pytest.raises(OptionError, match=r"between 7 and 22, which onnxruntime 1\.22 loads"):
        onnxkit.slim(ENCODER, runtime_version="1.22", opset=23)


def test_an_opset_that_the_installed_release_cannot_verify_is_refused(monkeypatch):
    monkeypatch.setattr("onnxkit.api.pipelines.installed", lambda: Release.named("1.22"))
    with pytest.raises(OptionError, match=r"cannot be verified in the installed onnxruntime 1\.22"):
        onnxkit.slim(ENCODER, target="onnxruntime", runtime_version=str(NEWEST))


def test_a_norm_keeps_its_accuracy_on_a_large_mean():
    feed = {"x": np.random.default_rng(0).normal(1000, 1, (4, 256)).astype("f")}
    got = run(onnxkit.slim(parse(NORM)).to_proto(), feed)["y"]
    np.testing.assert_allclose(got, run(parse(NORM), feed)["y"], atol=2e-3)
    fused = {it: "LayerNormalization" in ops(onnxkit.slim(parse(NORM), runtime_version=it)) for it in ("1.26", "1.27")}
    assert fused == {"1.26": False, "1.27": True}


@pytest.mark.parametrize(("source", "opset"), [(19, 18), (18, 19)])
def test_a_pool_does_not_cross_the_opset_at_which_its_kernel_changes(source, opset):
    with pytest.raises(OptionError, match=r"in onnxruntime 1\.28, AveragePool counts"):
        onnxkit.slim(parse(POOL, source), opset=opset, runtime_version="1.28")
    assert onnxkit.slim(parse(POOL, source), opset=opset, runtime_version="1.29", verify=False).changed


def test_an_empty_batch_keeps_its_shape():
    model = parse(
        """g (float[N,5,4] x) => (float[N,4] y) <int64 first = {0}, float[4,4] w = random> {
        p = MatMul(x, w) m = ReduceMax<axes=[2]>(p) c = Sub(p, m) y = Gather<axis=1>(c, first) }"""
    )
    result = onnxkit.slim(model)
    assert "take_rows_early" in result.report.rules
    assert [it.attributes["axes"].value for it in result.model.graph if it.op_type == "ReduceMax"] == [(1,)]
    assert run(result.to_proto(), {"x": np.zeros((0, 5, 4), "f")})["y"].shape == (0, 4)


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_the_quantiser_uses_only_kernels_that_the_release_has(target):
    model = parse(
        """g (float[N,16,8,8] x) => (float[N,32,6,32] y) <float[32,16,3,3] k = random, float[6,256] a = random,
        float[256,32] w = random> { c = Conv(x, k) h = MatMul(c, a) t = Tanh(h) y = MatMul(t, w) }"""
    )
    result = onnxkit.quantize(model, target=target, runtime_version="1.22", max_error=0.5, prefer="size")
    assert result.report.after.size_bytes < 0.4 * result.report.before.size_bytes
    assert "ConvInteger" not in ops(result)
    assert not any(
        it.dtype.bitwidth == 4 for node in result.model.graph if node.op_type == "Cast" for it in node.inputs
    )


def test_the_shared_cache_needs_a_release_with_attention():
    with pytest.raises(OptionError, match=r"opset 23, which onnxruntime 1\.22 lacks"):
        onnxkit.slim(ENCODER, target="onnxruntime-genai", runtime_version="1.22")


def test_a_lowered_norm_takes_an_empty_batch():
    model = parse("g (float[N,3,4] x) => (float[N,3,4] y) <float[4] s = random> { y = LayerNormalization(x, s) }")
    result = onnxkit.slim(model, opset=13, runtime_version="1.22")
    assert min(min(it.attributes["axes"].value) for it in result.model.graph if it.op_type == "ReduceMean") >= 0
    assert run(result.to_proto(), {"x": np.zeros((0, 3, 4), "f")})["y"].shape == (0, 3, 4)
