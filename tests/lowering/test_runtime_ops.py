"""onnxruntime's own float ops, as standard ONNX."""

from functools import partial

import numpy as np
import pytest
from lowering import assert_lowers, assert_stays, feeds_for, lacking, lowered
from models import parse, run
from onnx import numpy_helper

MICROSOFT = {"com.microsoft": 1}
lowers = partial(assert_lowers, domains=MICROSOFT)
WEIGHTS = """float[8] g = random, float[8] c = random, float[8] d = random, float[8,8] w = random,
    float[8,24] qkv = random, float[24] e = random, float[32,2] cos = random, float[32,2] sin = random"""


def model(call, outputs="float[?,?,?] y", inputs=""):
    names = ", ".join(output.split()[-1] for output in outputs.split(", "))
    call = call if "=" in call.split("com.microsoft")[0] else f"{names} = {call}"
    return f"g (float[b,s,8] x, float[b,s,8] z{inputs}) => ({outputs}) <{WEIGHTS}> {{ {call} }}"


def op_of(text):
    return next(f"{node.domain}::{node.op_type}" for node in parse(text, 20, MICROSOFT).graph.node if node.domain)


@pytest.mark.parametrize("opset", [12, 23])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("lower_runtime_gelu", "Gelu(x)"),
        ("lower_runtime_gelu", "BiasGelu(x, c)"),
        ("lower_runtime_gelu", "FastGelu(x, c)"),
        ("lower_quick_gelu", "QuickGelu(x)"),
        ("lower_skip_norm", "SkipLayerNormalization<epsilon = 0.1>(x, z, g, c, d)"),
        ("lower_skip_norm", "SkipSimplifiedLayerNormalization(x, z, g, d)"),
        ("lower_fused_matmul", "FusedMatMul<transB = 1, alpha = 0.5>(x, z)"),
        ("lower_fused_matmul", "FusedMatMul<transA = 1, transBatchA = 1, transBatchB = 1, alpha = 2.0>(x, z)"),
    ],
)
def test_layers(name, call, opset):
    text = model(f"com.microsoft.{call}")
    lowers(name, text, op_of(text), opset=opset)


def test_the_import_goes_with_the_last_op():
    result = lowered(parse(model("com.microsoft.Gelu(x)"), 20, MICROSOFT), lacking("com.microsoft::Gelu"))[0]
    assert [entry.domain for entry in result.opset_import] == [""]


@pytest.mark.parametrize("opset", [17, 23])
def test_simplified_norms_in_a_row(opset):
    text = model("t = SimplifiedLayerNormalization<epsilon = 0.1>(x, g) y = SimplifiedLayerNormalization(t, c)")
    counts = lowers("lower_simplified_norm", text, "SimplifiedLayerNormalization", opset=opset)
    assert ("RMSNormalization" in counts) == (opset == 23)


def test_layer_norm_before_the_standard_had_it_counts_as_onnxruntimes():
    text, op = model("y = LayerNormalization<axis = -1, epsilon = 0.1>(x, g, c)"), "com.microsoft::LayerNormalization"
    lowers("lower_early_layer_norm", text, op, opset=11)
    assert "lower_early_layer_norm" not in lowered(parse(text, 17), lacking(op))[1]


def test_skip_norm_gives_its_sum_but_no_statistic():
    call, op = "com.microsoft.SkipLayerNormalization(x, z, g)", "com.microsoft::SkipLayerNormalization"
    outputs = "float[b,s,8] y, float[?,?,?] t"
    lowers("lower_skip_norm", model(f'y, "", "", t = {call}', outputs), op)
    assert_stays("lower_skip_norm", model(f"y, t = {call}", outputs), op, domains=MICROSOFT)


@pytest.mark.parametrize("call", ["Gelu<mode = 1>(x)", "BiasGelu(x, c, d)"])
def test_an_unknown_attribute_or_input_stays(call):
    text = model(f"com.microsoft.{call}")
    assert_stays("lower_runtime_gelu", text, op_of(text), domains=MICROSOFT)


def test_embedding_norm():
    call = "com.microsoft.EmbedLayerNormalization(ids, kinds, w, w, w, g, c, kinds)"
    text = model(call, "float[b,s,8] y, int32[b] n, float[b,s,8] t", ", int32[b,s] ids, int32[b,s] kinds")
    lowers("lower_embedding_norm", text, op_of(text))


@pytest.mark.parametrize(
    ("name", "call", "result"),
    [
        ("lower_fused_conv", 'FusedConv<activation = "Clip", activation_params = [0.0, 1.0],'
         " pads = [1,1,1,1]>(x, k, c, x)", 4),
        ("lower_fused_conv", 'FusedConv<activation = "Relu", strides = [2,2]>(x, k)', 4),
        ("lower_fused_gemm", 'FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3, transB = 1>(m, m, c)', 2),
    ],
)  # fmt: skip
def test_fused_layers(name, call, result):
    text = f"""g (float[n,2,4,4] x, float[2,3] m) => (float[{",".join("?" * result)}] y)
        <float[2,2,3,3] k = random, float[2] c = random> {{ y = com.microsoft.{call} }}"""
    lowers(name, text, op_of(text))


GROUP_NORM = """t = Transpose<perm = [0,3,1,2]>(%s)  n = GroupNormalization<num_groups = 2, epsilon = 0.1>(t, g, c)
    u = Transpose<perm = [0,2,3,1]>(n)  o = Sigmoid(u)  y = Mul(u, o)"""


@pytest.mark.parametrize(
    ("call", "meaning"),
    [
        ("GroupNorm<groups = 2, epsilon = 0.1, activation = 1>(x, g, c)", GROUP_NORM % "x"),
        ("SkipGroupNorm<groups = 2, epsilon = 0.1, activation = 1>(x, g, c, x, g)",
         "s = Sum(x, x, g) " + GROUP_NORM % "s"),
        ("BiasAdd(x, c, x)", "y = Sum(x, c, x)"),
        ("BiasSplitGelu(x, c)", "s = Add(x, c) l, r = Split<axis = 3, num_outputs = 2>(s) o = Gelu(r) y = Mul(l, o)"),
        ("GemmFastGelu(x, k, c)", 'p = MatMul(x, k) s = Add(p, c) y = Gelu<approximate = "tanh">(s)'),
        ("NhwcConv(x, f)", "t = Transpose<perm = [0,3,1,2]>(x) h = Transpose<perm = [0,3,1,2]>(f) o = Conv(t, h)"
         " y = Transpose<perm = [0,2,3,1]>(o)"),
    ],
)  # fmt: skip
def test_ops_that_have_no_cpu_kernel(call, meaning):
    frame = """g (float[B,3,H,4] x) => (float[?,?,?,?] y)
        <float[4] g = random, float[4] c = random, float[4,4] k = random, float[5,2,3,4] f = random> { %s }"""
    text, expected = frame % f"y = com.microsoft.{call}", parse(frame % meaning, 21)
    result, _, left = lowered(parse(text, 17, MICROSOFT), lacking(op_of(text)))
    feed = next(feeds_for(expected, {}))
    assert not left
    np.testing.assert_allclose(run(result, feed)["y"], run(expected, feed)["y"], atol=1e-4)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("positions", "attributes"), [("b,s", ""), ("1", ", num_heads = 1, rotary_embedding_dim = 4")])
def test_rotary(positions, attributes, interleaved):
    call = f"com.microsoft.RotaryEmbedding<interleaved = {interleaved}{attributes}>(x, at, cos, sin)"
    text = model(call, inputs=f", int64[{positions}] at")
    lowers("lower_runtime_rotary", text, op_of(text))


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(
    ("shape", "mask"),
    [("2", [5, 3]), ("4", [5, 4, 0, 1]), ("2,5", [[1, 1, 0, 1, 1], [0, 0, 0, 1, 1]]), ("2,3,5", None)],
)
def test_attention_with_a_mask_and_a_cache(shape, mask, causal):
    text = f"""g (float[2,3,8] x, int32[{shape}] m, float[2,2,2,2,4] past)
        => (float[2,3,8] y, float[2,2,2,5,4] present) <{WEIGHTS}> {{
        y, present = com.microsoft.Attention<num_heads = 2, unidirectional = {causal}>(x, qkv, e, m, past) }}"""
    lowers("lower_runtime_attention", text, op_of(text), feed={"m": mask} if mask else {}, tolerance=1e-3)


def test_attention_with_narrow_keys_and_a_bias():
    call = "com.microsoft.Attention<num_heads = 2, qkv_hidden_sizes = [4, 4, 16], scale = 0.3>(x, qkv, e, , , bias)"
    text = model(call, inputs=", float[1,2,s,s] bias")
    lowers("lower_runtime_attention", text, op_of(text))


@pytest.mark.parametrize(
    ("call", "outputs"),
    [
        ("<num_heads = 2>(x, other, other, e, tokens)", ""),
        ("<num_heads = 2>(x, pk, pk)", ""),
        ("<num_heads = 2, unidirectional = 1>(x, z, z, e, , , pk, pk)", ", float[b,2,?,4] k, float[b,2,?,4] v"),
    ],
)
def test_multi_head_attention(call, outputs):
    inputs = ", float[b,t,8] other, int32[b,t] tokens, float[b,2,p,4] pk"
    text = model(f"com.microsoft.MultiHeadAttention{call}", f"float[b,s,8] y{outputs}", inputs)
    lowers("lower_multi_head_attention", text, op_of(text), tolerance=1e-3)


def grouped(attributes="", operands="q, k, v", rest=""):
    return f"""g (float[b,s,64] q, float[b,s,32] k, float[b,s,32] v, float[b,s,128] packed, float[b,2,p,16] pk,
        float[b,2,p,16] pv, int32[b] last, int32 total, int64[b,s] at, float[1,4,s,t] bias)
    => (float[b,s,64] y, float[b,2,?,16] nk, float[b,2,?,16] nv)
    <float[16,8] cos = random, float[16,8] sin = random, float[4] sink = random, float[16] g = random> {{
        y, nk, nv = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2{attributes}>
            ({operands}, pk, pv, last, total{rest}) }}"""


STEPS = [(4, 0, [4, 4]), (4, 0, [4, 2]), (1, 5, [6, 3]), (3, 2, [5]), (3, 9, [3, 3]), (1, 9, [4, 7])]
"""New tokens, the cache's length and each sequence's: prompts and decoding, padded or not, growing or in a buffer."""


@pytest.mark.parametrize(
    "text",
    [
        grouped(", scale = 0.1, softcap = 2.0"),
        grouped(", do_rotary = 1", "packed, , ", ", cos, sin"),
        grouped(", do_rotary = 1, rotary_interleaved = 1", rest=", cos, sin, at"),
        grouped(", local_window_size = 2"),
        grouped(", smooth_softmax = 1"),
        grouped(", softcap = 2.0", rest=", , , , bias, sink"),
        grouped(", causal = 0"),
    ],
    ids=range(7),
)
def test_group_query_attention(text):
    original = parse(text, 21, MICROSOFT)
    result, fired, left = lowered(original, lacking("com.microsoft::GroupQueryAttention"))
    assert "lower_group_query_attention" in fired and not left
    rng = np.random.default_rng(0)
    for length, capacity, counts in STEPS:
        sizes = {"b": len(counts), "s": length, "p": capacity, "t": max(counts)}
        ports = {port.name: port.type.tensor_type.shape.dim for port in original.graph.input}
        feed = {
            name: rng.standard_normal([dim.dim_value or sizes[dim.dim_param] for dim in shape], np.float32)
            for name, shape in ports.items()
        }
        feed |= {"last": np.int32(counts) - 1, "total": np.array(max(counts), np.int32)}
        feed["at"] = rng.integers(0, 8, (len(counts), length))
        actual = run(result, feed)
        for name, expected in run(original, feed).items():
            np.testing.assert_allclose(actual[name], expected, atol=1e-5, err_msg=f"{name} {length, capacity, counts}")


def test_head_norms_come_before_the_attention():
    """The CPU kernel has no such inputs, so it is given heads that are normalised already."""
    text = grouped(", qk_norm_epsilon = 0.1", rest=", , , , , , , , g, g")
    result = lowered(parse(text, 21, MICROSOFT), lacking("com.microsoft::GroupQueryAttention"))[0]
    plain = parse(grouped(), 21, MICROSOFT)
    feed = next(feeds_for(plain, {"last": [3, 3, 3], "total": 4}))
    actual, weight = run(result, feed)["y"], numpy_helper.to_array(plain.graph.initializer[-1])
    for name in "qk":
        split = feed[name].reshape(3, 4, -1, 16)
        feed[name] = (weight * split / np.sqrt((split**2).mean(-1, keepdims=True) + 0.1)).reshape(3, 4, -1)
    np.testing.assert_allclose(actual, run(plain, feed)["y"], atol=1e-5)


@pytest.mark.parametrize("attributes", [", sliding_window_cache = 1", ', k_quant_type = "PER_TENSOR"'])
def test_other_caches_stay(attributes):
    assert_stays(
        "lower_group_query_attention", grouped(attributes), "com.microsoft::GroupQueryAttention", domains=MICROSOFT
    )
