"""The standard's attention ops, spelled out."""

import numpy as np
import pytest
from lowering import assert_lowers, assert_stays

QKV = "float[b,4,s,8] q, float[b,2,s,8] k, float[b,2,s,6] v"
CACHE = "float[b,2,p,8] pk, float[b,2,p,6] pv"
PRESENT = "float[b,2,t,8] nk, float[b,2,t,6] nv"
FIXED = "float[2,2,3,4] q, float[2,2,5,4] k, float[2,2,5,4] v"
LOWEST = np.finfo(np.float32).min


def lowers(inputs, call, outputs="float[b,h,s,w] y", names="y", opset=24, **options):
    model = f"g ({inputs}) => ({outputs}) {{ {names} = {call} }}"
    return assert_lowers("lower_attention", model, "Attention", opset=opset, **options)


@pytest.mark.parametrize("attributes", ["", "<scale = 0.2, softcap = 1.5>", "<is_causal = 1>"])
def test_attention_with_groups_and_a_cache(attributes):
    call = f"Attention{attributes}(q, k, v, , pk, pv)"
    counts = lowers(f"{QKV}, {CACHE}", call, f"float[b,4,s,6] y, {PRESENT}", "y, nk, nv")
    assert "Expand" not in counts and "Tile" not in counts


def test_attention_with_merged_heads():
    inputs = "float[b,s,16] q, float[b,t,8] k, float[b,t,12] v"
    lowers(inputs, "Attention<q_num_heads = 4, kv_num_heads = 2, is_causal = 1>(q, k, v)", "float[b,s,24] y")


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(("dtype", "seen", "hidden"), [("bool", 1, 0), ("float", 0.5, -np.inf), ("float", 0, LOWEST)])
def test_a_query_that_sees_no_key_gets_zeros(dtype, seen, hidden, causal):
    mask = np.where([[0, 1, 1, 0, 1], [0, 0, 0, 0, 0], [1, 0, 1, 1, 0]], seen, hidden)
    lowers(f"{FIXED}, {dtype}[3,5] m", f"Attention<is_causal = {causal}>(q, k, v, m)", feed={"m": mask})


@pytest.mark.parametrize("causal", [0, 1])
def test_attention_over_a_padded_buffer(causal):
    call = f"Attention<is_causal = {causal}>(q, k, v, m, , , n)"
    lowers(f"{FIXED}, float[3,5] m, int64[2] n", call, feed={"n": [4, 3]})


@pytest.mark.parametrize("mode", range(4))
def test_exposed_scores(mode):
    call = f"Attention<softcap = 2.0, qk_matmul_output_mode = {mode}>(q, k, v, m)"
    lowers(f"{FIXED}, float[3,5] m", call, "float[2,2,3,4] y, float[2,2,3,5] z", 'y, "", "", z')


def test_attention_in_a_window():
    lowers(FIXED, "Attention<left_window_size = 1, right_window_size = 2>(q, k, v)", opset=25)


def test_a_fixed_causal_mask_is_stored_and_needs_no_guard():
    assert "Where" not in lowers(FIXED, "Attention<is_causal = 1>(q, k, v)")


def test_attention_needs_a_scale_or_a_fixed_width():
    model = "g (float[1,2,3,w] q) => (float[1,2,3,w] y) { y = Attention(q, q, q) }"
    assert_stays("lower_attention", model, "Attention", opset=23)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("shape", "pairs"), [("b,2,s,8", 4), ("b,s,16", 2)])
def test_rotary_embedding(shape, pairs, interleaved):
    model = f"""g (float[{shape}] x, int64[b,s] at) => (float[{shape}] y)
    <float[9,{pairs}] cos = random, float[9,{pairs}] sin = random> {{
        y = RotaryEmbedding<num_heads = 2, interleaved = {interleaved}, rotary_embedding_dim = {2 * pairs}>
            (x, cos, sin, at) }}"""
    assert_lowers("lower_rotary_embedding", model, "RotaryEmbedding", opset=23)


@pytest.mark.parametrize(("attributes", "operands"), [("", "x, w"), ('<activation = "silu">', "x, w, c, past")])
def test_causal_conv(attributes, operands):
    model = f"""g (float[b,4,n] x, float[b,4,2] past) => (float[b,4,n] y, float[b,4,2] next)
    <float[4,1,3] w = random, float[4] c = random> {{ y, next = CausalConvWithState{attributes}({operands}) }}"""
    assert_lowers("lower_causal_conv", model, "CausalConvWithState", opset=27)


@pytest.mark.parametrize("length", ["3", "n"])
@pytest.mark.parametrize(("rule", "rest"), [("linear", ""), ("gated_delta", ", past, decay, beta")])
def test_linear_attention(rule, rest, length):
    model = f"""g (float[b,{length},12] q, float[b,{length},6] k, float[b,{length},4] v, float[b,2,3,2] past,
        float[b,{length},6] decay, float[b,{length},2] beta) => (float[b,{length},8] y, float[b,2,3,2] next) {{
        y, next = LinearAttention<q_num_heads = 4, kv_num_heads = 2, update_rule = "{rule}">(q, k, v{rest}) }}"""
    counts = assert_lowers("lower_linear_attention", model, "LinearAttention", opset=27)
    assert ("Scan" in counts) == (length == "n")
