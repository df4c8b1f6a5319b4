"""Finds the values whose padded rows may be NaN, because a Softmax before them meets only -inf, or a division 0."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, tensors, traits, walk

_KEEP_INFINITY = (
    traits.VIEW_OPS
    | {"Add", "Sub", "Sum", "Mul", "Div", "Neg", "Min", "Where", "Cast", "CastLike", "Identity", "If"}
    | {"Expand", "Tile", "Concat", "Slice", "Split", "Gather", "Trilu", "Pad", "ScatterND", "ScatterElements"}
)
_KEEP_ZERO = (
    traits.VIEW_OPS
    | traits.COMPARISON_OPS
    | {"ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum", "ReduceSumSquare", "Abs", "Neg", "Pow", "Sqrt"}
    | {"Mul", "MatMul", "Relu", "Cast", "CastLike", "Identity", "Expand", "Tile", "Concat", "Slice", "Split", "Gather"}
)
"""An Add, a Max or a Clip is how models keep a divisor above 0."""
_CHOICES = ("Where", "Not", "And", "Or")
_DIVISIONS = ("Div", "Reciprocal")
_CHOOSE_BY = {"Where": 0, "Gather": 1, "ScatterND": 1, "ScatterElements": 1}
"""The ops that place elements by another operand, with its position."""
_LARGEST_SCANNED = 1 << 16


def nan_prone_values(model: ir.Model) -> set[ir.Value]:
    """Any input may be padded with 0, or be a mask that holds -inf.

    A mask that follows from sizes alone, as a causal one does, is taken to leave something of each row.
    """
    rows = _RowContents(model)
    for node in walk.nodes(model.graph):
        if node.op_type not in traits.SIZE_OPS:
            rows.follow(node)
    return rows.nan


class _RowContents:
    """What whole rows of each value may hold."""

    def __init__(self, model: ir.Model) -> None:
        graphs = list(walk.graphs(model.graph))
        stored = (value for graph in graphs for value in graph.initializers.values())
        self._fed = {value for graph in graphs for value in graph.inputs}
        self._zero = set(self._fed)
        self._hidden = {value for value in model.graph.inputs if value.dtype and value.dtype.is_floating_point()}
        """The values in which the data decides where -inf stands."""
        self._infinite = self._hidden | {value for value in stored if _holds_infinity(constants.tensor_of(value))}
        self.nan: set[ir.Value] = set()

    def follow(self, node: ir.Node) -> None:
        op = node.op_type
        operands = {*filter(None, node.inputs), *(value for body in walk.subgraphs(node) for value in body.outputs)}
        reads_hidden = not self._hidden.isdisjoint(operands)
        if not self._fed.isdisjoint(operands):
            self._fed.update(node.outputs)
        if _makes_infinity(node) or (op in _KEEP_INFINITY and not self._infinite.isdisjoint(operands)):
            self._infinite.update(node.outputs)
            if reads_hidden or _is_placed_by_data(node, self._fed):
                self._hidden.update(node.outputs)
        keeps_zero = op in _KEEP_ZERO and not self._zero.isdisjoint(operands)
        if keeps_zero or (op == "Exp" and reads_hidden) or (op in _CHOICES and node.inputs[0] in self._fed):
            self._zero.update(node.outputs)
        divides_by_zero = op in _DIVISIONS and node.inputs[-1] in self._zero
        is_source = divides_by_zero or (op in traits.SOFTMAX_OPS and reads_hidden)
        if (is_source or not self.nan.isdisjoint(operands)) and not _replaces_nan(node):
            self.nan.update(node.outputs)


def _holds_infinity(tensor: tensors.Tensor | None) -> bool:
    if tensor is None or tensor.size > _LARGEST_SCANNED or not tensor.dtype.is_floating_point():
        return False
    return bool(np.isinf(tensor.numpy().astype(np.float64)).any())


def _makes_infinity(node: ir.Node) -> bool:
    if node.op_type == "Constant":
        return _holds_infinity(constants.tensor_of(node.outputs[0]))
    if node.op_type == "ConstantOfShape":
        return "value" in node.attributes and _holds_infinity(node.attributes["value"].value)
    return node.op_type == "Log"  # of a mask of zeros and ones


def _is_placed_by_data(node: ir.Node, fed: set[ir.Value]) -> bool:
    position = 0 if node.op_type == "Log" else _CHOOSE_BY.get(node.op_type)
    return position is not None and node.inputs[position] in fed


def _replaces_nan(node: ir.Node) -> bool:
    """Whether it is `Where(IsNaN(x), other, x)`, which torch puts after attention's Softmax."""
    if node.op_type != "Where" or node.inputs[0] is None:
        return False
    test = node.inputs[0].producer()
    return test is not None and test.op_type == "IsNaN" and test.inputs[0] is node.inputs[2]
