"""Matrix products, convolutions, pools, resizing and attention."""

from __future__ import annotations

import math

from onnxkit.graph import constants
from onnxkit.shapes import dims
from onnxkit.shapes.fact import Fact
from onnxkit.shapes.polynomial import Dim
from onnxkit.shapes.site import Site, infers, known, normalized_axes, require


@infers("MatMul")
def _matmul(site: Site) -> Fact:
    if site.input(0).shape is None or site.input(1).shape is None:
        return Fact(site.dtype)
    left, right = site.shape(0, min_rank=1), site.shape(1, min_rank=1)
    site.demand(left[-1], "equals", right[-2:][0])
    columns = right[-1:] if len(right) > 1 else ()
    return Fact(site.dtype, (*site.broadcast(left[:-2], right[:-2]), *left[-2:-1], *columns))


@infers("Einsum")
def _einsum(site: Site) -> Fact:
    terms, arrow, result = site.attribute("equation").replace(" ", "").partition("->")
    require(arrow and terms.count(",") + 1 == len(site.inputs))
    sizes: dict[str, dims.Shape] = {}
    for index, term in enumerate(terms.split(",")):
        shape, labels = site.shape(index), term.replace("...", ".")
        spare = len(shape) - len(labels.replace(".", ""))
        require(spare == 0 or (spare > 0 and labels.count(".") == 1))
        for label in labels:
            count = spare if label == "." else 1
            sizes[label], shape = site.broadcast(sizes.get(label, ()), shape[:count]), shape[count:]
    return Fact(site.dtype, tuple(size for label in result.replace("...", ".") for size in known(sizes.get(label))))


@infers("Gemm")
def _gemm(site: Site) -> Fact:
    left, right = site.shape(0), site.shape(1)
    require(len(left) == len(right) == 2)
    rows, inner = left[::-1] if site.attribute("transA") else left
    depth, columns = right[::-1] if site.attribute("transB") else right
    site.demand(inner, "equals", depth)
    return Fact(site.dtype, (rows, columns))


def _spans(site: Site, kernel: list[int]) -> list[tuple[int, int, int, int]]:
    """For each spatial axis: the dilated kernel's extent, the stride, and the padding on both sides."""
    count = len(kernel)
    strides, dilations = site.ints("strides", [1] * count), site.ints("dilations", [1] * count)
    pads = site.ints("pads", [0] * 2 * count)
    require(len(site.shape()) - 2 == len(strides) == len(dilations) == count and len(pads) == 2 * count)
    require(min(strides, default=1) > 0 and (site.attribute("auto_pad") == "NOTSET" or not any(pads)))
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    return list(zip(extents, strides, pads[:count], pads[count:], strict=True))


def _window_counts(site: Site, kernel: list[int]) -> list[Dim]:
    counts: list[Dim] = []
    is_pool, is_same = site.node.op_type != "Conv", site.attribute("auto_pad").startswith("SAME")
    for axis, (extent, stride, before, after) in enumerate(_spans(site, kernel), start=2):
        size = site.shape()[axis]
        room = size + before + after - extent
        if is_same:
            is_dilated_pool = is_pool and extent != kernel[axis - 2]
            counts.append(site.unknown(axis) if is_dilated_pool else dims.ceil_divide(size, stride))
            continue
        site.demand(room, "is at least", 0)
        if not is_pool:
            site.facts.note_nonnegative(site.node, room)
        if site.attribute("ceil_mode"):
            # A window that would start in the far padding is dropped.
            count = dims.minimum(dims.ceil_divide(room, stride) + 1, dims.ceil_divide(size + before, stride))
        else:
            count = dims.floor_divide(room, stride) + 1
        # A Conv fails when its kernel does not fit. A pool rounds towards zero instead.
        if is_pool and not dims.at_least(room, 0):
            overhang = dims.floor_divide(dims.maximum(-room, 0), stride)
            plain = dims.floor_divide(dims.maximum(room, 0), stride) + 1 - overhang
            count = site.unknown(axis) if site.attribute("ceil_mode") else plain
        counts.append(count)
    return counts


@infers("Conv")
def _conv(site: Site) -> Fact:
    shape, weight = site.shape(0, min_rank=3), site.shape(1, min_rank=3)
    site.demand(shape[1], "equals", weight[1] * site.attribute("group"))
    return Fact(site.dtype, (shape[0], weight[0], *_window_counts(site, known(dims.static(weight[2:])))))


@infers("MaxPool", "AveragePool", "LpPool")
def _pool(site: Site) -> Fact:
    return Fact(site.dtype, (*site.shape(0, min_rank=3)[:2], *_window_counts(site, site.ints("kernel_shape"))))


@infers("ConvTranspose")
def _conv_transpose(site: Site) -> Fact:
    shape, weight = site.shape(0, min_rank=3), site.shape(1, min_rank=3)
    front = shape[0], weight[1] * site.attribute("group")
    if site.attribute("output_shape") or site.attribute("auto_pad") != "NOTSET":
        return Fact(site.dtype, (*front, *site.unknown_shape(len(shape))[2:]))
    spans = _spans(site, known(dims.static(weight[2:])))
    extras = site.ints("output_padding", [0] * len(spans))
    require(len(extras) == len(spans))
    sizes = [
        (size - 1) * stride + extra + extent - before - after
        for size, extra, (extent, stride, before, after) in zip(shape[2:], extras, spans, strict=True)
    ]
    return Fact(site.dtype, (*front, *sizes))


@infers("Resize")
def _resize(site: Site) -> Fact:
    shape = list(site.shape())
    axes = normalized_axes(site.ints("axes", range(len(shape))), len(shape))
    require(site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch")
    if sizes := site.sizes("sizes", ()):
        require(len(sizes) == len(axes))
        for axis, size in zip(axes, sizes, strict=True):
            shape[axis] = size if dims.at_least(size, 0) else site.unknown(axis)
        return Fact(site.dtype, tuple(shape))
    scales = known(constants.tensor_of(known(site.facts.input_named(site.node, "scales")))).numpy().ravel().tolist()
    require(len(scales) == len(axes) and site.attribute("coordinate_transformation_mode") != "tf_crop_and_resize")
    for axis, scale in zip(axes, scales, strict=True):
        # The product is taken in float32, so only a small whole factor or a halving is sure to be exact.
        is_exact = 0 < scale <= 64 and (scale.is_integer() or math.log2(scale).is_integer())
        numerator, denominator = scale.as_integer_ratio() if is_exact else (0, 0)
        shape[axis] = dims.floor_divide(shape[axis] * numerator, denominator) if is_exact else site.unknown(axis)
    return Fact(site.dtype, tuple(shape))


@infers("Attention")
def _attention(site: Site) -> list[Fact]:
    query, key, value = (site.shape(index, min_rank=3) for index in range(3))
    if len(query) == 3:
        heads, groups = known(site.attribute("q_num_heads")), known(site.attribute("kv_num_heads"))
        key, value = ((shape[0], groups, shape[1], dims.floor_divide(shape[2], groups)) for shape in (key, value))
        result = Fact(site.dtype, (*query[:2], value[3] * heads))
    else:
        result = Fact(site.dtype, (*query[:3], value[-1]))
    if not site.has(4):
        return [result]
    return [result, *(cache_after(site, past, key[-2]) for past in (4, 5))]


def cache_after(site: Site, past: int, added: Dim) -> Fact:
    """A key or value cache, given as input `past`, once `added` positions are appended."""
    batch, heads, length, *width = site.shape(past, min_rank=4)
    return Fact(site.input(past).dtype, (batch, heads, length + added, *width))
