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


def set_shapes(
    model: ir.Model, shapes: Mapping[str, Sequence[Size]], sizes: Mapping[str, int], distinct_dims: bool = False
) -> None:
    """Declare the sizes, and infer those of the outputs. No node changes."""
    graph = model.graph
    inputs = {value.name or "": value for value in graph.inputs}
    labels = dimension_names(model)
    for label in sizes:
        if label not in labels:
            raise unknown_name("input dimension", label, labels)
    bound = {label: _size(label, size) for label, size in sizes.items()}
    overrides_numbers = False
    for name, shape in shapes.items():
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        overrides_numbers |= _set_shape(inputs[name], shape, None if distinct_dims else bound)
    for value in (*graph.inputs, *graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([_bound(value, axis, bound) for axis in range(len(value.shape))])
    if overrides_numbers:  # so whatever else was declared for the old numbers is stale
        carried = (value for body in walk.graphs(graph) if body is not graph for value in body.inputs)
        for value in (*carried, *(value for node in walk.nodes(graph) for value in node.outputs)):
            value.shape = value.shape and ir.Shape([None] * len(value.shape))
    _update_outputs(model)


def changed_sizes(model: ir.Model, shapes: Mapping[str, Sequence[Size]]) -> dict[tuple[ir.Value, int], int | str]:
    """The axes at which these shapes replace a number on which the model runs, each with its new size."""
    found: dict[tuple[ir.Value, int], int | str] = {}
    for value in walk.required_inputs(model):
        shape = shapes.get(value.name or "", ())
        if value.shape is None or len(shape) != len(value.shape):
            continue
        for axis, (old, new) in enumerate(zip(value.shape, shape, strict=True)):
            if not isinstance(old, int) or old <= 0 or new == old:
                continue
            if isinstance(new, str) and new not in PLACEHOLDERS:
                found[value, axis] = new
            elif isinstance(new, Integral) and int(new) > 0:
                found[value, axis] = int(new)
    if found and Facts(model.graph).infer_all().contradictions:
        return {}
    return found


def dimension_names(model: ir.Model) -> dict[str, None]:
    """The names of the inputs' dimensions, in order."""
    sizes = (size for value in model.graph.inputs for size in value.shape or ())
    return dict.fromkeys(size.value for size in sizes if not isinstance(size, int) and size.value)


def fixed_already(model: ir.Model, sizes: Mapping[str, int], is_cut: bool) -> list[str]:
    """The names that an earlier run may have replaced by their sizes. A slip from a name in use is a typo.

    After a cut, the inputs' sizes are only derived from those.
    """
    names = dimension_names(model)
    numbers = {size for value in model.graph.inputs for size in value.shape or () if isinstance(size, int)}
    gone = (name for name, size in sizes.items() if name not in names and (is_cut or size in numbers))
    return [name for name in gone if not any(_is_slip(name, other) for other in names if other not in sizes)]


def _is_slip(one: str, other: str) -> bool:
    """Whether two names differ only in case, by swapped letters, or by an inner letter. `seq_k` and `seq_q` do not."""
    short, long = sorted((one.lower(), other.lower()), key=len)
    if len(long) < 5 or any(letter.isdigit() for letter in long):
        return False
    swapped = (long[:index] + long[index + 1] + long[index] + long[index + 2 :] for index in range(len(long) - 1))
    dropped = (long[:index] + long[index + 1 :] for index in range(1, len(long) - 1) if long[index + 1].isalpha())
    return short in (long, *swapped, *dropped)


def _bound(value: ir.Value, axis: int, sizes: Mapping[str, int]) -> int | ir.SymbolicDim:
    """The axis' size once these dimensions are fixed. It stays open where a stored default would no longer fit."""
    assert value.shape is not None
    old = value.shape[axis]
    new = old if isinstance(old, int) else sizes.get(old.value or "", old)
    default = value.const_value
    if default is not None and shape_of(default)[axis : axis + 1] != (new,):
        return old
    return new


def _set_shape(value: ir.Value, shape: Sequence[Size], bound: dict[str, int] | None) -> bool:
    """Declare an input's shape, and say whether a number changed. Numbers for named dimensions are added to `bound`."""
    if isinstance(value.type, VerbatimType):
        raise OptionError(f"input {value.name!r} is not a tensor, so it has no shape to set")
    given = [_given_size(value.name or "", size) for size in shape]
    old = list(value.shape) if value.shape is not None else [ir.SymbolicDim(None)] * len(given)
    if len(old) != len(given):
        raise OptionError(f"input {value.name!r} has {len(old)} axes, but {len(given)} sizes were given")
    pairs = list(zip(old, given, strict=True))
    for before, size in pairs:
        label = "" if isinstance(before, int) else before.value or ""
        if bound is None or label in PLACEHOLDERS or not isinstance(size, int):
            continue
        if bound.setdefault(label, size) != size:
            raise OptionError(f"dimension {label!r} is set to both {bound[label]} and {size}")
    new = [before if size is None else size for before, size in pairs]
    stored = () if value.const_value is None else shape_of(value.const_value)
    if any(isinstance(size, int) and size != held for size, held in zip(new, stored, strict=False)):
        raise OptionError(f"input {value.name!r} has a stored default of shape {list(stored)}")
    value.shape = ir.Shape(new)
    return any(isinstance(before, int) and before >= 0 and size not in (None, before) for before, size in pairs)


def _given_size(name: str, size: Size) -> Size:
    """A checked number, a name, or None for each way to say that the size is kept."""
    if size is None or isinstance(size, str):
        return None if size in PLACEHOLDERS else size
    number = _size(name, size, least=-1)
    return None if number == -1 else number


def _size(name: str, size: int, least: int = 0) -> int:
    if not isinstance(size, Integral) or not least <= size <= dims.LARGEST_SIZE:
        raise OptionError(f"a size of {name!r} must be a whole number from 0 to {dims.LARGEST_SIZE}, not {size!r}")
    return int(size)


def _update_outputs(model: ir.Model) -> None:
    facts = Facts(model.graph)
    describe(facts, [value for value in model.graph.outputs if not value.is_graph_input()], keep_names=True)
    if facts.infer_all().contradictions:
        demand = facts.contradictions[0]
        needs = f"{demand.left} {demand.relation} {demand.right}"
        raise OptionError(f"the model cannot run at these sizes: {walk.describe(demand.node)} needs that {needs}")
