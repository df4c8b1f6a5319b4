"""onnxruntime's attention ops, as its CPU kernels compute them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.slices import split
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering import heads
from onnxkit.rules.lowering.runtime_layers import normalized
from onnxkit.rules.lowering.signatures import checked_inputs, plus, require, used_results
from onnxkit.rules.lowering.sizes import (
    Size,
    fixed_size,
    known_shape,
    known_type,
    product_of,
    reshaped,
    size_of,
    size_vector,
)
from onnxkit.rules.lowering.steps import stacked

_SHARED_ATTRIBUTES = "num_heads scale mask_filter_value unidirectional"
_GROUP_ATTRIBUTES = (
    "num_heads kv_num_heads scale softcap causal local_window_size smooth_softmax do_rotary rotary_interleaved "
    "qk_norm_epsilon q_norm_epsilon k_norm_epsilon qk_output sliding_window_cache"
)


@lowering("com.microsoft::RotaryEmbedding")
def lower_runtime_rotary(b: Builder, node: ir.Node) -> Replacement:
    """onnxruntime's RotaryEmbedding turns pairs of channels. A single position is that of the first token."""
    attributes = "num_heads rotary_embedding_dim interleaved is_packed_batching scale"
    x, positions, cos, sin = checked_inputs(node, 4, attributes, required=4)
    is_plain = not b.attribute(node, "is_packed_batching") and b.attribute(node, "scale", 1) == 1
    require(is_plain, "its batches are packed, or it has a scale")
    width, given = 2 * fixed_size(b, cos, 1), b.attribute(node, "rotary_embedding_dim")
    require(not given or given == width, "its tables are not half as wide as what they turn")
    is_split = b.rank(x) == 4
    if not is_split:
        x = heads.split_heads(b, x, b.attribute(node, "num_heads") if given else fixed_size(b, x, 2) // width)
    if len(known_shape(b, positions)) < 2:
        positions = b.Add(heads.places(b, size_of(b, x, 2)), reshaped(b, heads.as_index(b, positions), 1, 1))
    result = heads.rotated(b, x, b.Gather(cos, positions), b.Gather(sin, positions), b.attribute(node, "interleaved"))
    return result if is_split else heads.merge_heads(b, result)


@lowering("com.microsoft::Attention")
def lower_runtime_attention(b: Builder, node: ir.Node) -> Replacement:
    """onnxruntime's Attention is one projection and attention over its parts, if it has no rotation or buffer."""
    attributes = f"{_SHARED_ATTRIBUTES} qkv_hidden_sizes do_rotary past_present_share_buffer"
    x, weight, bias, padding, past, score_bias = checked_inputs(node, 6, attributes, required=2)
    is_plain = not b.attribute(node, "do_rotary") and not b.attribute(node, "past_present_share_buffer")
    require(is_plain, "it rotates, or shares its cache's buffer")
    widths = b.attribute(node, "qkv_hidden_sizes") or [fixed_size(b, weight, 1) // 3] * 3
    operands = split(b, plus(b, b.MatMul(x, weight), bias), 2, widths)
    caches = [] if past is None else [b.Gather(past, index) for index in (0, 1)]
    result, *present = _attended(b, node, operands, caches, padding, score_bias)
    return used_results(b, node, result, lambda: stacked(b, present))


@lowering("com.microsoft::MultiHeadAttention")
def lower_multi_head_attention(b: Builder, node: ir.Node) -> Replacement:
    """MultiHeadAttention is attention with a bias on each operand, if none is packed and no buffer is shared."""
    *operands, bias, padding, score_bias, past_key, past_value = checked_inputs(node, 8, _SHARED_ATTRIBUTES, required=3)
    ranks = [len(known_shape(b, operand)) for operand in operands]
    require(ranks in ([3, 3, 3], [3, 4, 4]), "its operands are packed")
    require((past_key is None) == (past_value is None), "it has only one of its two caches")
    require(past_key is None or ranks[1] == 3, "it has a cache, and keys that are a cache")
    if bias is not None:
        width = fixed_size(b, operands[0], 2)
        biases = split(b, bias, 0, [width, width, fixed_size(b, bias, 0) - 2 * width])
        # Keys and values that are split into heads have had their bias.
        operands = [b.Add(x, own) if b.rank(x) == 3 else x for x, own in zip(operands, biases, strict=True)]
    caches = [] if past_key is None else [past_key, past_value]
    return used_results(b, node, *_attended(b, node, operands, caches, padding, score_bias))


def _attended(
    b: Builder,
    node: ir.Node,
    operands: Sequence[ir.Value],
    caches: Sequence[ir.Value],
    padding: ir.Value | None,
    score_bias: ir.Value | None,
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The result, and all the keys and the values."""
    query, key, value = (heads.split_heads(b, operand, b.attribute(node, "num_heads")) for operand in operands)
    is_causal = b.attribute(node, "unidirectional")
    has_own_keys = known_shape(b, query)[2] == known_shape(b, key)[2]
    require(has_own_keys or not is_causal, "it is causal, and may have more keys than queries")
    if caches:
        key, value = b.Concat(caches[0], key, axis=2), b.Concat(caches[1], value, axis=2)
    mask = heads.AdditiveMask(b, query, key, score_bias)
    if padding is not None:
        penalty = b.constant(b.attribute(node, "mask_filter_value", -10000.0), known_type(b, query))
        mask.bias = plus(b, b.Where(_is_token(b, padding, key), 0.0, penalty), score_bias)
    if is_causal:
        mask.allow_band(size_of(b, caches[0], 2) if caches else 0, None, 0)
    scores = heads.scores_of(b, query, key, b.attribute(node, "scale")).scaled
    return heads.merge_heads(b, heads.grouped_product(b, heads.weights_of(b, scores, mask.bias), value)), key, value


def _is_token(b: Builder, padding: ir.Value, key: ir.Value) -> ir.Value:
    """From a mask of two or three axes, or from each sequence's end and then perhaps each one's start."""
    shape, batch = known_shape(b, padding), known_shape(b, key)[0]
    if len(shape) in (2, 3):
        return b.Unsqueeze(b.Greater(padding, 0), axes=[1, 2] if len(shape) == 2 else [1])
    require(shape in ((batch,), (2 * batch,)), "the form of its mask is not known")
    keys = heads.places(b, size_of(b, key, 2))
    if shape == (batch,):
        return b.Less(keys, reshaped(b, padding, -1, 1, 1, 1))
    ends, starts = (reshaped(b, b.Gather(reshaped(b, padding, 2, -1), row), -1, 1, 1, 1) for row in (0, 1))
    return b.And(b.Less(keys, ends), b.Greater(keys, b.Sub(starts, 1)))


@lowering("com.microsoft::GroupQueryAttention")
def lower_group_query_attention(b: Builder, node: ir.Node) -> Replacement:
    """GroupQueryAttention writes the new keys and values after each sequence's past ones, and attends to them.

    The cache may be a longer buffer, and sequences may differ in length. It must not be quantised or a sliding window.
    """
    given = checked_inputs(node, 16, _GROUP_ATTRIBUTES, required=1)
    *projections, past_key, past_value, last_places, total, cos, sin, positions, score_bias, sink = given[:12]
    is_plain = not b.attribute(node, "sliding_window_cache") and given[12:14] == [None, None]
    require(is_plain and not b.attribute(node, "qk_output"), "its cache slides or is quantised, or it returns scores")
    require(last_places is not None and total is not None, "it lacks the lengths of its sequences")
    require((past_key is None) == (past_value is None), "it has only one of its two caches")
    query, key, value = _split_projections(b, node, *projections)
    query, key = _head_norm(b, node, query, given[14], "q"), _head_norm(b, node, key, given[15], "k")
    length, total = size_of(b, query, 2), reshaped(b, b.Cast(total, to=ir.DataType.INT64.value), 1)
    counts = b.Add(reshaped(b, last_places, -1, 1), 1)
    # A first prompt may be padded on the right, and then holds fewer tokens than it is long.
    pasts = b.Max(b.Sub(counts, heads.as_index(b, length)), 0)
    if b.attribute(node, "do_rotary"):
        require(cos is not None and sin is not None, "it lacks the tables for its rotation")
        rows = _table_rows(b, pasts, length, total, positions)
        cos, sin, is_interleaved = b.Gather(cos, rows), b.Gather(sin, rows), b.attribute(node, "rotary_interleaved")
        query, key = (heads.rotated(b, x, cos, sin, is_interleaved) for x in (query, key))
    if past_key is not None:
        sources = _cache_rows(b, past_key, key, pasts, total)
        key, value = _updated(b, past_key, key, sources), _updated(b, past_value, value, sources)
    mask = heads.AdditiveMask(b, query, key)
    if score_bias is not None:  # which is shorter than a buffer
        last = b.Sub(heads.as_index(b, size_of(b, score_bias, 3)), 1)
        mask.bias = b.Gather(score_bias, b.Min(heads.places(b, size_of(b, key, 2)), last), axis=3)
    if b.attribute(node, "causal", 1):
        window = b.attribute(node, "local_window_size", -1)
        mask.allow_band(reshaped(b, pasts, -1, 1, 1, 1), window - 1 if window > 0 else None, 0)
    mask.allow_first(counts)
    if sink is None and b.attribute(node, "smooth_softmax", 0) == 1:
        sink = b.constant([0], known_type(b, query))
    scores = heads.scores_of(b, query, key, b.attribute(node, "scale"), b.attribute(node, "softcap", 0)).capped
    if mask.bias is not None and sink is None and b.attribute(node, "local_window_size", -1) > 0:
        # The window of a padded query may hold no token.
        weights = heads.guarded_weights_of(b, scores, mask.bias, score_bias is None)
    else:
        weights = heads.weights_of(b, scores, mask.bias, sink)
    return used_results(b, node, heads.merge_heads(b, heads.grouped_product(b, weights, value)), key, value)


def _split_projections(
    b: Builder, node: ir.Node, query: ir.Value, key: ir.Value | None, value: ir.Value | None
) -> Sequence[ir.Value]:
    counts = [b.attribute(node, name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    require(all(counts) and (key is None) == (value is None), "it lacks its numbers of heads, or its values")
    if key is None or value is None:
        return split(b, heads.split_heads(b, query, sum(counts)), 1, counts)
    lengths = [known_shape(b, operand)[1] for operand in (query, key)]
    is_apart = lengths[1] == 0 or (lengths[0] != lengths[1] and all(isinstance(size, int) for size in lengths))
    require(not is_apart, "it has not as many new keys as queries")
    return [heads.split_heads(b, operand, count) for operand, count in zip((query, key, value), counts, strict=True)]


def _head_norm(b: Builder, node: ir.Node, x: ir.Value, weight: ir.Value | None, side: str) -> ir.Value:
    epsilon = b.attribute(node, f"{side}_norm_epsilon", b.attribute(node, "qk_norm_epsilon", 1e-6))
    return x if weight is None else normalized(b, "RMSNormalization", x, weight, None, epsilon)


def _table_rows(b: Builder, pasts: ir.Value, length: Size, total: ir.Value, given: ir.Value | None) -> ir.Value:
    """Each token's position. For a first prompt, the kernel reads only the first of those that it is given."""
    steps = heads.places(b, length)
    if given is None:
        return b.Add(pasts, steps)
    given = heads.as_index(b, given)
    first = b.Slice(given, starts=[0, 0], ends=[1, 1])
    return b.Where(b.Equal(total, size_vector(b, length)), b.Add(first, steps), given)


def _cache_rows(b: Builder, past: ir.Value, new: ir.Value, pasts: ir.Value, total: ir.Value) -> ir.Value:
    """For each place in the next cache, its source among all past rows, all new rows, and one row of zeros."""
    batch, groups, length, capacity = size_of(b, new, 0), size_of(b, new, 1), size_of(b, new, 2), size_of(b, past, 2)
    room = b.Max(size_vector(b, capacity), total)
    count = b.scalar(room)
    slots, lanes = heads.places(b, room if count is None else count), product_of(b, batch, groups)
    lane = reshaped(b, heads.places(b, lanes), batch, groups, 1)
    past_rows, new_rows = (heads.as_index(b, product_of(b, lanes, size)) for size in (capacity, length))
    step = b.Sub(slots, b.Unsqueeze(pasts, axes=[2]))
    from_past = b.Add(b.Mul(lane, heads.as_index(b, capacity)), slots)
    from_new = b.Add(b.Add(b.Mul(lane, heads.as_index(b, length)), past_rows), step)
    from_new = b.Where(b.Less(step, heads.as_index(b, length)), from_new, b.Add(past_rows, new_rows))
    return b.Where(b.Less(step, 0), from_past, from_new)


def _updated(b: Builder, past: ir.Value, new: ir.Value, sources: ir.Value) -> ir.Value:
    width, dtype = fixed_size(b, new, 3), known_type(b, new)
    require(known_type(b, past) == dtype, "its cache is quantised")
    rows = b.Concat(
        reshaped(b, past, -1, width), reshaped(b, new, -1, width), np.zeros((1, width), dtype.numpy()), axis=0
    )
    return b.Gather(rows, sources)
