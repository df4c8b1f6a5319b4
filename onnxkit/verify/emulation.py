"""Runs half precision as hardware that really rounds would."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

import onnx_ir as ir

from onnxkit.graph import edges, tensors, walk
from onnxkit.graph.retype import retype_attributes, with_element
from onnxkit.graph.tensors import Tensor
from onnxkit.io.copy import copy
from onnxkit.rewrite import VERBATIM, Rewriter
from onnxkit.shapes.facts import Facts

_FLOAT = ir.DataType.FLOAT
_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_CONVERTED_SHARE = 0.25
"""Exact rewrites also shift the types' shares in a model of mixed precision, but by less than this."""


def half_type(model: ir.Model) -> ir.DataType | None:
    """The half type that the main graph computes in, if any."""
    facts = Facts(model.graph)
    types = {facts[value].dtype for node in walk.nodes(model.graph) for value in node.outputs}
    return next((half for half in _HALF_TYPES if half in types), None)


def converted_to(original: ir.Model, result: ir.Model) -> ir.DataType | None:
    """The half type that the result has where the original has wider floats, if it has one."""
    theirs = _type_shares(result)
    halves = [half for half in _HALF_TYPES if theirs.get(half)]
    ours = _type_shares(original) if halves else {}
    for half in halves:
        if not ours.get(half) or theirs[half] - ours[half] >= _CONVERTED_SHARE:
            return half
    return None


def _type_shares(model: ir.Model) -> dict[ir.DataType, float]:
    """The share of each type among the float tensors that the outputs are computed from."""
    facts = Facts(model.graph)
    needed = walk.ancestors(model.graph.outputs, reads=walk.data_operands)
    nodes = [inner for node in needed for inner in walk.with_bodies(node)]
    values = {value for node in nodes for value in (*walk.data_operands(node), *node.outputs)}
    types = (facts[value].dtype or value.dtype for value in values)
    counts = Counter(dtype for dtype in types if dtype is not None and dtype.is_floating_point())
    return {dtype: count / counts.total() for dtype, count in counts.items()}


def with_rounding(model: ir.Model, half: ir.DataType, only: Collection[str] | None = None) -> ir.Model:
    """A float32 copy that rounds each half tensor, or `only` these. onnxruntime's CPU provider mostly skips that."""
    model = copy(model)
    facts = Facts(model.graph)
    values = [value for graph in walk.graphs(model.graph) for value in walk.own_values(graph)]
    halves = [value for value in values if (facts[value].dtype or value.dtype) == half]
    rounded = [value for value in halves if facts[value].container is None and value.const_value is None]
    rounded = [value for value in rounded if only is None or value.name in only]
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
