"""The standard's attention ops, and the layers that come with them."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering import heads
from onnxkit.rules.lowering.signatures import padded_inputs, plus, require, used_results
from onnxkit.rules.lowering.sizes import Size, fixed_size, known_shape, known_type, reshaped, size_of, size_vector
from onnxkit.rules.lowering.steps import StepResult, scanned, zeros
from onnxkit.shapes import dims


@lowering("Attention")
def lower_attention(b: Builder, node: ir.Node) -> Replacement:
    """Attention is softmax(scale * Q Kᵀ + mask) V. A query that sees no key gets zeros, as in onnxruntime."""
    packed, key, value, given_mask, past_key, past_value, counts = padded_inputs(node, 7)
    query = heads.split_heads(b, packed, b.attribute(node, "q_num_heads"))
    key, value = (heads.split_heads(b, x, b.attribute(node, "kv_num_heads")) for x in (key, value))
    require(known_type(b, query) == known_type(b, value), "its values have another type than its queries")
    require((past_key is None) == (past_value is None), "it has only one of its two caches")
    offset: Size = 0
    if past_key is not None:
        offset = size_of(b, past_key, 2)
        key, value = b.Concat(past_key, key, axis=2), b.Concat(past_value, value, axis=2)
    elif counts is not None:
        offset = b.Sub(reshaped(b, heads.as_index(b, counts), -1, 1, 1, 1), heads.as_index(b, size_of(b, query, 2)))
    mask = _given_mask(b, query, key, given_mask)
    before, after = (b.attribute(node, f"{side}_window_size", -1) for side in ("left", "right"))
    after = 0 if b.attribute(node, "is_causal") else after
    mask.allow_band(offset, None if before < 0 else before, None if after < 0 else after)
    if counts is not None:
        mask.allow_first(counts)
    scores = heads.scores_of(b, query, key, b.attribute(node, "scale"), b.attribute(node, "softcap"))
    if mask.bias is not None and (given_mask is not None or counts is not None or before >= 0):
        is_binary = given_mask is None or b.dtype(given_mask) == ir.DataType.BOOL
        weights = heads.guarded_weights_of(b, scores.capped, mask.bias, is_binary)
    else:
        weights = heads.weights_of(b, scores.capped, mask.bias)
    result = heads.grouped_product(b, weights, value)

    def exposed_scores() -> ir.Value:
        mode = b.attribute(node, "qk_matmul_output_mode")
        return (
            plus(b, scores.capped, mask.bias) if mode == 2 else {0: scores.scaled, 1: scores.capped}.get(mode, weights)
        )

    result = heads.merge_heads(b, result) if b.rank(packed) == 3 else result
    return used_results(b, node, result, key, value, exposed_scores)


def _given_mask(b: Builder, query: ir.Value, key: ir.Value, given: ir.Value | None) -> heads.AdditiveMask:
    """A mask that is shorter than the keys hides the rest of them."""
    mask = heads.AdditiveMask(b, query, key)
    if given is None:
        return mask
    require(shape := known_shape(b, given), "its mask has no axis")
    dtype = known_type(b, query)
    if known_type(b, given) == ir.DataType.BOOL:
        mask.allow_only(given)
    else:
        mask.bias = b.Cast(given, to=dtype.value)
    if mask.bias is not None and not dims.at_least(shape[-1], known_shape(b, key)[2]):
        missing = b.Sub(size_vector(b, size_of(b, key, 2)), size_vector(b, size_of(b, given, -1)))
        pads = size_vector(b, *[0] * (2 * len(shape) - 1), missing)
        mask.bias = b.Pad(mask.bias, pads, b.constant(-math.inf, dtype))
    return mask


@lowering("RotaryEmbedding")
def lower_rotary_embedding(b: Builder, node: ir.Node) -> Replacement:
    """RotaryEmbedding turns each pair of channels by the angle of its position. Heads need a fixed width."""
    x, cos, sin, positions = padded_inputs(node, 4)
    split = heads.split_heads(b, x, b.attribute(node, "num_heads"))
    width = b.attribute(node, "rotary_embedding_dim") or fixed_size(b, split, 3)
    require(fixed_size(b, cos, -1) == width // 2, "its tables are not half as wide as what they turn")
    if positions is not None:
        cos, sin = b.Gather(cos, positions), b.Gather(sin, positions)
    result = heads.rotated(b, split, cos, sin, b.attribute(node, "interleaved"))
    return heads.merge_heads(b, result) if b.rank(x) == 3 else result


@lowering("CausalConvWithState")
def lower_causal_conv(b: Builder, node: ir.Node) -> Replacement:
    """CausalConvWithState is a depthwise Conv over the state and the input, whose end is the next state."""
    x, weight, bias, state = padded_inputs(node, 4)
    dilation, activation = b.attribute(node, "dilation", 1), b.attribute(node, "activation", "none")
    require(activation in ("none", "silu", "swish"), f"its activation {activation} is unknown")
    history = (fixed_size(b, weight, 2) - 1) * dilation
    joined = b.Pad(x, pads=[0, 0, history, 0, 0, 0]) if state is None else b.Concat(state, x, axis=2)
    result = b.Conv(joined, weight, bias, group=fixed_size(b, weight, 0), dilations=[dilation])
    if activation != "none":
        result = b.Mul(result, b.Sigmoid(result))
    return used_results(
        b, node, result, lambda: heads.part(b, joined, 2, -history, dims.LARGEST_SIZE if history else 0)
    )


@lowering("LinearAttention")
def lower_linear_attention(b: Builder, node: ir.Node) -> Replacement:
    """LinearAttention is its recurrence in float32: the state decays, takes in a key and a value, and is read."""
    query, key, value, state, decay, beta = padded_inputs(node, 6)
    rule, dtype = b.attribute(node, "update_rule"), known_type(b, query)
    is_complete = ("gated" in rule, "delta" in rule) == (decay is not None, beta is not None)
    require(is_complete, f"its inputs do not fit the update rule {rule}")
    state_type = dtype if state is None else known_type(b, state)
    key_heads, query_heads = b.attribute(node, "kv_num_heads"), b.attribute(node, "q_num_heads")
    count = b.attribute(node, "v_num_heads", 0) or key_heads
    key_width, value_width = fixed_size(b, key, 2) // key_heads, fixed_size(b, value, 2) // count

    def by_step(x: ir.Value, own_heads: int) -> ir.Value:
        """[length, batch, heads, width]"""
        x = b.Transpose(b.Cast(x, to=ir.DataType.FLOAT.value), perm=[1, 0, 2])
        x = reshaped(b, x, size_of(b, x, 0), size_of(b, x, 1), own_heads, fixed_size(b, x, 2) // own_heads)
        return x if own_heads == count else b.Gather(x, np.arange(count) // (count // own_heads), axis=2)

    scale = b.attribute(node, "scale") or 1 / math.sqrt(key_width)
    sequences = {"query": b.Mul(by_step(query, key_heads), scale), "key": by_step(key, key_heads)}
    sequences["value"] = by_step(value, count)
    if decay is not None:
        sequences["decay"] = b.Exp(by_step(decay, count))
    if beta is not None:
        sequences["beta"] = by_step(beta, fixed_size(b, beta, 2))
    keeps_states = len(node.outputs) > 2 and b.is_used(node.outputs[2])

    def step(states: list[ir.Value], slices: list[ir.Value]) -> StepResult:
        (memory,), now = states, dict(zip(sequences, slices, strict=True))
        written = b.Unsqueeze(now["value"], axes=[2])
        if decay is not None:
            memory = b.Mul(memory, b.Unsqueeze(now["decay"], axes=[3]))
        if beta is not None:
            recalled = b.MatMul(b.Unsqueeze(now["key"], axes=[2]), memory)
            written = b.Mul(b.Sub(written, recalled), b.Unsqueeze(now["beta"], axes=[3]))
        memory = b.Add(memory, b.Mul(b.Unsqueeze(now["key"], axes=[3]), written))
        read = b.MatMul(b.Reshape(now["query"], [0, 0, query_heads // key_heads, key_width]), memory)
        result = b.Flatten(read, axis=1)
        return StepResult([memory], [result, memory] if keeps_states else [result])

    if state is None:
        state = zeros(b, ir.DataType.FLOAT, size_of(b, query, 0), count, key_width, value_width)
    last = scanned(b, step, [b.Cast(state, to=ir.DataType.FLOAT.value)], list(sequences.values()))
    return used_results(
        b,
        node,
        b.Cast(b.Transpose(last.outputs[0], perm=[1, 0, 2]), to=dtype.value),
        b.Cast(last.states[0], to=state_type.value),
        lambda: b.Cast(b.Transpose(last.outputs[1], perm=[1, 0, 2, 3, 4]), to=state_type.value),
    )
