"""The ops that read by index, as a plain Gather, and Gather itself in plainer forms."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.cutting import (
    MOST_PARTS,
    TO_THE_END,
    grouped,
    joined,
    known_axis,
    positions,
    sliced,
    viewed,
)
from onnxkit.rules.lowering.offsets import (
    Coordinate,
    as_value,
    element_offsets,
    every_place,
    from_front,
    index_type,
    raveled,
    row_offsets,
)
from onnxkit.rules.lowering.sizes import known_shape, known_type, product_of, size_of, sizes_of


@lowering("Gather", "GatherElements", "Scatter", "ScatterElements")
def lower_negative_indices(b: Builder, node: ir.Node) -> Replacement:
    """Constant negative indices are counted from the front."""
    data, indices, *updates = inputs(node)
    if (numbers := b.array(indices)) is None or numbers.min(initial=0) >= 0:
        return None
    size = size_of(b, data, known_axis(b, node, len(known_shape(b, data))))
    places = as_value(b, from_front(b, indices, size), known_type(b, indices))
    return b.if_legal(lambda: b.like(node, data, places, *updates))


@lowering("Gather")
def lower_gather_to_slices(b: Builder, node: ir.Node) -> Replacement:
    """A Gather of at most 64 runs of constant indices is a Concat of Slices."""
    data, indices = inputs(node)
    if (numbers := b.array(indices)) is None or not numbers.size:
        return b.decline("its indices are not constant")
    sizes = sizes_of(b, data)
    axis, flat = known_axis(b, node, len(sizes)), numbers.ravel()
    breaks = np.flatnonzero((np.diff(flat) != 1) | (flat[1:] == 0)) + 1
    if len(breaks) >= MOST_PARTS:
        return b.decline(f"its indices make more than {MOST_PARTS} runs")
    parts = [
        sliced(b, data, axis, int(flat[start]), int(flat[end - 1]) + 1 or TO_THE_END)
        for start, end in pairwise([0, *breaks, len(flat)])
    ]
    result = joined(b, parts, axis)
    return result if numbers.ndim == 1 else viewed(b, result, *sizes[:axis], *numbers.shape, *sizes[axis + 1 :])


@lowering("GatherElements")
def lower_gather_elements(b: Builder, node: ir.Node) -> Replacement:
    """GatherElements is a Gather from the flattened data."""
    data, indices = inputs(node)
    sizes = sizes_of(b, data)
    return b.Gather(grouped(b, data, sizes), element_offsets(b, data, indices, known_axis(b, node, len(sizes))))


@lowering("GatherND")
def lower_gather_nd(b: Builder, node: ir.Node) -> Replacement:
    """GatherND is a Gather, once its batch axes and those that it indexes are merged."""
    data, indices = inputs(node)
    offsets, depth = row_offsets(b, data, indices, b.attribute(node, "batch_dims", 0))
    sizes = sizes_of(b, data)
    return b.Gather(viewed(b, data, product_of(b, *sizes[:depth]), *sizes[depth:]), offsets)


@lowering("Compress")
def lower_compress(b: Builder, node: ir.Node) -> Replacement:
    """Compress by a constant condition is a Gather."""
    data, condition = inputs(node)
    if (flags := b.array(condition)) is None:
        return b.decline("the size of its result depends on the data")
    if b.attribute(node, "axis") is None:
        return b.Gather(b.Reshape(data, [-1]), np.flatnonzero(flags))
    return b.Gather(data, np.flatnonzero(flags), axis=known_axis(b, node, len(known_shape(b, data))))


@lowering("ReverseSequence")
def lower_reverse_sequence(b: Builder, node: ir.Node) -> Replacement:
    """ReverseSequence is a Gather from its first two axes, merged."""
    data, time_axis = first(node), b.attribute(node, "time_axis")
    sizes = sizes_of(b, data)
    times = _reversed_times(b, inputs(node)[1], size_of(b, data, time_axis), time_axis)
    coordinates = [every_place(b, sizes[1 - time_axis], 1 - time_axis, 2)]
    coordinates.insert(time_axis, times)
    return b.Gather(viewed(b, data, product_of(b, *sizes[:2]), *sizes[2:]), raveled(b, coordinates, sizes[:2]))


def _reversed_times(b: Builder, lengths: ir.Value, size: int | ir.Value, time_axis: int) -> Coordinate:
    if (numbers := b.array(lengths)) is not None and isinstance(size, int):
        steps, ends = np.expand_dims(np.arange(size), 1 - time_axis), np.expand_dims(numbers, time_axis)
        return np.where(steps < ends, ends - 1 - steps, steps)
    times = positions(b, size, index_type(b, size), 1 - time_axis)
    limits = b.Unsqueeze(b.Cast(lengths, to=index_type(b, size)), axes=[time_axis])
    return b.Where(b.Less(times, limits), b.Sub(b.Sub(limits, 1), times), times)
