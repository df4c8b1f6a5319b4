"""The com.microsoft ops that transformer optimisers and quantisers write."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.shapes import dims
from onnxkit.shapes.context import InferenceContext, infers, known, require
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.ops.elementwise import like_first_input
from onnxkit.shapes.ops.layers import cache_after

MICROSOFT = "com.microsoft"

infers("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "RotaryEmbedding", domain=MICROSOFT)(like_first_input)


@infers("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_normalization(context: InferenceContext) -> list[Fact]:
    result, statistic = Fact(context.dtype, context.input(0).shape), Fact(ir.DataType.FLOAT)
    return [result, statistic, statistic, result]


@infers("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_layer_normalization(context: InferenceContext) -> Fact:
    return Fact(context.input(2).dtype, (*context.shape(0), context.shape(2, min_rank=2)[1]))


@infers("FusedMatMul", domain=MICROSOFT)
def _fused_matmul(context: InferenceContext) -> Fact:
    left, right = context.shape(0, min_rank=2), context.shape(1, min_rank=2)
    require(not context.attribute("transBatchA") and not context.attribute("transBatchB"))
    rows = left[-1 if context.attribute("transA") else -2]
    columns = right[-2 if context.attribute("transB") else -1]
    return Fact(context.dtype, (*context.broadcast(left[:-2], right[:-2]), rows, columns))


@infers("MatMulNBits", domain=MICROSOFT)
def _matmul_n_bits(context: InferenceContext) -> Fact:
    return Fact(context.dtype, (*context.shape(0, min_rank=1)[:-1], known(context.attribute("N"))))


@infers("GatherBlockQuantized", domain=MICROSOFT)
def _gather_block_quantized(context: InferenceContext) -> Fact:
    """A table that is stored as bytes packs several elements into each along its last axis."""
    table = context.shape(0, min_rank=2)
    require(context.attribute("gather_axis", 0) == 0 and context.input(0).dtype is not None)
    packing = 8 // context.attribute("bits", 4) if context.dtype == ir.DataType.UINT8 else 1
    return Fact(context.input(2).dtype, (*context.shape(1), *table[1:-1], table[-1] * packing))


@infers("Attention", domain=MICROSOFT)
def _attention(context: InferenceContext) -> Fact:
    widths = context.attribute("qkv_hidden_sizes") or [dims.floor_divide(context.shape(1, min_rank=2)[1], 3)]
    return Fact(context.dtype, (*context.shape(0, min_rank=3)[:2], widths[-1]))


@infers("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(context: InferenceContext) -> list[Fact]:
    query, key, value = (context.shape(index, min_rank=3) for index in range(3))
    require(len(query) == 3 and len(key) == len(value) <= 4)
    result = Fact(context.dtype, (*query[:2], value[2] if len(value) == 3 else value[1] * value[3]))
    if not context.has(6) or context.has(8) or len(key) != 3:
        return [result]
    return [result, cache_after(context, 6, key[1]), cache_after(context, 7, key[1])]


@infers("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(context: InferenceContext) -> list[Fact]:
    batch, length, width = context.shape(0, min_rank=3)[:3]
    heads, groups = known(context.attribute("num_heads")), known(context.attribute("kv_num_heads"))
    head_size = dims.floor_divide(width, heads if context.has(1) else heads + 2 * groups)
    for index in (3, 4):
        if context.has(index) and len(context.input(index).shape or ()) == 4:
            for size, needed in zip(context.shape(index), (batch, groups, None, head_size), strict=True):
                context.demand(size, "equals", size if needed is None else needed)
    # The cache may be a buffer that is longer than its contents.
    caches = [
        Fact(
            context.input(3).dtype if context.has(3) else context.dtype,
            (batch, groups, context.unknown(2, output), head_size),
        )
        for output in range(1, min(3, len(context.node.outputs)))
    ]
    return [Fact(context.dtype, (batch, length, head_size * heads)), *caches]
