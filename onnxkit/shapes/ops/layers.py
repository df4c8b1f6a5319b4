"""Matrix products, convolutions, pools, resizing and attention."""

from __future__ import annotations

import math

import numpy as np

from onnxkit.graph import constants
from onnxkit.shapes import dims, rounded
from onnxkit.shapes.context import InferenceContext, UnknownError, infers, known, normalized_axes, require
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.polynomial import Dim


@infers("MatMul")
def _matmul(context: InferenceContext) -> Fact:
    if context.input(0).shape is None or context.input(1).shape is None:
        return Fact(context.dtype)
    left, right = context.shape(0, min_rank=1), context.shape(1, min_rank=1)
    context.demand(left[-1], "equals", right[-2:][0])
    columns = right[-1:] if len(right) > 1 else ()
    return Fact(context.dtype, (*context.broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns))


@infers("Einsum")
def _einsum(context: InferenceContext) -> Fact:
    terms, arrow, result = context.attribute("equation").replace(" ", "").partition("->")
    require(arrow and terms.count(",") + 1 == len(context.inputs))
    sizes: dict[str, dims.Shape] = {}
    for index, term in enumerate(terms.split(",")):
        shape = context.shape(index)
        labels = term.replace("...", ".")
        spare = len(shape) - len(labels.replace(".", ""))
        require(spare == 0 or (spare > 0 and labels.count(".") == 1))
        for label in labels:
            count = spare if label == "." else 1
            sizes[label], shape = context.broadcast(sizes.get(label, ()), shape[:count]), shape[count:]
    return Fact(context.dtype, tuple(size for label in result.replace("...", ".") for size in known(sizes.get(label))))


@infers("Gemm")
def _gemm(context: InferenceContext) -> Fact:
    left, right = context.shape(0), context.shape(1)
    require(len(left) == len(right) == 2)
    rows, inner = left[::-1] if context.attribute("transA") else left
    depth, columns = right[::-1] if context.attribute("transB") else right
    context.demand(inner, "equals", depth)
    return Fact(context.dtype, (rows, columns))


def _spans(context: InferenceContext, kernel: list[int]) -> list[tuple[int, int, int, int]]:
    """For each spatial axis: the dilated kernel's extent, the stride, and the padding on both sides."""
    count = len(kernel)
    strides = context.ints("strides", [1] * count)
    dilations = context.ints("dilations", [1] * count)
    pads = context.ints("pads", [0] * 2 * count)
    require(len(context.shape()) - 2 == len(strides) == len(dilations) == count and len(pads) == 2 * count)
    require(min(strides, default=1) > 0 and (context.attribute("auto_pad") == "NOTSET" or not any(pads)))
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    return list(zip(extents, strides, pads[:count], pads[count:], strict=True))


def _window_counts(context: InferenceContext, kernel: list[int]) -> list[Dim]:
    counts: list[Dim] = []
    is_pool = context.node.op_type != "Conv"
    is_same = context.attribute("auto_pad").startswith("SAME")
    for axis, (extent, stride, before, after) in enumerate(_spans(context, kernel), start=2):
        size = context.shape()[axis]
        room = size + before + after - extent
        if is_same:
            is_dilated_pool = is_pool and extent != kernel[axis - 2]
            counts.append(context.unknown(axis) if is_dilated_pool else dims.ceil_divide(size, stride))
            continue
        context.demand(room, "is at least", 0)
        if not is_pool:
            context.facts.note_nonnegative(context.node, room)
        if context.attribute("ceil_mode"):
            # A window that would start in the far padding is dropped.
            count = dims.minimum(dims.ceil_divide(room, stride) + 1, dims.ceil_divide(size + before, stride))
        else:
            count = dims.floor_divide(room, stride) + 1
        # A Conv fails when its kernel does not fit. A pool rounds towards zero instead.
        if is_pool and not dims.at_least(room, 0):
            overhang = dims.floor_divide(dims.maximum(-room, 0), stride)
            plain = dims.floor_divide(dims.maximum(room, 0), stride) + 1 - overhang
            count = context.unknown(axis) if context.attribute("ceil_mode") else plain
        counts.append(count)
    return counts


@infers("Conv")
def _conv(context: InferenceContext) -> Fact:
    shape, weight = context.shape(0, min_rank=3), context.shape(1, min_rank=3)
    context.demand(shape[1], "equals", weight[1] * context.attribute("group"))
    return Fact(context.dtype, (shape[0], weight[0], *_window_counts(context, known(dims.static(weight[2:])))))


@infers("MaxPool", "AveragePool", "LpPool")
def _pool(context: InferenceContext) -> Fact:
    return Fact(
        context.dtype, (*context.shape(0, min_rank=3)[:2], *_window_counts(context, context.ints("kernel_shape")))
    )


@infers("ConvTranspose")
def _conv_transpose(context: InferenceContext) -> Fact:
    shape, weight = context.shape(0, min_rank=3), context.shape(1, min_rank=3)
    front = shape[0], weight[1] * context.attribute("group")
    if context.attribute("output_shape") or context.attribute("auto_pad") != "NOTSET":
        return Fact(context.dtype, (*front, *context.unknown_shape(len(shape))[2:]))
    spans = _spans(context, known(dims.static(weight[2:])))
    extras = context.ints("output_padding", [0] * len(spans))
    require(len(extras) == len(spans))
    sizes = [
        (size - 1) * stride + extra + extent - before - after
        for size, extra, (extent, stride, before, after) in zip(shape[2:], extras, spans, strict=True)
    ]
    return Fact(context.dtype, (*front, *sizes))


@infers("Resize")
def _resize(context: InferenceContext) -> Fact:
    shape = list(context.shape())
    axes = normalized_axes(context.ints("axes", range(len(shape))), len(shape))
    require(context.attribute("keep_aspect_ratio_policy", "stretch") == "stretch")
    if sizes := context.sizes("sizes", ()):
        require(len(sizes) == len(axes))
        for axis, size in zip(axes, sizes, strict=True):
            shape[axis] = size if dims.at_least(size, 0) else context.unknown(axis)
        return Fact(context.dtype, tuple(shape))
    scales = (
        known(constants.tensor_of(known(context.facts.input_named(context.node, "scales")))).numpy().ravel().tolist()
    )
    require(len(scales) == len(axes) and context.attribute("coordinate_transformation_mode") != "tf_crop_and_resize")
    for axis, scale in zip(axes, scales, strict=True):
        try:
            shape[axis] = _scaled(shape[axis], scale)
        except UnknownError:
            shape[axis] = context.unknown(axis)
    return Fact(context.dtype, tuple(shape))


def _scaled(size: Dim, scale: float) -> Dim:
    """The product is taken in float32, so only a small whole factor or a halving is exact at any size."""
    if 0 < scale <= 64 and (scale.is_integer() or math.log2(scale).is_integer()):
        numerator, denominator = scale.as_integer_ratio()
        return dims.floor_divide(size * numerator, denominator)
    scaled = rounded.fitted(size, lambda sizes: sizes.astype(np.float32) * np.float32(scale))
    require(not isinstance(size, int) or scaled == int(size * scale))  # onnx itself takes it in float64
    return scaled


@infers("Attention")
def _attention(context: InferenceContext) -> list[Fact]:
    query, key, value = (context.shape(index, min_rank=3) for index in range(3))
    if len(query) == 3:
        heads = known(context.attribute("q_num_heads"))
        groups = known(context.attribute("kv_num_heads"))
        key, value = ((shape[0], groups, shape[1], dims.floor_divide(shape[2], groups)) for shape in (key, value))
        result = Fact(context.dtype, (*query[:2], value[3] * heads))
    else:
        result = Fact(context.dtype, (*query[:3], value[-1]))
    if not context.has(4):
        return [result]
    return [result, *(cache_after(context, past, key[-2]) for past in (4, 5))]


def cache_after(context: InferenceContext, past: int, added: Dim) -> Fact:
    """A key or value cache, given as input `past`, once `added` positions are appended."""
    batch, heads, length, *width = context.shape(past, min_rank=4)
    return Fact(context.input(past).dtype, (batch, heads, length + added, *width))
