"""The ops that only cut, join, repeat or rearrange, as one another."""

from __future__ import annotations

import math
from functools import reduce

import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.cutting import (
    LARGEST_TABLE,
    MOST_PARTS,
    as_scalar,
    constant_like,
    difference_of,
    filled,
    grouped,
    joined,
    known_axis,
    moved,
    padded,
    quotient_of,
    sizes_argument,
    sliced,
    sum_of,
    viewed,
)
from onnxkit.rules.lowering.offsets import wrapped
from onnxkit.rules.lowering.sizes import Size, known_shape, product_of, size_of, size_vector, sizes_of
from onnxkit.shapes import dims


def _slice_bounds(b: Builder, node: ir.Node) -> list[tuple[int, Size, Size, int]] | None:
    """The axis, start, end and step of each cut, if the axes and the steps are constant."""
    starts, ends = sizes_argument(b, node, "starts"), sizes_argument(b, node, "ends")
    axes = b.axes(node, len(known_shape(b, first(node))), range(len(starts)))
    steps = dims.static(b.sizes(node, "steps", [1] * len(starts)))
    if axes is None or steps is None:
        return None
    if any(step < 0 and end in (2**31 - 1, 2**63 - 1) for end, step in zip(ends, steps, strict=True)):
        raise UnbuildableError("runtimes disagree on a step backwards to the largest integer")
    return list(zip(axes, starts, ends, steps, strict=True))


@lowering("Slice")
def lower_slice_by_axis(b: Builder, node: ir.Node) -> Replacement:
    """A Slice is one Slice for each axis, with int64 bounds and the axis counted from the front."""
    if (bounds := _slice_bounds(b, node)) is None:
        return b.decline("its axes or steps are not constant")
    return b.if_legal(lambda: reduce(lambda part, cut: sliced(b, part, *cut), bounds, first(node)))


@lowering("Slice")
def lower_slice_to_gather(b: Builder, node: ir.Node) -> Replacement:
    """A Slice with constant axes and steps is a Gather on each axis."""
    if (bounds := _slice_bounds(b, node)) is None:
        return b.decline("its axes or steps are not constant")
    result = first(node)
    for axis, start, end, step in bounds:
        result = b.Gather(result, _slice_places(b, size_of(b, result, axis), start, end, step), axis=axis)
    return result


def _slice_places(b: Builder, size: Size, start: Size, end: Size, step: int) -> ir.Value:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        taken = range(size)[max(start, -size) : end : step]  # unlike Python, ONNX clamps a start to the first element
        if len(taken) > LARGEST_TABLE:
            raise UnbuildableError("the table of its places would be too large")
        return b.constant(taken, ir.DataType.INT64)
    last = as_scalar(b, size if step > 0 else sum_of(b, size, -1))

    def clamped(bound: Size, least: int) -> ir.Value:
        if isinstance(bound, int):  # a bound near int64's limit would overflow in engines that narrow it
            bound = max(-dims.LARGEST_SIZE, min(bound, dims.LARGEST_SIZE))
            place = as_scalar(b, sum_of(b, size, bound) if bound < 0 else bound)
        else:
            place = wrapped(b, as_scalar(b, bound), size)
        return b.Min(b.Max(place, least), last)

    return b.Range(clamped(start, 0), clamped(end, 0 if step > 0 else -1), step)


@lowering("Split")
def lower_split(b: Builder, node: ir.Node) -> Replacement:
    """Split is a Slice for each part."""
    x, count = first(node), len(node.outputs)
    axis = known_axis(b, node, len(known_shape(b, x)))
    if b.input(node, "split") is not None or "split" in b.attributes(node):
        lengths = sizes_argument(b, node, "split")
    else:
        lengths = [quotient_of(b, sum_of(b, size_of(b, x, axis), count - 1), count)] * count
    start: Size = 0
    parts = []
    for length in lengths:
        end = sum_of(b, start, length)
        parts.append(sliced(b, x, axis, start, end))
        start = end
    return parts


@lowering("Concat")
def lower_concat_to_pairs(b: Builder, node: ir.Node) -> Replacement:
    """A Concat is Concats of two parts, on an axis that is counted from the front."""
    parts = inputs(node)
    axis = known_axis(b, node, len(known_shape(b, parts[0])))

    def paired(run: list[ir.Value]) -> ir.Value:
        half = len(run) // 2
        return b.Concat(paired(run[:half]), paired(run[half:]), axis=axis) if half else run[0]

    return b.if_legal(lambda: paired(parts))


@lowering("Concat")
def lower_concat_to_sum(b: Builder, node: ir.Node) -> Replacement:
    """A Concat of numbers is the sum of its parts, each padded with zeros to the whole length."""
    parts = inputs(node)
    axis = known_axis(b, node, len(known_shape(b, parts[0])))
    lengths = [size_of(b, part, axis) for part in parts]
    terms = [
        padded(b, part, {axis: (sum_of(b, *lengths[:place]), sum_of(b, *lengths[place + 1 :]))})
        for place, part in enumerate(parts)
    ]
    return reduce(b.Add, terms)


@lowering("Tile")
def lower_tile_to_concat(b: Builder, node: ir.Node) -> Replacement:
    """A Tile with at most 64 constant repeats on each axis is a Concat of copies."""
    repeats, result = dims.static(b.sizes(node, "repeats")), first(node)
    if repeats is None or not all(0 < count <= MOST_PARTS for count in repeats):
        return None
    for axis, count in enumerate(repeats):
        result = joined(b, [result] * count, axis)
    return result


@lowering("Tile")
def lower_tile_to_expand(b: Builder, node: ir.Node) -> Replacement:
    """Tile expands a new axis before each one that it repeats, and merges the two."""
    result = first(node)
    sizes = sizes_of(b, result)
    for axis, count in enumerate(sizes_argument(b, node, "repeats")):
        if count != 1:
            result = filled(b, grouped(b, result, sizes[:axis], [], sizes[axis:]), 1, count, 1)
            sizes[axis] = product_of(b, sizes[axis], count)
    return viewed(b, result, *sizes)


@lowering("Expand")
def lower_expand_to_tile(b: Builder, node: ir.Node) -> Replacement:
    """An Expand is a Tile, where it is known which axes have size 1."""
    x, target = first(node), sizes_argument(b, node, "shape")
    shape, result_shape = known_shape(b, x), known_shape(b, node.outputs[0])
    added = len(result_shape) - len(shape)
    target = [*[1] * (len(result_shape) - len(target)), *target]
    repeats: list[Size] = []
    for size, result_size, wanted in zip((*[1] * added, *shape), result_shape, target, strict=True):
        if size not in (1, result_size):
            return b.decline("an axis may or may not have size 1")
        repeats.append(wanted if size == 1 else 1)
    lifted, counts = b.Unsqueeze(x, axes=range(added)) if added else x, size_vector(b, *repeats)
    return b.if_legal(lambda: b.Tile(lifted, counts))


@lowering("Expand")
def lower_expand_to_product(b: Builder, node: ir.Node) -> Replacement:
    """An Expand of numbers is a product with ones, along one axis at a time where the sizes are fixed."""
    result, target = first(node), dims.static(b.sizes(node, "shape"))
    one = constant_like(b, [1], result)
    if target is None or math.prod(target) == 0:
        return b.Mul(result, b.ConstantOfShape(inputs(node)[1], value=b.array(one)))
    for axis, size in enumerate(target):
        if size > 1 or axis == 0:
            ones = constant_like(b, [1] * size, result)
            result = b.Mul(result, viewed(b, ones, size, *[1] * (len(target) - axis - 1)))
    return result


@lowering("Flatten", "Squeeze", "Unsqueeze")
def lower_view_to_reshape(b: Builder, node: ir.Node) -> Replacement:
    """Flatten, and Squeeze and Unsqueeze on known axes, are Reshapes."""
    x = first(node)
    if (fixed := dims.static(b.shape(node.outputs[0]))) is not None:
        return viewed(b, x, *fixed)
    sizes = sizes_of(b, x)
    if node.op_type == "Flatten":
        axis = b.attribute(node, "axis")
        return grouped(b, x, sizes[:axis], sizes[axis:])
    if not (axes := b.axes(node, len(sizes) if node.op_type == "Squeeze" else b.rank(node.outputs[0]))):
        return b.decline("its axes are not constant")
    if node.op_type == "Squeeze":
        return viewed(b, x, *(size for axis, size in enumerate(sizes) if axis not in axes))
    for axis in sorted(axes):
        sizes.insert(axis, 1)
    return viewed(b, x, *sizes)


def _channels_swapped(b: Builder, image: ir.Value, outer: Size, inner: Size) -> ir.Value:
    """The channels, seen as a matrix of `outer` rows, are transposed."""
    batch, channels, *plane = sizes_of(b, image)
    swapped = moved(b, grouped(b, image, [batch], [outer], [inner], plane), 1, 2)
    return viewed(b, swapped, batch, channels, *plane)


@lowering("DepthToSpace")
def lower_depth_to_space(b: Builder, node: ir.Node) -> Replacement:
    """DepthToSpace is Reshapes and Transposes of at most five axes."""
    x, block = first(node), b.attribute(node, "blocksize")
    batch, depth, height, width = sizes_of(b, x)
    channels = quotient_of(b, depth, block * block)
    if b.attribute(node, "mode", "DCR") == "DCR":
        x = _channels_swapped(b, x, block * block, channels)
    blocks = b.Transpose(
        viewed(b, x, product_of(b, batch, channels), block, block, height, width), perm=[0, 3, 1, 4, 2]
    )
    return grouped(b, blocks, [batch], [channels], [height, block], [width, block])


@lowering("SpaceToDepth")
def lower_space_to_depth(b: Builder, node: ir.Node) -> Replacement:
    """SpaceToDepth is Reshapes and Transposes of at most five axes."""
    x, block = first(node), b.attribute(node, "blocksize")
    batch, channels, height, width = sizes_of(b, x)
    rows, columns = quotient_of(b, height, block), quotient_of(b, width, block)
    blocks = b.Transpose(
        viewed(b, x, product_of(b, batch, channels), rows, block, columns, block), perm=[0, 2, 4, 1, 3]
    )
    result = grouped(b, blocks, [batch], [channels, block, block], [rows], [columns])
    is_channel_major = b.attribute(node, "mode", "DCR") == "CRD"
    return result if is_channel_major else _channels_swapped(b, result, channels, block * block)


@lowering("CenterCropPad")
def lower_center_crop_pad(b: Builder, node: ir.Node) -> Replacement:
    """CenterCropPad is a Pad, whose widths are negative where it crops."""
    x = first(node)
    rank, widths = len(known_shape(b, x)), {}
    for axis, wanted in zip(b.axes(node, rank, range(rank)) or (), sizes_argument(b, node, "shape"), strict=True):
        change = difference_of(b, wanted, size_of(b, x, axis))
        before = quotient_of(b, change, 2)
        widths[axis] = before, difference_of(b, change, before)
    return padded(b, x, widths)
