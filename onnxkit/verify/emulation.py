"""Runs half precision as hardware that really rounds would."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxkit.graph import edges, tensors, walk
from onnxkit.graph.names import Names
from onnxkit.graph.retype import retype_attributes, with_element
from onnxkit.graph.tensors import Tensor
from onnxkit.io.load import load
from onnxkit.shapes.facts import Facts

_FLOAT = ir.DataType.FLOAT


def half_type(model: ir.Model) -> ir.DataType | None:
    """The half type that the main graph computes in, if any."""
    facts = Facts(model.graph)
    types = {facts[value].dtype for node in walk.nodes(model.graph) for value in node.outputs}
    return next((half for half in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) if half in types), None)


def with_rounding(model: ir.Model, half: ir.DataType) -> ir.Model:
    """A float32 copy that rounds each half tensor. onnxruntime's CPU provider skips that between most nodes."""
    model = load(model)
    facts, names = Facts(model.graph), Names.of(model.graph)
    values = [value for graph in walk.graphs(model.graph) for value in walk.own_values(graph)]
    halves = [value for value in values if (facts[value].dtype or value.dtype) == half]
    rounded = [value for value in halves if facts[value].container is None and value.const_value is None]
    for node in walk.nodes(model.graph):
        retype_attributes(node, half, _FLOAT, _widened)
    for value in halves:
        value.type = with_element(value.type, _FLOAT) if value.type else None
        if value.const_value is not None:
            value.const_value = _widened(value.const_value)
    for value in rounded:
        _round(value, half, names)
    return model


def _widened(tensor: Tensor) -> Tensor:
    return tensors.derived(lambda array: array, [tensor], _FLOAT, tensors.shape_of(tensor))


def _round(value: ir.Value, half: ir.DataType, names: Names) -> None:
    """A node's result keeps its name, so that it can be compared with the original's."""
    graph, producer = value.graph, value.producer()
    assert graph is not None
    if producer is None and (not edges.use_count(value) or not len(graph)):
        return
    other = ir.Value(name=names.fresh(f"{value.name}/rounding"), type=ir.TensorType(_FLOAT))
    if producer is None:
        edges.redirect(value, other)
        graph.insert_before(graph[0], list(_casts(value, other, half, names)))
    else:
        narrow, widen = _casts(value, other, half, names)
        graph.insert_after(producer, [narrow, widen])
        edges.swap_producers(value, other)
        edges.set_input(narrow, 0, other)


def _casts(source: ir.Value, result: ir.Value, half: ir.DataType, names: Names) -> Iterator[ir.Node]:
    between = ir.Value(name=names.fresh(f"{source.name}/half"), type=ir.TensorType(half))
    for value, output, dtype in ((source, between, half), (between, result, _FLOAT)):
        yield ir.Node("", "Cast", [value], [ir.AttrInt64("to", dtype.value)], outputs=[output], name="")
