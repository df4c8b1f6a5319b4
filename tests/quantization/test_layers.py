"""Every kind of layer, wherever it stands."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from generative import write_folder
from models import ops, run
from quantizable import MLP, build, error, feeds, normal, section

import onnxkit
from onnxkit.cli import main
from onnxkit.shapes.facts import Facts
from onnxkit.verify.stages import cut

KINDS = {
    "scaled gemm": (
        "(float[64,N] x) => (float[N,24] y) <float[24,64] w, float[1] b>"
        "{ y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(x, w, b) }",
        (64, 40),
    ),
    "fused": (
        "(float[B,L,64] x) => (float[B,L,24] y) <float[24,64] w>"
        "{ y = com.microsoft.FusedMatMul<transB=1, alpha=0.25>(x, w) }",
        (4, 9, 64),
    ),
    "transposed conv": (
        "(float[N,16,H,W] x) => (float[N,24,P,Q] y) <float[16,12,2,2] w>"
        "{ y = ConvTranspose<strides=[2,2], group=2>(x, w) }",
        (2, 16, 5, 5),
    ),
    "lstm": (
        "(float[L,B,32] x) => (float[L,2,B,16] y) <float[2,64,32] w, float[2,64,16] r>"
        '{ y = LSTM<hidden_size=16, direction="bidirectional">(x, w, r) }',
        (6, 3, 32),
    ),
    "gru": (
        "(float[L,B,32] x) => (float[1,B,16] y) <float[1,48,32] w, float[1,48,16] r>"
        '{ "", y = GRU<hidden_size=16>(x, w, r) }',
        (6, 3, 32),
    ),
    "both branches": (
        """(float[N,64] x) => (float[N,64] y) <float[64,64] w> { s = ReduceSum<keepdims=0>(x) z = Sub(s, s)
        c = Less(s, z) y = If(c) <then_branch = a () => (float[N,64] p) { t = Tanh(x) p = MatMul(t, w) },
                                  else_branch = b () => (float[N,64] q) { q = MatMul(x, w) }> }""",
        (32, 64),
    ),
    "loop": (
        """(float[N,64] x) => (float[N,64] y) <float[64,64] w> { n = Constant<value_int=2>()
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[N,64] h) => (bool on, float[N,64] next) {
            on = Identity(go) p = MatMul(h, w) next = Tanh(p) }> }""",
        (32, 64),
    ),
    "scan": (
        """(float[L,B,64] x) => (float[L,B,64] y) <float[64,64] w> {
        y = Scan(x) <num_scan_inputs=1, body = b (float[B,64] row) => (float[B,64] p) { p = MatMul(row, w) }> }""",
        (5, 8, 64),
    ),
}
TIED = """g (int64[B,L] x) => (float[B,L,512] y) <float[512,64] table> {
    rows = Gather(table, x) h = Tanh(rows) head = Transpose(table) y = MatMul(h, head) }"""


def weight_bytes(result):
    return sum(result.report.after.weight_bytes.values()) / sum(result.report.before.weight_bytes.values())


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_stored_once_and_within_the_budget(kind, target):
    text, shape = KINDS[kind]
    model = build(f"g {text}")
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    result = onnxkit.quantize(model, calibration=feeds(*shape, count=8), max_error=0.03, prefer="size", target=target)
    onnx.checker.check_model(result.to_proto(), full_check=True)
    assert weight_bytes(result) < 0.36
    assert all(0 < error(model, result, {"x": normal(*shape, seed=seed)}) < 0.04 for seed in (20, 21, 22))


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
@pytest.mark.parametrize(
    ("scheme", "share", "limit"), [("int8/channel/dynamic-row", 0.29, 0.03), ("int4/32/float", 0.16, 0.15)]
)
def test_a_tied_table_is_stored_once(scheme, share, limit, target):
    result = onnxkit.quantize(model := build(TIED), scheme=scheme, target=target)
    assert weight_bytes(result) < share
    assert error(model, result, {"x": np.arange(-6, 6).reshape(2, 6)}) < limit


def test_four_bits_with_half_precision_leave_no_float32():
    result = onnxkit.quantize(build(MLP), scheme="int4/32/float", target="onnxruntime", fp16=True, keep_io_types=True)
    assert ops(result)["com.microsoft::MatMulNBits"] == 2
    assert result.report.after.weight_bytes.keys() == {"uint8", "float16"}
    assert error(build(MLP), result, {"x": normal(64, 64)}) < 0.2


def test_a_scheme_needs_no_data_and_its_plan_gives_the_same_bytes():
    result = onnxkit.quantize(build(MLP), scheme="int4/32/float")
    again = onnxkit.quantize(build(MLP), plan=section(result)["plan"])
    assert (section(result)["schemes"], section(result)["calibration_feeds"]) == ({"int4/32/float": 2}, 0)
    assert again.to_proto() == result.to_proto()


@pytest.mark.parametrize("budget", [0.01, 0.02, 0.15])
def test_no_uniform_plan_within_the_budget_is_smaller_than_the_search(budget):
    model, options = build(MLP), {"calibration": feeds(128, 64)}
    searched = onnxkit.quantize(model, max_error=budget, prefer="size", **options).report.after.size_bytes
    schemes = ("int8/channel/float", "int8/32/float", "int4/channel/float", "int4/32/float", "uint4/32/float")
    uniform = [onnxkit.quantize(model, scheme=it, **options) for it in schemes]
    assert searched <= 1.01 * min(it.report.after.size_bytes for it in uniform if section(it)["error"] <= budget)


def test_a_large_weight_that_stays_in_float_is_named_with_the_reason():
    model = build(
        "g (float[N,64] x) => (float[N,64] y) <float[64,64] u, float[64,64] v, float[64,64] w> { a = MatMul(x, u)"
        'r = Relu(a) [kept] b = MatMul(r, v) t = Tanh(b) y = Einsum<equation="ni,ii->ni">(t, w) }'
    )
    result = onnxkit.quantize(model, scheme="int8/channel/float", exclude="kept")
    reasons = {it["name"]: it["reason"] for it in section(result)["float_weights"]}
    assert reasons == {"v": "it is excluded", "w": "Einsum does not read it as a layer's weight"}
    assert "it is excluded" in str(result.report)


def test_nan_in_a_padded_row_does_not_spread_to_real_ones():
    model = build(
        "g (float[B,L,64] x, int64[B,L] attention_mask) => (float[B,L,32] y) <float[64,32] w> {"
        "m = Cast<to=1>(attention_mask) last = Constant<value_ints=[2]>() u = Unsqueeze(m, last)"
        "kept = Mul(x, u) d = Div(kept, u) y = MatMul(d, w) }"
    )
    data = [{**feed, "attention_mask": np.ones((2, 8), np.int64)} for feed in feeds(2, 8, 64)]
    result = onnxkit.quantize(model, calibration=data, scheme="int8/channel/dynamic-tensor")
    mask = np.arange(8) < np.array([[8], [3]])
    want, got = (run(it, {**data[0], "attention_mask": np.int64(mask)})["y"][mask] for it in (model, result.to_proto()))
    assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


@pytest.mark.parametrize("kind", ["decoder", "text"])
def test_a_folder_is_judged_by_kl_and_its_plan_gives_the_same_files(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(Path("in"), kind)
    Path("text.txt").write_text("the cat sat on the mat\nand the dog did not\nthe dog sat\nthe mat did not\n")
    report = onnxkit.quantize("in", "out", calibration="text.txt", max_error=0.02, save_plan="plan.json").report
    assert {it["quantization"]["metric"] for it in report.to_dict()["files"].values()} == {"kl"}
    assert all(0 < it["kl_divergence"] <= 0.02 for it in report.to_dict()["generation"]["stacks"])
    assert main(["quantize", "in", "-o", "again", "--calibration", "text.txt", "--plan", "plan.json"]) == 0
    assert all(it.read_bytes() == Path("again", it.name).read_bytes() for it in Path("out").iterdir())


@pytest.mark.parametrize("scheme", ["int8/32/float", "int4/32/float", "uint4/64/float"])
@pytest.mark.parametrize("kind", ["both branches", "loop"])
def test_blocks_in_a_body_load_with_the_runtimes_optimiser_on(kind, scheme):
    model, feed = build(f"g {KINDS[kind][0]}".replace("64", "80").replace("int80", "int64")), {"x": normal(32, 80)}
    session = onnxruntime.InferenceSession(onnxkit.quantize(model, scheme=scheme).to_proto().SerializeToString())
    want = run(model, feed)["y"]
    assert np.linalg.norm(session.run(None, feed)[0] - want) < 0.3 * np.linalg.norm(want)


def test_the_inputs_that_the_runtime_rounds_for_blocks_are_foreseen():
    """One huge channel, which the weights ignore, leaves no levels for the others of its block."""
    model = build(
        "g (float[N,64] x) => (float[N,64] y) <float[64,64] w> { [only] y = MatMul(x, w) }",
        w=lambda it: it * (np.arange(64) > 0)[:, None],
    )
    data = [{"x": feed["x"] + np.float32(1000) * (np.arange(64) == 0)} for feed in feeds(64, 64)]
    found = section(onnxkit.quantize(model, calibration=data, activations="float", weights=8))["sensitivity"]["only"]
    assert found["int8/32/float"] > 10 * found["int8/channel/float"]


@pytest.mark.parametrize("block_sizes", [None, [256, 512]])
def test_blocks_of_512_are_offered_only_by_name(block_sizes):
    model = build("g (float[N,1024] x) => (float[N,8] y) <float[1024,8] w> { [only] y = MatMul(x, w) }")
    result = onnxkit.quantize(model, calibration=feeds(4, 1024), block_sizes=block_sizes, target="web")
    assert any("/512/" in scheme for scheme in section(result)["sensitivity"]["only"]) == bool(block_sizes)


def test_a_long_table_has_its_scales_in_half_precision():
    model = build("g (int64[N] x) => (float[N,16] y) <float[2048,16] table> { y = Gather(table, x) }")
    result = onnxkit.quantize(model, scheme="int8/channel/float")
    assert result.report.after.weight_bytes == {"int8": 2048 * 16, "float16": 2048 * 2}
    assert error(model, result, {"x": np.arange(2048)}) < 0.006


def test_a_transposed_table_is_not_handed_from_stage_to_stage():
    """Each feed would hold a copy of it."""
    model = onnxkit.load(build(TIED))
    stages = cut(Facts(model.graph), model, set(model.graph.outputs), lambda node: 1)
    assert [[node.op_type for node in stage.nodes] for stage in stages] == [
        ["Gather"],
        ["Tanh"],
        ["Transpose", "MatMul"],
    ]
    assert [[value.name for value in stage.results] for stage in stages] == [["rows"], ["h"], ["y"]]
