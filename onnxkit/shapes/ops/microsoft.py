"""The com.microsoft ops that transformer optimisers and quantisers write."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.shapes import dims
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.ops.elementwise import like_first_input
from onnxkit.shapes.ops.layers import cache_after
from onnxkit.shapes.site import Site, infers, known, require

MICROSOFT = "com.microsoft"

infers("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "RotaryEmbedding", domain=MICROSOFT)(like_first_input)


@infers("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_normalization(site: Site) -> list[Fact]:
    result, statistic = Fact(site.dtype, site.input(0).shape), Fact(ir.DataType.FLOAT)
    return [result, statistic, statistic, result]


@infers("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_layer_normalization(site: Site) -> Fact:
    return Fact(site.input(2).dtype, (*site.shape(0), site.shape(2, min_rank=2)[1]))


@infers("FusedMatMul", domain=MICROSOFT)
def _fused_matmul(site: Site) -> Fact:
    left, right = site.shape(0, min_rank=2), site.shape(1, min_rank=2)
    require(not site.attribute("transBatchA") and not site.attribute("transBatchB"))
    rows, columns = left[-1 if site.attribute("transA") else -2], right[-2 if site.attribute("transB") else -1]
    return Fact(site.dtype, (*site.broadcast(left[:-2], right[:-2]), rows, columns))


@infers("MatMulNBits", domain=MICROSOFT)
def _matmul_n_bits(site: Site) -> Fact:
    return Fact(site.dtype, (*site.shape(0, min_rank=1)[:-1], known(site.attribute("N"))))


@infers("Attention", domain=MICROSOFT)
def _attention(site: Site) -> Fact:
    widths = site.attribute("qkv_hidden_sizes") or [dims.floor_divide(site.shape(1, min_rank=2)[1], 3)]
    return Fact(site.dtype, (*site.shape(0, min_rank=3)[:2], widths[-1]))


@infers("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(site: Site) -> list[Fact]:
    query, key, value = (site.shape(index, min_rank=3) for index in range(3))
    require(len(query) == 3 and len(key) == len(value) <= 4)
    result = Fact(site.dtype, (*query[:2], value[2] if len(value) == 3 else value[1] * value[3]))
    if not site.has(6) or site.has(8) or len(key) != 3:
        return [result]
    return [result, cache_after(site, 6, key[1]), cache_after(site, 7, key[1])]


@infers("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(site: Site) -> list[Fact]:
    batch, length, width = site.shape(0, min_rank=3)[:3]
    heads, groups = known(site.attribute("num_heads")), known(site.attribute("kv_num_heads"))
    head_size = dims.floor_divide(width, heads if site.has(1) else heads + 2 * groups)
    # The cache may be a buffer that is longer than its contents.
    caches = [
        Fact(site.input(3).dtype if site.has(3) else site.dtype, (batch, groups, site.unknown(2, output), head_size))
        for output in range(1, min(3, len(site.node.outputs)))
    ]
    return [Fact(site.dtype, (batch, length, head_size * heads)), *caches]
