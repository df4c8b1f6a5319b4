"""The ops that sample an image at computed coordinates, as weighted Gathers of its pixels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import inputs
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.cutting import (
    TO_THE_END,
    along,
    as_scalar,
    grouped,
    moved,
    padded,
    positions,
    quotient_of,
    sizes_argument,
    sliced,
    sum_of,
    viewed,
)
from onnxkit.rules.lowering.interpolation import clamped, coordinate_type, neighbours
from onnxkit.rules.lowering.offsets import Coordinate, every_place, index_type, raveled
from onnxkit.rules.lowering.signatures import require
from onnxkit.rules.lowering.sizes import Size, fixed_size, known_type, product_of, size_of, sizes_of
from onnxkit.rules.lowering.sweeps import kernel_of, stated_sweeps
from onnxkit.targets.target import HALF_ARITHMETIC

_GRID_CUBIC = -0.75
_FAR_OUTSIDE = 3
"""No neighbour of a coordinate that lies this far outside an image is inside it."""
_LONGEST_SIDE_IN_HALF = 32
"""Up to here, float16 places a point within a hundredth of a pixel."""

_Neighbours = Sequence[tuple[ir.Value, ir.Value | None]]


def _weighted_pixels(b: Builder, x: ir.Value, images: Coordinate, by_axis: Sequence[_Neighbours]) -> Iterator[ir.Value]:
    """For each way to choose a neighbour on every axis, the pixels there times their weights, with channels last."""
    batch, channels, *plane = sizes_of(b, x)
    is_small = all(isinstance(size, int) and size <= _LONGEST_SIDE_IN_HALF for size in plane)
    require(is_small or not b.wants(HALF_ARITHMETIC), "in float16 its coordinates would be too coarse for the image")
    pixels = grouped(b, moved(b, grouped(b, x, [batch], [channels], plane), 1, 2), [batch, *plane], [channels])
    dtype = index_type(b, size_of(b, pixels, 0))
    for corner in itertools.product(*by_axis):
        found = b.Gather(pixels, raveled(b, [images, *(place for place, _ in corner)], [batch, *plane], dtype))
        if weights := [weight for _, weight in corner if weight is not None]:
            weight = b.Cast(reduce(b.Mul, weights), to=known_type(b, x))
            found = b.Mul(found, b.Unsqueeze(weight, axes=[b.rank(weight)]))
        yield found


def _reflected(b: Builder, place: ir.Value, size: Size, is_aligned: bool) -> ir.Value:
    """A whole place, mirrored at the borders until it is inside."""
    length = as_scalar(b, size, known_type(b, place))
    mirror = b.Sub(length, 1.0 if is_aligned else 0.5)
    period = b.Max(b.Mul(mirror if is_aligned else length, 2.0), 1.0)
    within_period = b.Sub(place, b.Mul(b.Floor(b.Div(b.Add(place, 0.5), period)), period))
    return b.Sub(mirror, b.Abs(b.Sub(within_period, mirror)))


def _grid_neighbours(b: Builder, node: ir.Node, normalised: ir.Value, size: Size) -> _Neighbours:
    """Where the padding is zeros, the places count in an image that has a border of one zero."""
    mode, padding, is_aligned = (b.attribute(node, name) for name in ("mode", "padding_mode", "align_corners"))
    last, shifted = sum_of(b, size, -1), b.Add(normalised, 1.0)
    if is_aligned:
        exact = b.Mul(b.Mul(shifted, 0.5), as_scalar(b, last, known_type(b, shifted)))
    else:
        exact = b.Mul(b.Sub(b.Mul(shifted, as_scalar(b, size, known_type(b, shifted))), 1.0), 0.5)
    if padding != "reflection":
        exact = clamped(b, exact, -_FAR_OUTSIDE, sum_of(b, last, _FAR_OUTSIDE))

    def inside(place: ir.Value) -> ir.Value:
        if padding == "zeros":
            return clamped(b, b.Add(place, 1.0), 0, sum_of(b, size, 1))
        return clamped(b, place if padding == "border" else _reflected(b, place, size, is_aligned), 0, last)

    if mode == "nearest":
        return [(inside(b.Round(exact)), None)]
    return [(inside(place), weight) for place, weight in neighbours(b, exact, _GRID_CUBIC if "cubic" in mode else None)]


@lowering("GridSample")
def lower_grid_sample(b: Builder, node: ir.Node) -> Replacement:
    """GridSample is a weighted sum of Gathers, one for each neighbour of a point. Integers must be sampled nearest."""
    x, grid = inputs(node)
    if b.attribute(node, "mode") != "nearest" and not known_type(b, x).is_floating_point():
        return b.decline("runtimes round interpolated integers differently")
    (batch, channels, *plane), counts = sizes_of(b, x), sizes_of(b, grid)[1:-1]
    points = b.Cast(grouped(b, grid, [batch], counts, [len(plane)]), to=coordinate_type(known_type(b, grid)))
    by_axis = [
        _grid_neighbours(b, node, b.Gather(points, len(plane) - 1 - axis, axis=2), size)
        for axis, size in enumerate(plane)
    ]
    if b.attribute(node, "padding_mode") == "zeros":
        x = padded(b, x, dict.fromkeys(range(2, len(plane) + 2), (1, 1)))
    total = reduce(b.Add, _weighted_pixels(b, x, every_place(b, batch, 0, 2), by_axis))
    return viewed(b, moved(b, total, 2, 1), batch, channels, *counts)


@lowering("AffineGrid")
def lower_affine_grid(b: Builder, node: ir.Node) -> Replacement:
    """AffineGrid is the sum of theta's columns, each times the evenly spaced coordinates of its axis."""
    theta, plane = inputs(node)[0], sizes_argument(b, node, "size")[2:]
    dtype, rank, is_aligned = known_type(b, theta), len(plane), b.attribute(node, "align_corners")
    if is_aligned and 1 in plane:
        return b.decline("runtimes disagree on where the only pixel of an axis lies")
    columns = [
        viewed(b, sliced(b, theta, 2, place, place + 1), size_of(b, theta, 0), *[1] * rank, rank)
        for place in range(rank + 1)
    ]
    total, wide = columns[-1], coordinate_type(dtype)
    for axis, size in enumerate(plane):
        doubled = b.Mul(positions(b, size, wide, rank - axis), 2.0)
        last = as_scalar(b, sum_of(b, size, -1), wide)
        spaced = b.Div(b.Sub(doubled, last), b.Max(last, 1.0) if is_aligned else as_scalar(b, size, wide))
        total = b.Add(total, b.Mul(columns[rank - 1 - axis], b.Cast(spaced, to=dtype)))
    return total


def _roi_neighbours(b: Builder, node: ir.Node, start: ir.Value, end: ir.Value, count: int, size: Size) -> _Neighbours:
    """Of `count` evenly spaced samples in each region. A sample that lies far outside has no weight."""
    extent = b.Sub(end, start)
    if b.attribute(node, "coordinate_transformation_mode") == "half_pixel":
        start = b.Sub(start, 0.5)
    else:
        extent = b.Max(extent, 1.0)
    dtype, last = known_type(b, start), sum_of(b, size, -1)
    exact = b.Add(start, b.Mul(extent, b.constant((np.arange(count) + 0.5) / count, dtype)))
    is_outside = b.Or(b.Less(exact, -1.0), b.Greater(exact, as_scalar(b, size, dtype)))
    found = neighbours(b, clamped(b, exact, 0, last))
    return [(clamped(b, place, 0, last), b.Where(is_outside, 0.0, weight)) for place, weight in found]


@lowering("RoiAlign")
def lower_roi_align(b: Builder, node: ir.Node) -> Replacement:
    """RoiAlign with a `sampling_ratio` gathers the four neighbours of each sample, and pools the samples."""
    (x, rois, images), ratio = inputs(node), b.attribute(node, "sampling_ratio")
    if ratio <= 0:
        return b.decline("the number of its samples depends on the regions")
    corners = b.Mul(b.Cast(rois, to=coordinate_type(known_type(b, rois))), b.attribute(node, "spatial_scale"))
    by_axis = []
    for axis, column, name in ((2, 1, "output_height"), (3, 0, "output_width")):
        start, end = (sliced(b, corners, 1, place, place + 1) for place in (column, column + 2))
        found = _roi_neighbours(b, node, start, end, b.attribute(node, name) * ratio, size_of(b, x, axis))
        across = [4 - axis]
        by_axis.append([(b.Unsqueeze(place, axes=across), b.Unsqueeze(weight, axes=across)) for place, weight in found])
    combine, pool = (b.Max, b.MaxPool) if b.attribute(node, "mode") == "max" else (b.Add, b.AveragePool)
    samples = reduce(combine, _weighted_pixels(b, x, b.Unsqueeze(images, axes=[1, 2]), by_axis))
    return pool(moved(b, samples, 3, 1), kernel_shape=[ratio, ratio], strides=[ratio, ratio])


@lowering("DeformConv")
def lower_deform_conv(b: Builder, node: ir.Node) -> Replacement:
    """A DeformConv of an image is a GridSample at each element of the kernel, and a Conv of one pixel over those."""
    (x, weight, offset, *_), kernel = inputs(node), kernel_of(b, node)
    if len(kernel) != 2:
        return b.decline("it does not convolve an image")
    (batch, channels, *plane), counts = sizes_of(b, x), sizes_of(b, offset)[2:]
    groups, volume = b.attribute(node, "offset_group"), kernel[0] * kernel[1]
    images, dtype = product_of(b, batch, groups), coordinate_type(known_type(b, x))
    offsets = b.Cast(viewed(b, offset, images, 2 * volume, *counts), to=dtype)
    normalised = []
    for axis, sweep in enumerate(stated_sweeps(b, node, kernel)):
        in_kernel = np.indices(kernel)[axis] * sweep.dilation - sweep.before + 0.5
        exact = b.Add(sliced(b, offsets, 1, axis, TO_THE_END, 2), b.constant(along(in_kernel, 1, 4), dtype))
        exact = b.Add(exact, b.Mul(positions(b, counts[axis], dtype, 1 - axis), sweep.stride))
        scaled = b.Sub(b.Div(b.Mul(exact, 2.0), as_scalar(b, plane[axis], dtype)), 1.0)
        normalised.append(grouped(b, scaled, [images], [volume], counts, []))
    grid = b.Cast(b.Concat(*normalised[::-1], axis=3), to=known_type(b, x))
    samples = b.GridSample(viewed(b, x, images, quotient_of(b, channels, groups), *plane), grid)
    if (mask := b.input(node, "mask")) is not None:
        samples = b.Mul(samples, grouped(b, mask, [images], [], [volume], counts))
    columns = viewed(b, samples, batch, product_of(b, channels, volume), *counts)
    flat_weight = viewed(b, weight, fixed_size(b, weight, 0), fixed_size(b, weight, 1) * volume, 1, 1)
    return b.Conv(columns, flat_weight, b.input(node, "B"), kernel_shape=[1, 1], group=b.attribute(node, "group"))
