"""Pools in plainer forms, or as the slices that their windows meet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.cutting import (
    MOST_PARTS,
    along,
    constant_like,
    filled,
    grouped,
    lowest,
    padded,
    viewed,
)
from onnxkit.rules.lowering.offsets import every_place, raveled
from onnxkit.rules.lowering.sizes import known_shape, known_type, product_of, size_of, sizes_of
from onnxkit.rules.lowering.sweeps import Sweep, spatial_widths, spelled, sweeps_of, taps

_LARGEST_HALF = 65504.0


def _gives_indices(b: Builder, node: ir.Node) -> bool:
    return len(node.outputs) > 1 and b.is_used(node.outputs[1])


def _can_be_spelled(b: Builder, node: ir.Node, sweeps: Sequence[Sweep]) -> bool:
    """Whether a pool of one output, without `ceil_mode`, can stand for the node."""
    counts_overhang = b.attribute(node, "count_include_pad") and any(sweep.overhang for sweep in sweeps)
    fits = all(max(sweep.widths) < sweep.kernel for sweep in sweeps)
    return fits and not counts_overhang and not _gives_indices(b, node)


def _pool(b: Builder, node: ir.Node, x: ir.Value, sweeps: Sequence[Sweep]) -> ir.Value:
    is_padded = any(any(sweep.widths) for sweep in sweeps)
    counts_padding = 1 if is_padded and b.attribute(node, "count_include_pad") else None
    return b.like(node, x, **spelled(sweeps), storage_order=None, count_include_pad=counts_padding)


@lowering("MaxPool", "AveragePool")
def lower_pool_to_plain(b: Builder, node: ir.Node) -> Replacement:
    """A pool states its padding in place of `auto_pad` and `ceil_mode`, and one along a line pools an image."""
    x, sweeps = first(node), sweeps_of(b, node)
    if not _can_be_spelled(b, node, sweeps) or b.is_miscomputed(node):
        return None
    if (plain := b.if_legal(lambda: _pool(b, node, x, sweeps))) is not None or len(sweeps) > 1:
        return plain
    return b.Squeeze(_pool(b, node, b.Unsqueeze(x, axes=[2]), [Sweep(), *sweeps]), axes=[2])


@lowering("MaxPool", "AveragePool")
def lower_pool_by_axis(b: Builder, node: ir.Node) -> Replacement:
    """A pool over three or more axes is a pool of an image for each of them."""
    result, sweeps = first(node), sweeps_of(b, node)
    if len(sweeps) < 3 or not _can_be_spelled(b, node, sweeps):
        return None
    sizes = sizes_of(b, result)
    for axis, sweep in enumerate(sweeps, start=2):
        if sweep != Sweep():
            image = grouped(b, result, sizes[:1], sizes[1:axis], [sizes[axis]], sizes[axis + 1 :])
            result = _pool(b, node, image, [sweep, Sweep()])
            sizes[axis] = size_of(b, result, 2)
    return viewed(b, result, *sizes)


def _padded_input(b: Builder, node: ir.Node, sweeps: Sequence[Sweep]) -> ir.Value:
    """With what cannot change a maximum, or a sum."""
    x, widths = first(node), spatial_widths(sweeps)
    if node.op_type != "MaxPool":
        return padded(b, x, widths)
    if all(sweep.dilation == 1 for sweep in sweeps) and not _gives_indices(b, node):
        return padded(b, x, widths, mode="edge")  # it needs no infinity, which a quantised engine lacks
    return padded(b, x, widths, lowest(known_type(b, x)))


def _recounted(b: Builder, node: ir.Node, means: ir.Value, sweeps: Sequence[Sweep]) -> ir.Value:
    """Turns means over whole windows into means over the elements that count."""
    x = first(node)
    for axis, sweep in enumerate(sweeps, start=2):
        counts_padding = b.attribute(node, "count_include_pad")
        counted = sweep.before + sweep.after if counts_padding else 0
        widths = (0, sweep.overhang) if counts_padding else sweep.widths
        if not any(widths):
            continue
        if isinstance(size := size_of(b, x, axis), int):
            flags = np.pad(np.ones(size + counted), widths)
            windows = np.lib.stride_tricks.sliding_window_view(flags, sweep.extent)[:: sweep.stride, :: sweep.dilation]
            shares = constant_like(b, along(windows.mean(axis=1), axis, len(sweeps) + 2), x)
        else:
            share = constant_like(b, 1 / sweep.kernel, x)
            line = filled(b, share, b.Add(size, counted), *[1] * (len(sweeps) + 1 - axis))
            shares = reduce(b.Add, taps(b, padded(b, line, {0: widths}), 0, sweep))
        means = b.Div(means, shares)
    return means


@lowering("MaxPool", "AveragePool")
def lower_pool_padding(b: Builder, node: ir.Node) -> Replacement:
    """A pool's padding is a Pad before it. An average is then scaled by the share of each window that counts."""
    sweeps = sweeps_of(b, node)
    if _gives_indices(b, node) or not any(any(sweep.widths) for sweep in sweeps):
        return None
    sizes = known_shape(b, first(node))[2:]
    sweeps = [
        sweep.trimmed(size) if isinstance(size, int) else sweep for sweep, size in zip(sweeps, sizes, strict=True)
    ]
    x = _padded_input(b, node, sweeps)
    result = b.if_legal(lambda: _pool(b, node, x, [sweep.unpadded() for sweep in sweeps]))
    return result if result is None or node.op_type == "MaxPool" else _recounted(b, node, result, sweeps)


def _few_taps(b: Builder, value: ir.Value, axis: int, sweep: Sweep) -> list[ir.Value]:
    if sweep.kernel > MOST_PARTS:
        raise UnbuildableError(f"its kernel is longer than {MOST_PARTS}")
    return taps(b, value, axis, sweep)


@lowering("MaxPool", "AveragePool")
def lower_pool_to_slices(b: Builder, node: ir.Node) -> Replacement:
    """A pool is the maximum or the mean of strided slices, along one axis at a time."""
    if _gives_indices(b, node):
        return None
    sweeps = sweeps_of(b, node)
    result = _padded_input(b, node, sweeps)
    for axis, sweep in enumerate(sweeps, start=2):
        if node.op_type == "MaxPool":
            result = reduce(b.Max, _few_taps(b, result, axis, sweep))
        else:  # it scales first, so that no sum overflows
            result = reduce(b.Add, _few_taps(b, b.Mul(result, 1 / sweep.kernel), axis, sweep))
    return result if node.op_type == "MaxPool" else _recounted(b, node, result, sweeps)


@lowering("MaxPool")
def lower_max_pool_indices(b: Builder, node: ir.Node) -> Replacement:
    """MaxPool with indices compares strided slices, and carries the place of the first maximum along."""
    if not _gives_indices(b, node):
        return None
    sweeps, (batch, channels, *plane) = sweeps_of(b, node), sizes_of(b, first(node))
    rank, order = len(plane) + 2, -1 if b.attribute(node, "storage_order") else 1
    coordinates = [every_place(b, size, axis, rank) for axis, size in enumerate(plane, start=2)]
    places = viewed(b, raveled(b, coordinates[::order], plane[::order]), 1, 1, *plane)
    values, places = _padded_input(b, node, sweeps), padded(b, places, spatial_widths(sweeps), mode="edge")
    for axis in reversed(range(2, rank)):
        candidates = zip(*(_few_taps(b, part, axis, sweeps[axis - 2]) for part in (values, places)), strict=True)
        values, places = next(candidates)
        for value, place in candidates:
            is_greater = b.Greater(value, values)
            values, places = b.Max(values, value), b.Where(is_greater, place, places)
    planes = [every_place(b, batch, 0, rank), every_place(b, channels, 1, rank), places]
    return values, b.Cast(raveled(b, planes, [batch, channels, product_of(b, *plane)]), to=ir.DataType.INT64)


def _spatial_axes(b: Builder, node: ir.Node) -> list[int]:
    return list(range(2, len(known_shape(b, first(node)))))


@lowering("LpPool", "GlobalLpPool")
def lower_lp_pool(b: Builder, node: ir.Node) -> Replacement:
    """LpPool is a root of a mean of powers. Each plane is first scaled by its greatest element, so none overflows."""
    magnitudes, power, axes = b.Abs(first(node)), b.attribute(node, "p"), _spatial_axes(b, node)
    batch, channels, *plane = sizes_of(b, magnitudes)
    greatest = b.ReduceMax(grouped(b, magnitudes, [batch], [channels], plane), axes=[2])
    scale = viewed(b, b.Clip(greatest, min=1.0, max=_LARGEST_HALF), batch, channels, *[1] * len(plane))
    powers = b.Pow(b.Div(magnitudes, scale), constant_like(b, power, scale))
    if node.op_type == "GlobalLpPool":
        sums = b.ReduceSum(powers, axes=axes)
    else:
        sweeps = sweeps_of(b, node)
        unpadded = [sweep.unpadded() for sweep in sweeps]
        if b.opset < 19 and any(sweep.dilation > 1 for sweep in sweeps):
            return b.decline(f"opset {b.opset} has no AveragePool with dilations")
        means = b.AveragePool(padded(b, powers, spatial_widths(sweeps)), **spelled(unpadded))
        sums = b.Mul(means, math.prod(sweep.kernel for sweep in sweeps))
    return b.Mul(b.Pow(sums, constant_like(b, 1 / power, scale)), scale)


@lowering("GlobalAveragePool", "GlobalMaxPool")
def lower_global_pool(b: Builder, node: ir.Node) -> Replacement:
    """A global pool is a reduction over the spatial axes."""
    if not (axes := _spatial_axes(b, node)):
        return first(node)
    return (b.ReduceMax if node.op_type == "GlobalMaxPool" else b.ReduceMean)(first(node), axes=axes)
