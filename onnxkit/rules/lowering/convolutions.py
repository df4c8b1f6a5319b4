"""Convolutions in plainer forms, or as matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs
from onnxkit.graph import tensors
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.cutting import (
    LARGEST_TABLE,
    MOST_PARTS,
    TO_THE_END,
    constant_like,
    grouped,
    joined,
    moved,
    padded,
    quotient_of,
    sizes_argument,
    sliced,
    sum_of,
    viewed,
)
from onnxkit.rules.lowering.sizes import fixed_size, known_shape, product_of, size_of, sizes_of
from onnxkit.rules.lowering.sweeps import Sweep, kernel_of, spatial_widths, spelled, stated_sweeps, sweeps_of, taps
from onnxkit.shapes import dims


def _transposed_sweeps(b: Builder, node: ir.Node) -> list[Sweep]:
    """Of a ConvTranspose. Their padding is what is cropped from the full result, and is negative where that grows."""
    sweeps = stated_sweeps(b, node, kernel_of(b, node))
    extras = b.attribute(node, "output_padding") or [0] * len(sweeps)
    wanted, auto_pad = (b.attribute(node, "output_shape") or [])[-len(sweeps) :], b.attribute(node, "auto_pad")
    for place, (sweep, extra) in enumerate(zip(sweeps, extras, strict=True)):
        if wanted or auto_pad.startswith("SAME"):
            total = sweep.extent + extra - sweep.stride
            if wanted:
                total += fixed_size(b, first(node), place + 2) * sweep.stride - wanted[place]
            elif total < 0:
                raise UnbuildableError("runtimes disagree on what auto_pad means for this kernel")
            before = max(0, total // 2 if auto_pad == "SAME_UPPER" else total - total // 2)
            sweep = replace(sweep, before=before, after=total - before)
        sweeps[place] = replace(sweep, after=sweep.after - extra)
    return sweeps


def _sweeps(b: Builder, node: ir.Node) -> list[Sweep]:
    return sweeps_of(b, node) if node.op_type == "Conv" else _transposed_sweeps(b, node)


def _like(b: Builder, node: ir.Node, operands: Sequence[ir.Value], sweeps: Sequence[Sweep], **changes: Any) -> ir.Value:
    """The same op with other sweeps. A ConvTranspose grows by `output_padding`."""
    extras = [max(0, -sweep.after) for sweep in sweeps]
    if any(extra >= sweep.stride for extra, sweep in zip(extras, sweeps, strict=True)):
        raise UnbuildableError("its result is longer than its strides allow")
    stated = spelled([replace(sweep, after=max(0, sweep.after)) for sweep in sweeps])
    return b.like(
        node, *operands, **stated, output_shape=None, output_padding=extras if any(extras) else None, **changes
    )


def _with_bias(b: Builder, node: ir.Node, result: ir.Value) -> ir.Value:
    if (bias := b.input(node, "B")) is None:
        return result
    return b.Add(result, viewed(b, bias, size_of(b, bias, 0), *[1] * len(kernel_of(b, node))))


@lowering("Conv", "ConvTranspose")
def lower_conv_to_plain(b: Builder, node: ir.Node) -> Replacement:
    """A convolution states its kernel and its padding, and one along a line convolves an image of one row."""
    (x, weight, *bias), sweeps = inputs(node), _sweeps(b, node)
    if (plain := b.if_legal(lambda: _like(b, node, inputs(node), sweeps))) is not None or len(sweeps) > 1:
        return plain
    outer, inner, length = sizes_of(b, weight)
    operands = [b.Unsqueeze(x, axes=[2]), viewed(b, weight, outer, inner, 1, length), *bias]
    return b.Squeeze(_like(b, node, operands, [Sweep(), *sweeps]), axes=[2])


@lowering("Conv", "ConvTranspose")
def lower_conv_bias(b: Builder, node: ir.Node) -> Replacement:
    """A convolution's variable bias is an Add after it."""
    x, weight, *bias = inputs(node)
    if not bias or b.tensor(bias[0]) is not None:
        return None
    return _with_bias(b, node, b.like(node, x, weight))


@lowering("Conv", "ConvTranspose")
def lower_conv_padding(b: Builder, node: ir.Node) -> Replacement:
    """A Conv's padding is a Pad before it, and a ConvTranspose's is a crop after it."""
    (x, weight, *bias), sweeps = inputs(node), _sweeps(b, node)
    if not any(any(sweep.widths) for sweep in sweeps):
        return None
    unpadded = [sweep.unpadded() for sweep in sweeps]
    if node.op_type == "Conv":
        bare = padded(b, x, spatial_widths(sweeps))
        return b.if_legal(lambda: _like(b, node, [bare, weight, *bias], unpadded))
    if (full := b.if_legal(lambda: _like(b, node, [x, weight], unpadded))) is None:
        return None
    widths = {axis: (-before, -after) for axis, (before, after) in spatial_widths(sweeps).items()}
    return _with_bias(b, node, padded(b, full, widths))


@lowering("Conv")
def lower_conv_of_volume(b: Builder, node: ir.Node) -> Replacement:
    """A Conv of a volume convolves an image for each depth, whose channels are the planes that the kernel meets."""
    (x, weight, *bias), sweeps = inputs(node), sweeps_of(b, node)
    if len(sweeps) != 3 or sweeps[0].kernel > MOST_PARTS:
        return None
    batch, channels, _, *plane = sizes_of(b, x)
    planes = taps(b, padded(b, x, {2: sweeps[0].widths}), 2, sweeps[0])
    depth = size_of(b, planes[0], 2)
    stacked = joined(b, [grouped(b, part, [batch], [channels], [], [depth], plane) for part in planes], 2)
    images = grouped(b, moved(b, stacked, 3, 1), [batch, depth], [channels, len(planes)], plane[:1], plane[1:])
    outer, inner, *kernel = sizes_of(b, weight)
    flat_weight = viewed(b, weight, outer, product_of(b, inner, kernel[0]), *kernel[1:])
    result = _like(b, node, [images, flat_weight, *bias], sweeps[1:])
    return moved(b, viewed(b, result, batch, depth, *sizes_of(b, result)[1:]), 1, 2)


@lowering("ConvTranspose")
def lower_conv_transpose(b: Builder, node: ir.Node) -> Replacement:
    """ConvTranspose is a Conv with the mirrored kernel, over the input with zeros between its elements."""
    (x, weight, *bias), sweeps = inputs(node), _transposed_sweeps(b, node)
    sizes, group = sizes_of(b, x), b.attribute(node, "group")
    for axis, sweep in enumerate(sweeps, start=2):
        if sweep.stride > 1:
            spread = grouped(b, x, sizes[:axis], [sizes[axis]], [], sizes[axis + 1 :])
            x = padded(b, spread, {2: (0, sweep.stride - 1)})
            sizes[axis] = product_of(b, sizes[axis], sweep.stride)
    x, plain = viewed(b, x, *sizes), []
    for axis, sweep in enumerate(sweeps, start=2):
        before, after = sweep.extent - 1 - sweep.before, sweep.extent - sweep.stride - sweep.after
        plain.append(replace(sweep, stride=1, before=max(before, 0), after=max(after, 0)))
        x = sliced(b, x, axis, max(-before, 0), after if after < 0 else TO_THE_END)
    result: ir.Value = b.Conv(x, _mirrored(b, weight, group), *bias, **spelled(plain), group=group)
    return result


def _mirrored(b: Builder, weight: ir.Value, group: int) -> ir.Value:
    """A ConvTranspose's weight, laid out for a Conv."""
    sources, results, *kernel = (fixed_size(b, weight, axis) for axis in range(len(known_shape(b, weight))))
    blocks = (group, sources // group, results, math.prod(kernel))
    shape = (group * results, sources // group, *kernel)
    if (tensor := b.tensor(weight)) is None:
        flipped = sliced(b, moved(b, viewed(b, weight, *blocks), 1, 2), 3, -1, -TO_THE_END, -1)
        return viewed(b, flipped, *shape)

    def mirror(array: Array) -> Array:
        return array.reshape(blocks).swapaxes(1, 2)[..., ::-1]

    return b.constant(tensors.derived(mirror, [tensor], tensor.dtype, shape))


@lowering("Conv")
def lower_conv_groups(b: Builder, node: ir.Node) -> Replacement:
    """A Conv of at most 64 groups is a Conv for each, and a Concat."""
    if not 1 < (group := b.attribute(node, "group")) <= MOST_PARTS:
        return None

    def part(value: ir.Value, axis: int, index: int) -> ir.Value:
        length = fixed_size(b, value, axis) // group
        if axis or (tensor := b.tensor(value)) is None:
            return sliced(b, value, axis, index * length, (index + 1) * length)
        shape = (length, *tensors.shape_of(tensor)[1:])
        return b.constant(tensors.derived(lambda array: np.split(array, group)[index], [tensor], tensor.dtype, shape))

    x, *weights = inputs(node)
    operands = [[part(x, 1, index), *(part(weight, 0, index) for weight in weights)] for index in range(group)]
    return b.if_legal(lambda: b.Concat(*(b.like(node, *each, group=1) for each in operands), axis=1))


@lowering("Conv")
def lower_conv_to_product(b: Builder, node: ir.Node) -> Replacement:
    """A Conv with at most 64 elements in its kernel is a MatMul of its weight with the slices that they meet."""
    (x, weight, *_), sweeps = inputs(node), sweeps_of(b, node)
    if math.prod(sweep.kernel for sweep in sweeps) > MOST_PARTS:
        return b.decline(f"its kernel has more than {MOST_PARTS} elements")
    parts, group = [padded(b, x, spatial_widths(sweeps))], b.attribute(node, "group")
    for axis, sweep in enumerate(sweeps, start=2):
        parts = [tap for part in parts for tap in taps(b, part, axis, sweep)]
    batch, channels, *plane = sizes_of(b, parts[0])
    results, depth = fixed_size(b, weight, 0), fixed_size(b, weight, 1) * len(parts)
    columns = joined(b, [grouped(b, part, [batch], [channels], [], plane) for part in parts], 2)
    groups = [group] if group > 1 else []
    columns = viewed(b, columns, batch, *groups, depth, product_of(b, *plane))
    product = b.MatMul(viewed(b, weight, *groups, results // group, depth), columns)
    return _with_bias(b, node, viewed(b, product, batch, results, *plane))


def _col2im_sweeps(b: Builder, node: ir.Node) -> tuple[list[int], list[Sweep]]:
    image, block = dims.static(b.sizes(node, "image_shape")), dims.static(b.sizes(node, "block_shape"))
    if image is None or block is None:
        raise UnbuildableError("its image or block shape is not constant")
    return image, stated_sweeps(b, node, block)


@lowering("Col2Im")
def lower_col2im_to_gather(b: Builder, node: ir.Node) -> Replacement:
    """Col2Im of a small image gathers, for each pixel, the elements of the blocks that cover it, and sums them."""
    x, (image, sweeps) = first(node), _col2im_sweeps(b, node)
    kernel = [sweep.kernel for sweep in sweeps]
    counts = [sweep.count(size) for sweep, size in zip(sweeps, image, strict=True)]
    if math.prod(kernel) * math.prod(image) > LARGEST_TABLE:
        return b.decline("the table of its places would be too large")
    length = math.prod(kernel) * math.prod(counts)
    padded_image = [size + sum(sweep.widths) for sweep, size in zip(sweeps, image, strict=True)]
    table, numbers = np.full([*kernel, *padded_image], length), np.arange(length).reshape(*kernel, *counts)
    for tap in np.ndindex(*kernel):
        covered = [
            place * sweep.dilation + sweep.stride * np.arange(count)
            for place, sweep, count in zip(tap, sweeps, counts, strict=True)
        ]
        table[tap][np.ix_(*covered)] = numbers[tap]
    kept = [slice(sweep.before, sweep.before + size) for sweep, size in zip(sweeps, image, strict=True)]
    inside = table[tuple([slice(None)] * len(kernel) + kept)]
    table = np.sort(inside.reshape(math.prod(kernel), -1), axis=0)
    table = table[: max(1, int((table < length).sum(axis=0).max()))]
    batch, channels = size_of(b, x, 0), fixed_size(b, x, 1) // math.prod(kernel)
    columns = padded(b, viewed(b, x, batch, channels, length), {2: (0, 1)})
    covering = b.Gather(columns, b.constant(table, ir.DataType.INT32), axis=2)
    return viewed(b, b.ReduceSum(covering, axes=[2], keepdims=0), batch, channels, *image)


@lowering("Col2Im")
def lower_col2im_to_conv(b: Builder, node: ir.Node) -> Replacement:
    """Col2Im with a constant block is a ConvTranspose whose kernel puts each channel in its place in the block."""
    x, block = first(node), dims.static(b.sizes(node, "block_shape"))
    if block is None or math.prod(block) ** 2 > LARGEST_TABLE:
        return b.decline("its block is too large, or is not constant")
    image, sweeps, volume = sizes_argument(b, node, "image_shape"), stated_sweeps(b, node, block), math.prod(block)
    counts, widths = [], {}
    for axis, (size, sweep) in enumerate(zip(image, sweeps, strict=True), start=2):
        room = sum_of(b, size, sum(sweep.widths) - sweep.extent)
        counts.append(sum_of(b, quotient_of(b, room, sweep.stride), 1))
        uncovered = room % sweep.stride if isinstance(room, int) else b.Mod(room, sweep.stride)
        widths[axis] = -sweep.before, sum_of(b, uncovered, -sweep.after)
    batch, channels = size_of(b, x, 0), quotient_of(b, size_of(b, x, 1), volume)
    blocks = viewed(b, x, product_of(b, batch, channels), volume, *counts)
    placing = constant_like(b, np.eye(volume).reshape(volume, 1, *block), x)
    full = b.ConvTranspose(blocks, placing, **spelled([sweep.unpadded() for sweep in sweeps]))
    return viewed(b, padded(b, full, widths), batch, channels, *image)
