"""Carries the batch through ops whose indices reach along its axis."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import axis_of
from onnxkit.passes.edit.dynamic.rows import Place, Rows
from onnxkit.passes.edit.dynamic.walker import Walker, built
from onnxkit.rewrite.arguments import UnbuildableError

INDEXING = ("Gather", "GatherND", "ScatterND")


def index_each_row(walker: Walker, rows: Rows, node: ir.Node) -> None:
    """The indices are those of one row, so the batch gets a further axis, first or last, which they do not reach."""
    b, (data, indices) = walker.b, map(built, node.inputs[:2])
    rank = len(walker.shape(data))
    axis = (axis_of(b, node, rank) or 0) if node.op_type == "Gather" else b.attribute(node, "batch_dims", 0)
    if rows.old_size > 1:
        indices = _of_the_first_row(walker, rows, node, axis)

    def with_batch(value: ir.Value, at: int) -> ir.Value:
        shape = (1, *rows.row_shape(value)) if at == 0 else (*rows.row_shape(value), 1)
        if value in rows.places:
            return rows.moved(value, Place(at), shape, is_own=True)
        return walker.expanded(walker.reshaped(value, shape), at, rows.batch)

    if node.op_type == "ScatterND":
        if indices in rows.places:
            walker.refuse(node, "scatters at indices that depend on the batch")
        new, at = b.like(node, with_batch(data, -1), indices, with_batch(built(node.inputs[2]), -1)), -1
    elif indices not in rows.places:
        at = 0 if node.op_type == "Gather" else -1
        new = b.like(node, with_batch(data, at), indices, **({} if at else {"axis": axis + 1}))
    elif b.opset < 12:
        walker.refuse(node, "needs opset 12 to index each row alone; put --opset 12 first")
    elif node.op_type == "GatherND":
        new, at = b.GatherND(with_batch(data, 0), with_batch(indices, 0), batch_dims=axis + 1), 0
    else:
        others, count = [it + 1 for it in range(rank) if it != axis], len(walker.shape(indices))
        picks = b.Cast(b.Unsqueeze(with_batch(indices, 0), axes=[-1]), to=ir.DataType.INT64.value)
        picked = b.GatherND(b.Transpose(with_batch(data, 0), perm=[0, axis + 1, *others]), picks, batch_dims=1)
        rest = range(1 + count, count + rank)
        new, at = b.Transpose(picked, perm=[0, *rest[:axis], *range(1, 1 + count), *rest[axis:]]), 0
    rows.places[new] = Place(at % len(shape := walker.shape(new)))
    if not (row := shape[1:] if at == 0 else shape[:-1]):
        walker.refuse(node, "makes a scalar, which has no axis for the batch")
    place = Place(row.index(1) if 1 in row else 0)
    walker.rewriter.replace(result := node.outputs[0], rows.moved(new, place, row, is_own=True))
    rows.places[walker.known(result, rows.batched(row, place.axis))] = place


def _of_the_first_row(walker: Walker, rows: Rows, node: ir.Node, axis: int) -> ir.Value:
    """For constant indices by which each row picks the same from itself, as transformers' masks do."""
    data, array = built(node.inputs[0]), walker.b.array(node.inputs[1])
    if array is not None and node.op_type != "ScatterND" and (axis, rows.places.get(data)) == (0, Place(0)):
        length, is_nd = rows.row_shape(data)[0], node.op_type == "GatherND"
        if isinstance(length, int) and array.ndim > is_nd and len(array) == rows.old_size:
            own = array.copy()
            along = np.moveaxis(own[..., 0] if is_nd else own, 0, -1)
            along -= np.arange(rows.old_size) * length
            if (own == own[:1]).all() and along.min() >= 0 and along.max() < length:
                return walker.b.constant(own[:1])
    raise UnbuildableError("it picks from the batch by its indices; if constants decide those, slim the model first")
