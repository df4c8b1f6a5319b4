"""Runs half precision as hardware that really rounds would."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph import edges, tensors, walk
from onnxkit.graph.retype import retype_attributes, with_element
from onnxkit.graph.tensors import Tensor
from onnxkit.io.copy import copy
from onnxkit.rewrite import VERBATIM, Rewriter
from onnxkit.shapes.facts import Facts

_FLOAT = ir.DataType.FLOAT


def half_type(model: ir.Model) -> ir.DataType | None:
    """The half type that the main graph computes in, if any."""
    facts = Facts(model.graph)
    types = {facts[value].dtype for node in walk.nodes(model.graph) for value in node.outputs}
    return next((half for half in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) if half in types), None)


def with_rounding(model: ir.Model, half: ir.DataType) -> ir.Model:
    """A float32 copy that rounds each half tensor. onnxruntime's CPU provider skips that between most nodes."""
    model = copy(model)
    facts = Facts(model.graph)
    values = [value for graph in walk.graphs(model.graph) for value in walk.own_values(graph)]
    halves = [value for value in values if (facts[value].dtype or value.dtype) == half]
    rounded = [value for value in halves if facts[value].container is None and value.const_value is None]
    for node in walk.nodes(model.graph):
        retype_attributes(node, half, _FLOAT, _widened)
    for value in halves:
        value.type = with_element(value.type, _FLOAT) if value.type else None
        if value.const_value is not None:
            value.const_value = _widened(value.const_value)
    with Rewriter(model, VERBATIM) as rewriter:
        for value in filter(edges.is_read, rounded):
            b = rewriter.after(value)
            rewriter.replace(value, b.Cast(b.Cast(value, to=half.value), to=_FLOAT.value))
    return model


def _widened(tensor: Tensor) -> Tensor:
    return tensors.derived(lambda array: array, [tensor], _FLOAT, tensors.shape_of(tensor))
