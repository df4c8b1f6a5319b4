"""NonZero goes where it only serves `x[mask] = ...`, so that no size depends on the data."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs, permutation
from onnxkit.graph import traits
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.cutting import as_scalar, grouped, padded, sum_of, viewed
from onnxkit.rules.lowering.sizes import known_shape, known_type, size_of, sizes_of

_VIEW_OPS = ("Reshape", "Expand", "Slice")


class _Selection:
    """Recomputes lists that have a row for each chosen place, as tensors that have one for every place of the mask."""

    def __init__(self, b: Builder, non_zero: ir.Node, places: list[ir.Value]) -> None:
        self._b, self._places = b, places
        self._mask = b.Cast(first(non_zero), to=ir.DataType.BOOL)
        self._mask_shape, self._count = known_shape(b, self._mask), known_shape(b, non_zero.outputs[0])[1]
        self._dense: dict[ir.Value, ir.Value] = {}
        self.swaps: dict[ir.Value, ir.Value] = {}

    def replace(self, scatter: ir.Node) -> None:
        b, (data, _, updates) = self._b, inputs(scatter)
        if b.attribute(scatter, "reduction", "none") != "none":
            raise UnbuildableError("its update is a reduction")
        depth, rank = len(self._mask_shape), len(known_shape(b, data))
        mask = b.Unsqueeze(self._mask, axes=range(depth, rank)) if rank > depth else self._mask
        rows = self._uncut(updates) or updates  # ScatterND fails unless it has a row for each place
        self.swaps[scatter.outputs[0]] = b.Where(mask, self._at_every_place(rows), self._whole(data))

    def _uncut(self, rows: ir.Value) -> ir.Value | None:
        """The list of which these are the first rows."""
        b = self._b
        if (cut := b.producer(rows, "Slice")) is None or b.axes(cut, b.rank(rows), [0]) != [0]:
            return None
        return first(cut) if b.attribute(cut, "starts") == [0] and b.attribute(cut, "steps", [1]) == [1] else None

    def _whole(self, value: ir.Value) -> ir.Value:
        """A tensor that the places index."""
        if known_shape(self._b, value)[: len(self._mask_shape)] != self._mask_shape:
            raise UnbuildableError("its mask may not have the shape of what it selects from")
        return self.swaps.get(value, value)

    def _at_every_place(self, rows: ir.Value) -> ir.Value:
        if rows not in self._dense:
            self._dense[rows] = self._recomputed(rows) or self._dealt(rows)
        return self._dense[rows]

    def _recomputed(self, rows: ir.Value) -> ir.Value | None:
        b = self._b
        if (source := b.producer(rows)) is None or known_shape(b, rows)[0] != self._count:
            return None
        if source.op_type == "GatherND" and source.inputs[1] in self._places and not b.attribute(source, "batch_dims"):
            return self._whole(first(source))
        if source.op_type in _VIEW_OPS:
            return self._through_view(source)
        # An integer division at a place that is not chosen might be one by zero.
        is_division = source.op_type in ("Div", "Mod") and not known_type(b, rows).is_floating_point()
        if source.op_type not in traits.ELEMENTWISE_OPS or source.domain or is_division:
            return None
        return b.like(source, *(value and self._operand(value, rows) for value in source.inputs))

    def _through_view(self, view: ir.Node) -> ir.Value | None:
        b, given, rows = self._b, first(view), view.outputs[0]
        if view.op_type == "Expand":
            return self._operand(given, rows)
        if view.op_type == "Slice":
            return self._uncut(rows) and self._at_every_place(given)
        return self._at_every_place(given) if b.shape(given) == b.shape(rows) else None

    def _operand(self, value: ir.Value, rows: ir.Value) -> ir.Value:
        """One that is broadcast over the rows is the same at every place."""
        shape = known_shape(self._b, value)
        return value if len(shape) < len(known_shape(self._b, rows)) or shape[0] == 1 else self._at_every_place(value)

    def _dealt(self, rows: ir.Value) -> ir.Value:
        """The rows, handed to the chosen places in order."""
        b, sizes = self._b, sizes_of(self._b, self._mask)
        flags = b.Cast(grouped(b, self._mask, sizes), to=ir.DataType.INT32)
        earlier = viewed(b, b.Sub(b.CumSum(flags, 0), flags), *sizes)
        # One row may be broadcast to all the places. With none, each reads a spare row at -1.
        last = as_scalar(b, sum_of(b, size_of(b, rows, 0), -1), ir.DataType.INT32)
        return b.Gather(padded(b, rows, {0: (0, 1)}), b.Min(earlier, last))


@lowering("NonZero")
def lower_masked_update(b: Builder, node: ir.Node) -> Replacement:
    """A NonZero whose places are only written to, with values that may be read from such places, is a Where."""
    places = [
        reader.outputs[0] for reader in b.readers(node.outputs[0], "Transpose") if permutation(b, reader) == [1, 0]
    ]
    scatters = [reader for value in places for reader in b.readers(value, "ScatterND") if reader.inputs[1] is value]
    if not scatters or not known_shape(b, first(node)):
        return b.decline("the size of its result depends on the data, and it serves no masked update")
    selection = _Selection(b, node, places)
    for scatter in scatters:
        selection.replace(scatter)
    return selection.swaps
