"""Mends what an engine objects to in a model's declarations, which no node is to blame for."""

from __future__ import annotations

import re

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.graph.names import Names
from onnxkit.shapes.annotate import forget_shapes
from onnxkit.shapes.facts import PLACEHOLDERS


def untie_placeholders(model: ir.Model) -> None:
    """Take the names off sizes that are called `?` or the like. TensorRT holds all sizes of one name equal."""
    for graph in walk.graphs(model.graph):
        for value in walk.own_values(graph):
            if value.shape is not None and any(map(_is_placeholder, value.shape)):
                value.shape = ir.Shape([None if _is_placeholder(size) else size for size in value.shape])


def declare_plainly(model: ir.Model) -> None:
    """Store no shape that an engine could fail to prove, and name each input's sizes so that tract can parse them."""
    untie_placeholders(model)
    forget_shapes(model.graph)
    labels = {str(size) for value in model.graph.inputs for size in value.shape or () if not isinstance(size, int)}
    names = Names(labels)
    plain = {label: names.unused(_identifier(label)) for label in sorted(labels) if not label.isidentifier()}

    def declared(value: ir.Value, axis: int, size: int | ir.SymbolicDim) -> int | str:
        if _is_named(size):
            return plain.get(str(size), str(size))
        number = _number(size)
        return names.unused(_identifier(f"{value.name}_{axis}")) if number is None else number

    for value in model.graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape([declared(value, axis, size) for axis, size in enumerate(value.shape)])
    for value in (value for graph in walk.graphs(model.graph) for value in graph.outputs):
        if value.shape is not None and not value.is_graph_input():
            value.shape = ir.Shape(list(map(_number, value.shape)))


def _is_named(size: int | ir.SymbolicDim) -> bool:
    return not isinstance(size, int) and size.value is not None


def _is_placeholder(size: int | ir.SymbolicDim) -> bool:
    return _is_named(size) and str(size) in PLACEHOLDERS


def _number(size: int | ir.SymbolicDim) -> int | None:
    return size if isinstance(size, int) and size >= 0 else None


def _identifier(label: str) -> str:
    return re.sub(r"\W+|^(?=\d)", "_", label)
