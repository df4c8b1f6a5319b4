"""Carries the batch through ops whose indices reach along its axis."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import axis_of
from onnxkit.passes.edit.dynamic.rows import BatchPlace, Rows
from onnxkit.passes.edit.dynamic.walker import Walker, built
from onnxkit.rewrite.arguments import UnbuildableError

INDEXING = ("Gather", "GatherND", "ScatterND")
_FIRST, _LAST = 0, -1


def index_each_row(walker: Walker, rows: Rows, node: ir.Node) -> None:
    """Rebuild a node whose indices are those of one row. The batch gets a further axis, which they do not reach."""
    new, batch_axis = _with_batch_apart(walker, rows, node)
    shape = walker.shape(new)
    rows.places[new] = BatchPlace(batch_axis % len(shape))
    row = shape[1:] if batch_axis == _FIRST else shape[:-1]
    if not row:
        walker.refuse(node, "makes a scalar, which has no axis for the batch")
    place = BatchPlace(row.index(1) if 1 in row else 0)
    result = node.outputs[0]
    walker.rewriter.replace(result, rows.moved(new, place, row, is_own=True))
    rows.places[walker.known(result, rows.batched(row, place.axis))] = place


def _with_batch_apart(walker: Walker, rows: Rows, node: ir.Node) -> tuple[ir.Value, int]:
    """The node's result with a further axis for the batch, and whether that is the first or the last."""
    b = walker.b
    data, indices = map(built, node.inputs[:2])
    rank = len(walker.shape(data))
    axis = (axis_of(b, node, rank) or 0) if node.op_type == "Gather" else b.attribute(node, "batch_dims", 0)
    if rows.old_size > 1:
        indices = _of_the_first_row(walker, rows, node, axis)

    def apart(value: ir.Value, batch_axis: int) -> ir.Value:
        shape = (1, *rows.row_shape(value)) if batch_axis == _FIRST else (*rows.row_shape(value), 1)
        if value in rows.places:
            return rows.moved(value, BatchPlace(batch_axis), shape, is_own=True)
        return walker.expanded(walker.reshaped(value, shape), batch_axis, rows.batch)

    if node.op_type == "ScatterND":
        if indices in rows.places:
            walker.refuse(node, "scatters at indices that depend on the batch")
        return b.like(node, apart(data, _LAST), indices, apart(built(node.inputs[2]), _LAST)), _LAST
    if indices not in rows.places:
        if node.op_type == "Gather":
            return b.like(node, apart(data, _FIRST), indices, axis=axis + 1), _FIRST
        return b.like(node, apart(data, _LAST), indices), _LAST
    if b.opset < 12:
        walker.refuse(node, "needs opset 12 to index each row alone; put --opset 12 first")
    if node.op_type == "GatherND":
        return b.GatherND(apart(data, _FIRST), apart(indices, _FIRST), batch_dims=axis + 1), _FIRST
    # Gather has no batch_dims, so GatherND picks along the axis after the batch, and a Transpose puts the picks back.
    other_axes = [other + 1 for other in range(rank) if other != axis]
    index_rank = len(walker.shape(indices))
    picks = b.Cast(b.Unsqueeze(apart(indices, _FIRST), axes=[-1]), to=ir.DataType.INT64.value)
    picked = b.GatherND(b.Transpose(apart(data, _FIRST), perm=[0, axis + 1, *other_axes]), picks, batch_dims=1)
    rest = range(1 + index_rank, index_rank + rank)
    return b.Transpose(picked, perm=[0, *rest[:axis], *range(1, 1 + index_rank), *rest[axis:]]), _FIRST


def _of_the_first_row(walker: Walker, rows: Rows, node: ir.Node, axis: int) -> ir.Value:
    """The first row's indices, if they are constants by which each row picks the same from itself, as in a mask."""
    data = built(node.inputs[0])
    array = walker.b.array(node.inputs[1])
    if array is not None and node.op_type != "ScatterND" and (axis, rows.places.get(data)) == (0, BatchPlace(0)):
        length = rows.row_shape(data)[0]
        is_nd = node.op_type == "GatherND"
        if isinstance(length, int) and array.ndim > is_nd and len(array) == rows.old_size:
            own = array.copy()
            along = np.moveaxis(own[..., 0] if is_nd else own, 0, -1)
            along -= np.arange(rows.old_size) * length
            if (own == own[:1]).all() and along.min() >= 0 and along.max() < length:
                return walker.b.constant(own[:1])
    raise UnbuildableError("it picks from the batch by its indices; if constants decide those, slim the model first")
