"""Finds the values whose padded rows may be NaN, because a Softmax before them can meet a row of minus infinity."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, schemas, tensors, walk

_SOFTMAXES = ("Softmax", "LogSoftmax")
_READ_ONLY_SIZES = ("Shape", "Size")
_KEEP_INFINITY = (
    schemas.VIEW_OPS
    | {"Add", "Sub", "Sum", "Mul", "Div", "Neg", "Min", "Where", "Cast", "CastLike", "Identity", "If"}
    | {"Expand", "Tile", "Concat", "Slice", "Split", "Gather", "Trilu", "Pad", "ScatterND", "ScatterElements"}
)
_CHOOSE_BY = {"Where": 0, "Gather": 1, "ScatterND": 1, "ScatterElements": 1}
"""The ops that place elements by another operand, with its position."""
_LARGEST_SCANNED = 1 << 16


def nan_prone_values(model: ir.Model) -> set[ir.Value]:
    """A mask that follows from sizes alone, as a causal one does, is taken to leave something of each row."""
    fed = {value for graph in walk.graphs(model.graph) for value in graph.inputs}
    stored = (value for graph in walk.graphs(model.graph) for value in graph.initializers.values())
    infinite = {value for value in stored if _holds_infinity(constants.tensor_of(value))}
    masked: set[ir.Value] = set()
    prone: set[ir.Value] = set()
    for node in walk.nodes(model.graph):
        if node.op_type in _READ_ONLY_SIZES:
            continue
        operands = {*filter(None, node.inputs), *(value for body in walk.subgraphs(node) for value in body.outputs)}
        if not fed.isdisjoint(operands):
            fed.update(node.outputs)
        if _makes_infinity(node) or (node.op_type in _KEEP_INFINITY and not infinite.isdisjoint(operands)):
            infinite.update(node.outputs)
            if _is_placed_by_data(node, fed) or not masked.isdisjoint(operands):
                masked.update(node.outputs)
        is_source = node.op_type in _SOFTMAXES and not masked.isdisjoint(operands)
        if (is_source or not prone.isdisjoint(operands)) and not _replaces_nan(node):
            prone.update(node.outputs)
    return prone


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
