"""NonZero goes where it only serves `x[mask] = ...`, so that no size depends on the data."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxkit.analysis.lanes import Lane, lanes
from onnxkit.analysis.operands import first, inputs, permutation
from onnxkit.analysis.value_ranges import uniform
from onnxkit.graph import schemas, traits
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.cutting import (
    as_scalar,
    filled,
    joined,
    known_axis,
    padded,
    positions,
    sum_of,
    viewed,
)
from onnxkit.rules.lowering.sizes import known_shape, known_type, product_of, size_of, sizes_of
from onnxkit.shapes import dims

_DEEPEST = 150


def _places(b: Builder, non_zero: ir.Node) -> list[ir.Value]:
    """The values that list the chosen places, one to a row."""
    found = non_zero.outputs[0]
    depth, count = known_shape(b, found)
    turned = [reader.outputs[0] for reader in b.readers(found, "Transpose") if permutation(b, reader) == [1, 0]]
    views = [found] if depth == 1 else turned
    for view in views:
        views += [reader.outputs[0] for reader in b.readers(view, *traits.RESHAPE_OPS) if first(reader) is view]
        if view is found:
            views += turned
    return [view for view in views if b.shape(view) == (count, depth) or (depth == 1 and b.shape(view) == (count,))]


def _uncut(b: Builder, rows: ir.Value) -> ir.Value | None:
    """The list of which these are the first rows."""
    if (cut := b.producer(rows, "Slice")) is None or b.axes(cut, b.rank(rows), [0]) != [0]:
        return None
    return first(cut) if b.attribute(cut, "starts") == [0] and b.attribute(cut, "steps", [1]) == [1] else None


class _MaskedRows:
    """Recomputes lists that have a row for each chosen place, as lists that have one for every place of the mask."""

    def __init__(self, b: Builder, non_zero: ir.Node, swaps: dict[ir.Value, ir.Value]) -> None:
        self._b, self._swaps = b, swaps
        self.places = _places(b, non_zero)
        self.mask = b.Cast(first(non_zero), to=ir.DataType.BOOL)
        self.count = known_shape(b, non_zero.outputs[0])[1]
        self._sizes = sizes_of(b, self.mask)
        self._total = product_of(b, *self._sizes)
        self._dense: dict[ir.Value, ir.Value] = {}
        self._depth = 0

    def whole(self, value: ir.Value) -> ir.Value:
        """A tensor that the places index, after the updates that are already lowered."""
        if known_shape(self._b, value)[: len(self._sizes)] != known_shape(self._b, self.mask):
            raise UnbuildableError("its mask may not have the shape of what it selects from")
        return self._swaps.get(value, value)

    def in_place(self, rows: ir.Value) -> ir.Value:
        """The rows, laid out as the mask is."""
        dense = self._every_row(rows)
        return viewed(self._b, dense, *self._sizes, *sizes_of(self._b, dense)[1:])

    def _every_row(self, rows: ir.Value) -> ir.Value:
        if rows not in self._dense:
            if self._depth > _DEEPEST:
                raise UnbuildableError("too many nodes compute its update")
            self._depth += 1
            self._dense[rows] = self._recomputed(rows) or self._dealt(rows)
            self._depth -= 1
        return self._dense[rows]

    def _dealt(self, rows: ir.Value) -> ir.Value:
        """The rows, handed to the chosen places in order."""
        b = self._b
        flags = b.Cast(viewed(b, self.mask, self._total), to=ir.DataType.INT32)
        # One row may be broadcast to all the places. With none, each reads a spare row at -1.
        last = as_scalar(b, sum_of(b, size_of(b, rows, 0), -1), ir.DataType.INT32)
        return b.Gather(padded(b, rows, {0: (0, 1)}), b.Min(b.Sub(b.CumSum(flags, 0), flags), last))

    def _recomputed(self, rows: ir.Value) -> ir.Value | None:
        b = self._b
        count, *rest = known_shape(b, rows)
        if (source := b.producer(rows)) is None or source.domain or count != self.count:
            return None
        if source.op_type == "GatherND" and source.inputs[1] in self.places and not b.attribute(source, "batch_dims"):
            whole = self.whole(first(source))
            return viewed(b, whole, self._total, *sizes_of(b, whole)[len(self._sizes) :])
        if (longer := _uncut(b, rows)) is not None:
            return self._every_row(longer)
        if (row_sizes := dims.static(rest)) is not None and (dense := self._resized(source, row_sizes)) is not None:
            return dense
        if source.op_type == "ScatterND":
            return self._written_within_rows(source)
        lane = next((lane for lane in lanes(b, source, b.shape) if self._runs_along_rows(source, lane)), None)
        return None if lane is None or not _is_harmless(b, source) else self._rebuilt(source, lane)[rows.index() or 0]

    def _resized(self, source: ir.Node, row_sizes: list[int]) -> ir.Value | None:
        """For the ops that spell out the number of rows."""
        b, given, sizes = self._b, first(source), (self._total, *row_sizes)
        if source.outputs[0] in self.places:
            return viewed(b, joined(b, list(self._coordinates()), len(self._sizes)), *sizes)
        if source.op_type == "ConstantOfShape":
            fill = b.attribute(source, "value")
            return filled(b, b.constant(0 if fill is None else fill.numpy().item(), b.dtype(source.outputs[0])), *sizes)
        if source.op_type == "Expand":
            is_shared = len(known_shape(b, given)) < len(sizes) or known_shape(b, given)[0] == 1
            return filled(b, given if is_shared else self._every_row(given), *sizes)
        if source.op_type in traits.RESHAPE_OPS and known_shape(b, given)[:1] == (self.count,):
            return viewed(b, self._every_row(given), *sizes)
        return None

    def _coordinates(self) -> Iterator[ir.Value]:
        for axis, size in enumerate(self._sizes):
            yield filled(self._b, positions(self._b, size, ir.DataType.INT64, len(self._sizes) - axis), *self._sizes, 1)

    def _runs_along_rows(self, node: ir.Node, lane: Lane) -> bool:
        ranks = [(lane.result_axis(index), self._b.rank(value)) for index, value in enumerate(node.outputs)]
        ranks += [(axis, self._b.rank(value)) for value, axis in _operands_along(node, lane)]
        return all(rank is not None and (axis == 0 or axis <= -rank) for axis, rank in ranks)

    def _rebuilt(self, node: ir.Node, lane: Lane) -> tuple[ir.Value, ...]:
        b, operands = self._b, list(node.inputs)
        for position, axis in lane.axes.items():
            if position < len(operands) and (value := operands[position]) is not None:
                shape = known_shape(b, value)
                if axis >= -len(shape) and shape and not (shape[0] == 1 and position in lane.broadcasting):
                    operands[position] = self._every_row(value)
        if node.op_type in ("Gather", "GatherElements") and 1 in lane.axes:
            operands[1] = _within_range(b, node, operands[1])
        results: tuple[ir.Value, ...] = getattr(b, node.op_type)(
            *operands, outputs=len(node.outputs), **b.attributes(node)
        )
        return results

    def _written_within_rows(self, scatter: ir.Node) -> ir.Value | None:
        """torch writes `rows[:, k] = v` as a ScatterND at the number of each row and a constant."""
        b, (data, indices, updates) = self._b, inputs(scatter)
        pairs = b.producer(indices, "Concat")
        if pairs is None or len(pairs.inputs) != 2 or b.shape(indices) != (self.count, 1, 2):
            return None
        numbers, column = inputs(pairs)
        if known_axis(b, pairs, 3) != 2 or not self._counts_rows(numbers) or uniform(b, column) is None:
            return None
        places = b.Concat(positions(b, self._total, ir.DataType.INT64, 2), self._every_row(column), axis=2)
        return b.like(scatter, self._every_row(data), places, self._every_row(updates))

    def _counts_rows(self, value: ir.Value) -> bool:
        b = self._b
        if (view := b.producer(value, *traits.RESHAPE_OPS)) is not None:
            return self._counts_rows(first(view))
        numbers = b.producer(value, "Range")
        return numbers is not None and [b.elements(bound) for bound in inputs(numbers)] == [[0], [self.count], [1]]


def _operands_along(node: ir.Node, lane: Lane) -> Iterator[tuple[ir.Value, int]]:
    for position, value in enumerate(node.inputs):
        if value is not None and position in lane.axes:
            yield value, lane.axes[position]


def _is_harmless(b: Builder, node: ir.Node) -> bool:
    """Whether rows that were not chosen can neither make the node fail nor change the others."""
    if node.op_type in ("Div", "Mod"):
        return known_type(b, node.outputs[0]).is_floating_point()
    has_indices = node.op_type in ("GatherND", "ScatterElements", *traits.RECURRENT_OPS)
    return not has_indices and not b.attribute(node, "training_mode") and schemas.is_deterministic(node, b.opset)


def _within_range(b: Builder, gather: ir.Node, indices: ir.Value | None) -> ir.Value:
    """A row that was not chosen may hold any index."""
    size = size_of(b, first(gather), known_axis(b, gather, len(known_shape(b, first(gather)))))
    length = as_scalar(b, size, known_type(b, inputs(gather)[1]))
    return b.Min(b.Max(indices, b.Neg(length)), b.Sub(length, 1))


def _chosen_by_rows(b: Builder, mask: ir.Value, updates: ir.Value, swaps: dict[ir.Value, ir.Value]) -> ir.Value | None:
    """torch writes rows as their flattened elements, under a mask of the rows that it expands over those."""
    flattening, expansion = b.producer(updates, "Reshape"), b.producer(mask, "Expand")
    view = expansion and b.producer(first(expansion), "Unsqueeze", "Reshape")
    if flattening is None or view is None or b.rank(updates) != 1:
        return None
    rows, outer, shape = first(flattening), known_shape(b, first(view)), known_shape(b, mask)
    if shape[: len(outer)] != outer or b.shape(view.outputs[0]) != (*outer, *[1] * (len(shape) - len(outer))):
        return None
    for non_zero in b.readers(first(view), "NonZero"):
        selection = _MaskedRows(b, non_zero, swaps)
        if b.shape(rows) == (selection.count, *shape[len(outer) :]):
            return selection.in_place(rows)
    return None


@lowering("NonZero")
def lower_masked_update(b: Builder, node: ir.Node) -> Replacement:
    """A NonZero whose places are only written to is a Where. The update may be computed, row by row, from them."""
    swaps: dict[ir.Value, ir.Value] = {}
    places = _places(b, node) if known_shape(b, first(node)) else []
    scatters = [reader for value in places for reader in b.readers(value, "ScatterND") if reader.inputs[1] is value]
    if not scatters or any(b.rank(inputs(scatter)[1]) != 2 for scatter in scatters):
        return b.decline("the size of its result depends on the data, and it serves no masked update")
    if any(b.attribute(scatter, "reduction", "none") != "none" for scatter in scatters):
        return b.decline("its update is a reduction")
    selection = _MaskedRows(b, node, swaps)
    for scatter in scatters:
        data, _, updates = inputs(scatter)
        rows = _uncut(b, updates) or updates  # ScatterND fails unless it has a row for each place
        written = _chosen_by_rows(b, first(node), rows, swaps) or selection.in_place(rows)
        depth, rank = len(known_shape(b, selection.mask)), len(known_shape(b, data))
        mask = b.Unsqueeze(selection.mask, axes=range(depth, rank)) if rank > depth else selection.mask
        swaps[scatter.outputs[0]] = b.Where(mask, written, selection.whole(data))
    return swaps
