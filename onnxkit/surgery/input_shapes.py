"""Fixes the shapes of a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TypeAlias

import onnx_ir as ir

from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph import walk
from onnxkit.graph.tensors import shape_of
from onnxkit.io.types import VerbatimType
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
    for label in sizes:
        if label not in labels:
            raise unknown_name("input dimension", label, filter(None, labels))
    bound, overrides_numbers = {label: _size(label, size) for label, size in sizes.items()}, False
    for name, shape in shapes.items():
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        overrides_numbers |= _set_shape(inputs[name], shape, None if distinct_dims else bound)
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(
                [dim if isinstance(dim, int) else bound.get(dim.value or "", dim) for dim in value.shape]
            )
    if overrides_numbers:  # so whatever else was declared for the old numbers is stale
        carried = (value for body in walk.graphs(graph) if body is not graph for value in body.inputs)
        for value in (*carried, *(value for node in walk.nodes(graph) for value in node.outputs)):
            value.shape = value.shape and ir.Shape([None] * len(value.shape))
    _update_outputs(model)


def _set_shape(value: ir.Value, shape: Sequence[Size], bound: dict[str, int] | None) -> bool:
    """True if a size that was a number changed. Numbers for named dimensions are added to `bound`."""
    if isinstance(value.type, VerbatimType):
        raise OptionError(f"input {value.name!r} is not a tensor, so it has no shape to set")
    shape = [size if size is None or isinstance(size, str) else _size(value.name or "", size, -1) for size in shape]
    old = list(value.shape) if value.shape is not None else [ir.SymbolicDim(None)] * len(shape)
    if len(old) != len(shape):
        raise OptionError(f"input {value.name!r} has {len(old)} axes, but {len(shape)} sizes were given")
    new = [before if size in (None, -1) else size for before, size in zip(old, shape, strict=True)]
    for before, size in zip(old, shape, strict=True):
        if isinstance(size, int) and size != -1:
            label = "" if isinstance(before, int) else before.value or ""
            if bound is not None and label not in PLACEHOLDERS and bound.setdefault(label, size) != size:
                raise OptionError(f"dimension {label!r} is set to both {bound[label]} and {size}")
    if (default := value.const_value) is not None and any(
        isinstance(size, int) and size != held for size, held in zip(new, shape_of(default), strict=False)
    ):
        raise OptionError(f"input {value.name!r} has a stored default of shape {list(shape_of(default))}")
    value.shape = ir.Shape(new)
    return any(
        isinstance(before, int) and before >= 0 and before != size for before, size in zip(old, new, strict=True)
    )


def _size(name: str, size: int, least: int = 0) -> int:
    if not isinstance(size, Integral) or not least <= size <= dims.LARGEST_SIZE:
        raise OptionError(f"a size of {name!r} must be a whole number from 0 to {dims.LARGEST_SIZE}, not {size!r}")
    return int(size)


def _update_outputs(model: ir.Model) -> None:
    facts = Facts(model.graph)
    for value in model.graph.outputs:
        if not value.is_graph_input():
            describe(facts, value, keep_names=True)
    if facts.infer_all().contradictions:
        demand = facts.contradictions[0]
        needs = f"{demand.left} {demand.relation} {demand.right}"
        raise OptionError(f"the model cannot run at these sizes: {walk.describe(demand.node)} needs that {needs}")
