"""Ops on more or fewer axes than an engine takes. The Reshapes between two such ops cancel."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from itertools import groupby

import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, inputs, permutation
from onnxkit.graph import traits
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.numbers import is_blamed, rebuilt
from onnxkit.rules.lowering.sizes import in_shape, known_shape
from onnxkit.shapes import dims
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.polynomial import Dim, exact_quotient, product

_SOFTMAXES = (*traits.SOFTMAX_OPS, "Hardmax")
_ALONG_AXIS = (*_SOFTMAXES, "LpNormalization", "ArgMax", "ArgMin", "TopK", "CumSum", "CumProd", "LogCumSumExp")
_JOINS = ("Concat", "Split")
_RANK_TRAIT = re.compile(r"\d (or more )?ax[ei]s$")
_USUAL_RANK = 4
_MOST_TRANSPOSED_AXES = 5


def _is_rank_blamed(b: Builder, node: ir.Node) -> bool:
    limit = b.limit_on(node)
    return limit is not None and any(map(_RANK_TRAIT.search, limit.traits))


def _runs(keys: Sequence[Hashable]) -> list[list[int]]:
    """The axes, in runs of neighbours that have the same key."""
    return [list(run) for _, run in groupby(range(len(keys)), keys.__getitem__)]


def _merged(shape: Shape, runs: Sequence[Sequence[int]]) -> Shape:
    return tuple(product(shape[axis] for axis in run) for run in runs)


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _restored(b: Builder, node: ir.Node, results: Sequence[ir.Value]) -> Replacement:
    return [in_shape(b, new, known_shape(b, old)) for new, old in zip(results, node.outputs, strict=True)]


def _broadcast_operands(node: ir.Node) -> list[ir.Value]:
    """Clip's bounds must stay scalars."""
    return inputs(node)[:1] if node.op_type == "Clip" else inputs(node)


def _elementwise_on(b: Builder, node: ir.Node, shapes: Sequence[Shape]) -> Replacement:
    operands = [in_shape(b, value, shape) for value, shape in zip(inputs(node), shapes, strict=False)]
    return _restored(b, node, rebuilt(b, node, [*operands, *node.inputs[len(operands) :]]))


@lowering(*traits.ELEMENTWISE_OPS)
def merge_elementwise_axes(b: Builder, node: ir.Node) -> Replacement:
    """Neighbouring axes of an elementwise op are one, where each operand has both or broadcasts over both."""
    result = known_shape(b, node.outputs[0])
    if len(result) <= 2 or not _is_rank_blamed(b, node):
        return None
    given = [known_shape(b, value) for value in _broadcast_operands(node)]
    kept = [axis for axis, size in enumerate(result) if size != 1]
    columns = [[_padded(shape, len(result))[axis] for shape in given] for axis in kept]
    # Where a dynamic size may or may not be 1, the axis stays apart.
    keys = [
        tuple(size == 1 for size in column) if set(column) <= {1, result[axis]} else axis
        for axis, column in zip(kept, columns, strict=True)
    ]
    runs = [[kept[place] for place in run] for run in _runs(keys)]
    rank = min(len(result) - 1, _USUAL_RANK)
    if len(runs) >= len(result):
        return b.decline("its operands broadcast along alternate axes")
    while len(runs) < rank and (long := next((run for run in runs if len(run) > 1), None)):
        runs.insert(runs.index(long) + 1, [long.pop()])  # accelerators limit the length of an axis
    return _elementwise_on(b, node, [shape and _merged(_padded(shape, len(result)), runs) for shape in given])


@lowering(*traits.ELEMENTWISE_OPS)
def add_elementwise_axes(b: Builder, node: ir.Node) -> Replacement:
    """An elementwise op on few axes runs on two, or on four, of which the new ones have size 1."""
    rank = len(known_shape(b, node.outputs[0]))
    if rank >= _USUAL_RANK or not _is_rank_blamed(b, node):
        return None
    wanted = 2 if rank < 2 else _USUAL_RANK
    return _elementwise_on(b, node, [_padded(known_shape(b, value), wanted) for value in _broadcast_operands(node)])


@lowering(*traits.BROADCAST_OPS, "PRelu")
def expand_operands(b: Builder, node: ir.Node) -> Replacement:
    """Operands that broadcast are expanded to the shape of the result first, if that shape is fixed."""
    if not (_is_rank_blamed(b, node) or is_blamed(b, node, "broadcasting")):
        return None
    shape = dims.static(known_shape(b, node.outputs[0]))
    small = [value for value in inputs(node) if b.shape(value) not in ((), b.shape(node.outputs[0]))]
    if shape is None or not small:
        return None
    return b.like(node, *(b.Expand(value, shape) if value in small else value for value in inputs(node)))


def _single_axis(b: Builder, node: ir.Node) -> int | None:
    """Before opset 13, the softmaxes work on all the axes from `axis` on."""
    rank = len(known_shape(b, first(node)))
    axis = b.scalar(node.inputs[1]) if node.op_type in ("CumSum", "CumProd") else b.attribute(node, "axis")
    if not isinstance(axis, int) or not -rank <= axis < rank:
        return None
    return None if node.op_type in _SOFTMAXES and b.opset < 13 and axis % rank != rank - 1 else axis % rank


def _data_operands(node: ir.Node) -> list[ir.Value]:
    return inputs(node) if node.op_type == "Concat" else [first(node)]


def _along(b: Builder, node: ir.Node, data: Sequence[ir.Value], axis: int) -> tuple[ir.Value, ...]:
    return rebuilt(b, node, [*data, *node.inputs[len(data) :]], axis=axis)


@lowering(*_ALONG_AXIS, *_JOINS, "Gather", "GatherElements", "ScatterElements")
def count_axis_forwards(b: Builder, node: ir.Node) -> Replacement:
    """A negative axis is counted from the front."""
    axis = axis_of(b, node, b.rank(first(node)))
    if axis is None or b.attribute(node, "axis") >= 0 or not is_blamed(b, node, "negative"):
        return None
    return rebuilt(b, node, node.inputs, axis=axis)


@lowering(*_ALONG_AXIS, *_JOINS)
def regroup_other_axes(b: Builder, node: ir.Node) -> Replacement:
    """An op along one axis runs on four: one of size 1, those before its axis, the axis, and those after it."""
    rank, axis = len(known_shape(b, first(node))), _single_axis(b, node)
    if axis is None or rank == _USUAL_RANK or not _is_rank_blamed(b, node):
        return None
    runs = [range(axis), [axis]] if axis == rank - 1 else [range(axis), [axis], range(axis + 1, rank)]
    shapes = [_padded(_merged(known_shape(b, value), runs), _USUAL_RANK) for value in _data_operands(node)]
    data = [in_shape(b, value, shape) for value, shape in zip(_data_operands(node), shapes, strict=True)]
    return _restored(b, node, _along(b, node, data, _USUAL_RANK - len(runs) + 1))


@lowering(*_ALONG_AXIS)
def move_axis_last(b: Builder, node: ir.Node) -> Replacement:
    """An op along another axis runs along the last, between Transposes."""
    rank, axis = len(known_shape(b, first(node))), _single_axis(b, node)
    if axis is None or axis == rank - 1 or not is_blamed(b, node, "along"):
        return None
    order = [*range(axis), *range(axis + 1, rank), axis]
    results = _along(b, node, [b.Transpose(first(node), perm=order)], rank - 1)
    back = [order.index(place) for place in range(rank)]
    return [b.Transpose(result, perm=back) if b.rank(result) == rank else result for result in results]


@lowering(*_SOFTMAXES)
def flatten_softmax(b: Builder, node: ir.Node) -> Replacement:
    """Before opset 13, a softmax along an earlier axis is one along the last axis of a matrix."""
    shape = known_shape(b, first(node))
    axis = axis_of(b, node, len(shape))
    if b.opset >= 13 or axis is None or axis == len(shape) - 1 or not is_blamed(b, node, "along", "axes"):
        return None
    matrix = in_shape(b, first(node), (product(shape[:axis]), product(shape[axis:])))
    return _restored(b, node, _along(b, node, [matrix], 1))


@lowering(*traits.REDUCE_OPS)
def regroup_reduced_axes(b: Builder, node: ir.Node) -> Replacement:
    """Neighbouring axes are one if both are reduced or neither is, and axes of size 1 make them up to four."""
    shape = known_shape(b, first(node))
    axes = b.axes(node, len(shape), ())
    if axes is None or not _is_rank_blamed(b, node) or (not axes and b.attribute(node, "noop_with_empty_axes")):
        return None
    is_reduced = [axis in axes or not axes for axis in range(len(shape))]
    runs = _runs(is_reduced)
    if not runs or (merged := _padded(_merged(shape, runs), _USUAL_RANK)) == shape:
        return None
    reduced = [len(merged) - len(runs) + place for place, run in enumerate(runs) if is_reduced[run[0]]]
    return _restored(b, node, [b.like(node, in_shape(b, first(node), merged), axes=reduced, keepdims=1)])


@lowering("Gather")
def merge_gathered_axes(b: Builder, node: ir.Node) -> Replacement:
    """Gather takes a list of indices from at most three axes: those before its axis, the axis, and those after."""
    data, indices = inputs(node)
    shape, picks = known_shape(b, data), known_shape(b, indices)
    axis = axis_of(b, node, len(shape))
    if axis is None or not _is_rank_blamed(b, node):
        return None
    runs = [run for run in (range(axis), [axis], range(axis + 1, len(shape))) if run]
    if len(runs) == len(shape) and len(picks) == 1:
        return None
    table, flat = in_shape(b, data, _merged(shape, runs)), in_shape(b, indices, (product(picks),))
    return _restored(b, node, [b.Gather(table, flat, axis=min(axis, 1))])


def _around(shape: Sequence[Dim], axis: int) -> Shape:
    return product(shape[:axis]), shape[axis], product(shape[axis + 1 :])


@lowering("Slice")
def slice_axis_by_axis(b: Builder, node: ir.Node) -> Replacement:
    """A Slice with constant bounds on many axes cuts one axis at a time, with those before and after it merged."""
    result, shape = first(node), list(known_shape(b, first(node)))
    if len(shape) <= 3 or not _is_rank_blamed(b, node):
        return None
    starts, ends = dims.static(b.sizes(node, "starts")), dims.static(b.sizes(node, "ends"))
    count = len(starts or ())
    axes, steps = b.axes(node, len(shape), range(count)), dims.static(b.sizes(node, "steps", [1] * count))
    if starts is None or ends is None or axes is None or steps is None:
        return b.decline("its bounds are not constant")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        view = in_shape(b, result, _around(shape, axis))
        result = b.Slice(view, starts=[start], ends=[end], axes=[1], steps=None if step == 1 else [step])
        shape[axis] = known_shape(b, node.outputs[0])[axis]
    return _restored(b, node, [result])


@lowering("Expand", "Tile")
def repeat_axis_by_axis(b: Builder, node: ir.Node) -> Replacement:
    """An Expand or a Tile on many axes by fixed counts repeats one axis at a time, with the others merged."""
    result, wanted = first(node), known_shape(b, node.outputs[0])
    if len(wanted) <= 3 or not _is_rank_blamed(b, node):
        return None
    shape = list(_padded(known_shape(b, result), len(wanted)))
    for axis in (axis for axis, size in enumerate(wanted) if size != shape[axis]):
        count = exact_quotient(wanted[axis], shape[axis]) if shape[axis] != 0 else None
        if not isinstance(count, int):
            return b.decline("it repeats by a dynamic count")
        view = in_shape(b, result, _around(shape, axis))
        result = b.like(node, view, [1, count, 1])
        shape[axis] = wanted[axis]
    return _restored(b, node, [result])


def _joined(current: Sequence[int], wanted: Sequence[int]) -> list[list[int]]:
    """The axes in their current order, in runs that stay together in the wanted one."""
    shifts = [wanted.index(axis) - place for place, axis in enumerate(current)]
    return [[current[place] for place in run] for run in _runs(shifts)]


@lowering("Transpose")
def split_transpose(b: Builder, node: ir.Node) -> Replacement:
    """Axes that move together are one. If a Transpose still has too many, it moves one run of them at a time."""
    result, shape, order = first(node), known_shape(b, first(node)), permutation(b, node)
    if order is None or not _is_rank_blamed(b, node):
        return None
    wanted = [axis for axis in order if shape[axis] != 1]
    current, most = sorted(wanted), min(len(shape) - 1, _MOST_TRANSPOSED_AXES)
    while current != wanted:
        goal = wanted
        if len(_joined(current, wanted)) > most:
            if most < _USUAL_RANK:
                return b.decline("its axes cannot be merged")
            goal = _with_next_run_in_place(current, wanted)
        runs = _joined(current, goal)
        perm = sorted(range(len(runs)), key=[goal.index(run[0]) for run in runs].__getitem__)
        result, current = b.Transpose(in_shape(b, result, _merged(shape, runs)), perm=perm), goal
    return _restored(b, node, [result])


def _with_next_run_in_place(current: list[int], wanted: list[int]) -> list[int]:
    """The order after a Transpose of four axes: those in place, those passed over, the run, and the rest."""
    place = next(place for place, axis in enumerate(current) if axis != wanted[place])
    run = next(run for run in _joined(current, wanted) if wanted[place] in run)
    return [*current[:place], *run, *(axis for axis in current[place:] if axis not in run)]


@lowering(*traits.CHANNEL_NORM_OPS - {"GroupNormalization"})
def normalize_as_image(b: Builder, node: ir.Node) -> Replacement:
    """A norm over channels runs on four axes, with the later ones merged or of size 1."""
    shape = known_shape(b, first(node))
    if len(shape) in (0, 1, _USUAL_RANK) or not b.attribute(node, "spatial", 1) or not _is_rank_blamed(b, node):
        return None
    image = in_shape(b, first(node), (*shape[:2], product(shape[2:-1]), product(shape[2:][-1:])))
    return _restored(b, node, rebuilt(b, node, [image, *node.inputs[1:]]))
