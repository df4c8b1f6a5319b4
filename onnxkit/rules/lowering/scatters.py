"""The ops that write by index, as one another, or as a Gather that asks each place where its value comes from."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.cutting import (
    LARGEST_TABLE,
    MOST_PARTS,
    TO_THE_END,
    as_scalar,
    constant_like,
    filled,
    grouped,
    highest,
    joined,
    known_axis,
    lowest,
    positions,
    sizes_argument,
    sliced,
    sum_of,
    viewed,
)
from onnxkit.rules.lowering.offsets import (
    as_value,
    element_offsets,
    every_place,
    index_type,
    raveled,
    row_offsets,
    wrapped,
)
from onnxkit.rules.lowering.sizes import Size, fixed_size, known_type, product_of, size_of, sizes_of

_SCATTERS = ("Scatter", "ScatterElements", "ScatterND")
_COMBINING_OPS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_REDUCING_OPS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}


@dataclass(frozen=True)
class _RowUpdate:
    """Any scatter, as rows of the matrix `updates` that go to the rows `targets` of the matrix `data`."""

    data: ir.Value
    targets: ir.Value
    updates: ir.Value
    reduction: str
    sizes: list[Size]
    """Of the result."""


def _row_update(b: Builder, node: ir.Node) -> _RowUpdate:
    data, indices, updates = inputs(node)
    sizes, counts = sizes_of(b, data), sizes_of(b, indices)
    if node.op_type == "ScatterND":
        offsets, depth = row_offsets(b, data, indices)
        counts.pop()
    else:
        offsets, depth = element_offsets(b, data, indices, known_axis(b, node, len(sizes))), len(sizes)
    return _RowUpdate(
        grouped(b, data, sizes[:depth], sizes[depth:]),
        grouped(b, offsets, counts),
        grouped(b, updates, counts, sizes[depth:]),
        b.attribute(node, "reduction", "none"),
        sizes,
    )


def _neutral(reduction: str, dtype: ir.DataType) -> float:
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    return lowest(dtype) if reduction == "max" else highest(dtype)


@lowering(*_SCATTERS)
def lower_constant_scatter(b: Builder, node: ir.Node) -> Replacement:
    """A scatter to constant places is a Gather from the data and the updates. A reduction takes one for each repeat."""
    if b.tensor(node.inputs[1]) is None:
        return None
    update = _row_update(b, node)
    targets, rows = b.array(update.targets), fixed_size(b, update.data, 0)
    if targets is None:
        return None
    rounds = [np.arange(len(targets))] if update.reduction == "none" else _rounds(targets)
    if len(rounds) > MOST_PARTS or rows * len(rounds) > LARGEST_TABLE:
        return b.decline("the table of its places would be too large")
    result, pool = update.data, b.Concat(update.data, update.updates, axis=0)
    unwritten, start = np.arange(rows), rows
    if update.reduction in ("add", "mul"):
        neutral = constant_like(b, _neutral(update.reduction, known_type(b, result)), result)
        pool = b.Concat(filled(b, neutral, 1, size_of(b, result, 1)), update.updates, axis=0)
        unwritten, start = np.zeros(rows, np.int64), 1
    for chosen in rounds:
        sources = unwritten.copy()
        sources[targets[chosen]] = start + chosen
        written = b.Gather(pool, b.constant(sources, ir.DataType.INT32))
        is_plain = update.reduction == "none"
        result = written if is_plain else getattr(b, _COMBINING_OPS[update.reduction])(result, written)
    return viewed(b, result, *update.sizes)


def _rounds(targets: Array) -> list[Array]:
    """The updates, in order, in groups within which no two have the same target."""
    order = np.argsort(targets, kind="stable")
    repeats = np.arange(len(targets)) - np.searchsorted(targets[order], targets[order])
    return [order[repeats == repeat] for repeat in range(min(repeats.max(initial=-1), MOST_PARTS) + 1)]


@lowering(*_SCATTERS)
def lower_scatter_to_rows(b: Builder, node: ir.Node) -> Replacement:
    """Any scatter is a ScatterND, or a ScatterElements, of the rows of a matrix."""
    update = _row_update(b, node)
    reduction = None if update.reduction == "none" else update.reduction
    column = b.Unsqueeze(update.targets, axes=[1])

    def by_rows() -> ir.Value:
        return b.ScatterND(update.data, b.Cast(column, to=ir.DataType.INT64), update.updates, reduction=reduction)

    def by_elements() -> ir.Value:
        is_column = size_of(b, update.data, 1) == 1
        targets = column if is_column else filled(b, column, *sizes_of(b, update.updates))
        return b.ScatterElements(update.data, targets, update.updates, reduction=reduction)

    result = b.if_legal(by_rows) or b.if_legal(by_elements)
    return result and viewed(b, result, *update.sizes)


@lowering(*_SCATTERS)
def lower_scatter_by_comparing(b: Builder, node: ir.Node) -> Replacement:
    """A scatter of small fixed sizes compares each place with each index. The last update of a place wins."""
    update = _row_update(b, node)
    rows, count = fixed_size(b, update.data, 0), fixed_size(b, update.updates, 0)
    width = 1 if update.reduction == "none" else fixed_size(b, update.data, 1)
    if not 0 < rows * count * width <= LARGEST_TABLE:
        return b.decline("it has too many places and indices to compare each with each")
    places = positions(b, rows, ir.DataType.INT32, trailing=1)
    matches = b.Equal(places, b.Cast(update.targets, to=ir.DataType.INT32))
    if update.reduction == "none":
        sources = b.Where(matches, b.constant(rows + np.arange(count), ir.DataType.INT32), places)
        latest = b.ReduceMax(sources, axes=[1], keepdims=0)
        return viewed(b, b.Gather(b.Concat(update.data, update.updates, axis=0), latest), *update.sizes)
    if (dtype := known_type(b, update.data)) == ir.DataType.BOOL:
        return b.decline("it reduces booleans")
    spread = b.Where(b.Unsqueeze(matches, axes=[2]), update.updates, _neutral(update.reduction, dtype))
    reduced = getattr(b, _REDUCING_OPS[update.reduction])(spread, axes=[1], keepdims=0)
    return viewed(b, getattr(b, _COMBINING_OPS[update.reduction])(update.data, reduced), *update.sizes)


@lowering("TensorScatter")
def lower_aligned_tensor_scatter(b: Builder, node: ir.Node) -> Replacement:
    """A TensorScatter that writes at one constant place in every sequence, and does not wrap, is a Concat."""
    past, update, *given = inputs(node)
    starts = b.array(given[0]) if given else np.zeros(1, np.int64)
    if starts is None or len(set(starts.tolist())) != 1 or b.attribute(node, "mode") != "linear":
        return None
    axis, start = known_axis(b, node, len(sizes_of(b, past))), int(starts[0])
    end = sum_of(b, start, size_of(b, update, axis))
    before = [sliced(b, past, axis, 0, start)] if start else []
    after = [] if end == size_of(b, past, axis) else [sliced(b, past, axis, end, TO_THE_END)]
    return joined(b, [*before, update, *after], axis)


@lowering("TensorScatter")
def lower_tensor_scatter(b: Builder, node: ir.Node) -> Replacement:
    """TensorScatter is a Gather from the cache and the update, joined."""
    past, update, *given = inputs(node)
    sizes = sizes_of(b, past)
    axis = known_axis(b, node, len(sizes))
    length, added = sizes[axis], size_of(b, update, axis)
    pool_sizes = [sizes[0], product_of(b, *sizes[1:axis]), sum_of(b, length, added)]
    dtype = index_type(b, *pool_sizes)
    places, is_circular = positions(b, length, dtype), b.attribute(node, "mode") == "circular"
    starts = given[0] if given else b.constant([0], dtype)
    if is_circular:
        starts = b.Mod(starts, as_scalar(b, length, known_type(b, starts)))
    steps = b.Sub(places, b.Unsqueeze(as_value(b, starts, dtype), axes=[1, 2]))
    if is_circular:
        steps = wrapped(b, steps, length)
    written = b.Where(b.Less(steps, as_scalar(b, added, dtype)), b.Add(steps, as_scalar(b, length, dtype)), places)
    sources = written if is_circular else b.Where(b.Less(steps, 0), places, written)
    coordinates = [every_place(b, pool_sizes[0], 0, 3), every_place(b, pool_sizes[1], 1, 3), sources]
    pool = grouped(b, b.Concat(past, update, axis=axis), pool_sizes, sizes[axis + 1 :])
    return viewed(b, b.Gather(pool, raveled(b, coordinates, pool_sizes)), *sizes)


@lowering("MaxUnpool")
def lower_max_unpool(b: Builder, node: ir.Node) -> Replacement:
    """MaxUnpool is a ScatterND into flat zeros."""
    x, indices = first(node), inputs(node)[1]
    sizes = sizes_of(b, x)
    if b.input(node, "output_shape") is not None:
        result_sizes = sizes_argument(b, node, "output_shape")
    else:
        kernel, result_sizes = b.attribute(node, "kernel_shape"), sizes[:2]
        strides, pads = b.attribute(node, "strides", [1] * len(kernel)), b.attribute(node, "pads", [0, 0] * len(kernel))
        for axis, (extent, stride) in enumerate(zip(kernel, strides, strict=True)):
            margin = extent - stride - pads[axis] - pads[axis + len(kernel)]
            result_sizes.append(sum_of(b, product_of(b, sizes[axis + 2], stride), margin))
    zeros = filled(b, constant_like(b, 0, x), product_of(b, *result_sizes))
    return viewed(b, b.ScatterND(zeros, grouped(b, indices, sizes, []), grouped(b, x, sizes)), *result_sizes)
