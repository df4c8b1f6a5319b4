"""Computes only the rows that are used."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.analysis.regions import data_inputs, rebuilt, region_above
from onnxkit.analysis.slices import slice_windows
from onnxkit.graph import traits
from onnxkit.rewrite import Builder, Replacement, rule
from onnxkit.shapes import dims

_NORMS = ("LayerNormalization", "RMSNormalization")
_SOFTMAXES = ("Softmax", "LogSoftmax")


@rule("Gather", "GatherND", "Slice", late=True)
def take_rows_early(b: Builder, node: ir.Node) -> Replacement:
    """Taking one token moves up through dense layers, norms, Softmax and elementwise ops that nothing else reads.

    A classifier's last feed-forward layer then runs on the class token alone, and a decoder's output layer on
    the last token of each row. It may add one node.
    """
    shape = b.shape(first(node))
    axis = None if shape is None or len(shape) < 2 else _narrowed_axis(b, node, shape)
    if shape is None or axis is None or axis == len(shape) - 1:
        return None

    # GatherND does not broadcast its batch.
    kept = slice(0 if node.op_type == "GatherND" else axis, axis + 1)

    def is_below_axis(value: ir.Value) -> bool:
        return (rank := b.rank(value)) is not None and rank < len(shape) - axis

    def spans_axis(value: ir.Value) -> bool:
        own = b.shape(value) or ()
        return len(own) == len(shape) and own[kept] == shape[kept]

    def joins(inner: ir.Node) -> bool:
        if (b.shape(inner.outputs[0]) or ())[:-1] != shape[:-1] or not _works_on_rows(b, inner, len(shape)):
            return False
        return all(is_below_axis(value) or spans_axis(value) for value in data_inputs(inner))

    def bring_in(value: ir.Value) -> ir.Value:
        return value if is_below_axis(value) else b.like(node, value, *node.inputs[1:])

    def on_last_axis(inner: ir.Node) -> dict[str, object]:
        if inner.op_type in traits.REDUCE_OPS:  # before 1.32, onnxruntime ignores a negative axis of an empty tensor
            return {"axes": [(b.rank(node.outputs[0]) or 0) - 1]}
        return {"axis": -1} if inner.op_type in (*_NORMS, *_SOFTMAXES) else {}

    region = region_above(b, first(node), joins, lambda inner: inner.op_type == "MatMul")
    result = rebuilt(b, region, bring_in, on_last_axis)
    return result if result is not None and b.saves(result) >= -1 else None


def _narrowed_axis(b: Builder, node: ir.Node, shape: dims.Shape) -> int | None:
    """The axis of which the node takes at most one element."""
    if node.op_type == "Gather":
        axis = axis_of(b, node, len(shape)) if b.shape(inputs(node)[1]) in ((), (1,)) else None
    elif node.op_type == "GatherND":
        takes_one_a_row = b.attribute(node, "batch_dims") == 1 and (b.shape(inputs(node)[1]) or ())[1:] == (1,)
        axis = 1 if takes_one_a_row else None
    else:
        windows = slice_windows(b, node) if len(b.sizes(node, "starts") or ()) == 1 else None
        axis = next((axis for axis, taken in (windows or {}).items() if dims.at_least(1, taken.length)), None)
    return None if axis is None or shape[axis] == 1 else axis


def _works_on_rows(b: Builder, node: ir.Node, rank: int) -> bool:
    if node.op_type == "MatMul":
        return b.tensor(node.inputs[1]) is not None and b.rank(inputs(node)[1]) == 2
    if node.op_type in _SOFTMAXES:
        return b.opset >= 11 and axis_of(b, node, rank) == rank - 1
    if node.op_type in _NORMS:
        return axis_of(b, node, rank) == rank - 1 and all(b.rank(value) == 1 for value in inputs(node)[1:])
    if node.op_type in traits.REDUCE_OPS:
        return b.opset >= 11 and b.rank(first(node)) == rank and b.axes(node, rank) == [rank - 1]
    return node.op_type in traits.ELEMENTWISE_OPS
