"""Fixes the shapes of a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import onnx_ir as ir

from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph import walk
from onnxkit.shapes import dims
from onnxkit.shapes.annotate import describe
from onnxkit.shapes.facts import PLACEHOLDERS, Facts

Size: TypeAlias = int | str | None
"""A number, a name for a dynamic size, or None or -1 to keep what the model declares."""


def fix_shapes(
    model: ir.Model, shapes: Mapping[str, Sequence[Size]], sizes: Mapping[str, int], distinct_dims: bool = False
) -> None:
    """Set whole input shapes, and named dimensions wherever they occur. The outputs' shapes follow.

    A number that a shape gives to a named dimension also fixes the other inputs that use the name.
    """
    graph = model.graph
    inputs = {value.name or "": value for value in graph.inputs}
    labels = dict.fromkeys(dim.value for value in graph.inputs for dim in value.shape or () if not isinstance(dim, int))
    for label, size in sizes.items():
        if label not in labels:
            raise unknown_name("input dimension", label, filter(None, labels))
        _require_size(label, size)
    bound, overrides_numbers = dict(sizes), False
    for name, shape in shapes.items():
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        overrides_numbers |= _set_shape(inputs[name], shape, {} if distinct_dims else bound)
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is not None and not (value.name in shapes and not sizes):
            value.shape = ir.Shape(
                [dim if isinstance(dim, int) else bound.get(dim.value or "", dim) for dim in value.shape]
            )
    if overrides_numbers:  # so whatever else was declared for the old numbers is stale
        for value in (value for node in walk.nodes(graph) for value in node.outputs):
            value.shape = value.shape and ir.Shape([None] * len(value.shape))
    _update_outputs(model)


def _set_shape(value: ir.Value, shape: Sequence[Size], bound: dict[str, int]) -> bool:
    """True if a size that was a number changed."""
    old = list(value.shape) if value.shape is not None else [ir.SymbolicDim(None)] * len(shape)
    if len(old) != len(shape):
        raise OptionError(f"input {value.name!r} has {len(old)} axes, but {len(shape)} sizes were given")
    new = [before if size in (None, -1) else size for before, size in zip(old, shape, strict=True)]
    for before, size in zip(old, shape, strict=True):
        if isinstance(size, int) and size != -1:
            _require_size(value.name or "", size)
            label = "" if isinstance(before, int) else before.value or ""
            if label not in PLACEHOLDERS and bound.setdefault(label, size) != size:
                raise OptionError(f"dimension {label!r} is set to both {bound[label]} and {size}")
    value.shape = ir.Shape(new)
    return any(
        isinstance(before, int) and before >= 0 and before != size for before, size in zip(old, new, strict=True)
    )


def _require_size(name: str, size: int) -> None:
    if not 0 <= size <= dims.LARGEST_SIZE:
        raise OptionError(f"a size of {name!r} must be between 0 and {dims.LARGEST_SIZE}, not {size}")


def _update_outputs(model: ir.Model) -> None:
    facts = Facts(model.graph)
    for value in model.graph.outputs:
        if not value.is_graph_input():
            describe(facts, value, keep_names=True)
    for node in model.graph:
        for value in node.outputs:
            facts[value]
    if facts.contradictions:
        demand = facts.contradictions[0]
        needs = f"{demand.left} {demand.relation} {demand.right}"
        raise OptionError(f"the model cannot run at these sizes: {walk.describe(demand.node)} needs that {needs}")
