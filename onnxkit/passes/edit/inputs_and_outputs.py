"""Adds and drops outputs, and makes constants of inputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, edges, marks, tensors, walk
from onnxkit.graph.erase import sweep
from onnxkit.graph.select import NameList, matching, select, split_names
from onnxkit.graph.tensors import Array
from onnxkit.io.load import PathLike
from onnxkit.passes.edit import arrays
from onnxkit.passes.edit.batch import BatchableEdit
from onnxkit.passes.edit.input_shapes import set_shapes
from onnxkit.passes.edit.ports import all_named, require_plain
from onnxkit.report import advice
from onnxkit.rewrite import VERBATIM, Rewriter
from onnxkit.rewrite.cut import give_types
from onnxkit.shapes.facts import PLACEHOLDERS
from onnxkit.verify.claims import Adapter, Remapped
from onnxkit.verify.taps import Taps


@dataclass(frozen=True, eq=False)
class _OnNames(BatchableEdit):
    names: NameList
    """Globs work."""
    form = "A,B"

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", (self.names,) if isinstance(self.names, str) else tuple(self.names))
        if not any(name.strip(", ") for name in self.names):
            raise OptionError(f"{self.name} names no tensor")

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(text)


class AddOutputs(_OnNames):
    """Returns further tensors. One from a branch is empty when that does not run, and one from a loop is stacked."""

    name = "--add-outputs"
    extends_outputs = True

    @classmethod
    def apply_all(cls, edits: Sequence[Self], model: ir.Model, warnings: list[str]) -> Remapped | None:
        known = all_named(model)
        graph = model.graph
        returned = [value.name or "" for value in graph.outputs]
        chosen: dict[str, None] = {}
        for edit in edits:
            names = select("tensor", edit.names, known)
            chosen.update(dict.fromkeys(sorted(names, key=lambda name: known[name][0].graph is not graph)))
        for name in returned:
            chosen.pop(name, None)
        if not chosen:
            return None
        outputs = list(graph.outputs)
        added = {name: known[name][0] for name in chosen if known[name][0].graph is graph}
        give_types(model, [value for value in added.values() if not value.is_graph_input()])
        if inner := [name for name in chosen if name not in added]:
            taps = Taps(model, in_place=True)
            added.update({name: _brought_out(taps, name, known[name]) for name in inner})
        graph.outputs[:] = [*outputs, *(added[name] for name in chosen)]
        return Remapped(kept={name: name for name in inner}, outputs=[*returned, *chosen])


def _brought_out(taps: Taps, name: str, values: list[ir.Value]) -> ir.Value:
    """A tensor of a subgraph as one of the main graph, which takes over its name."""
    value, *namesakes = values
    if namesakes or not taps.can_show(value):
        cause = "several subgraphs have one of that name" if namesakes else "its type or its way out is unknown"
        raise OptionError(f"{name!r} cannot be an output, because {cause}")
    outer = taps.show_whole(value)
    value.name = taps.rewriter.names().fresh(f"{name}/inner")
    outer.name = name
    return outer


class DropOutputs(_OnNames):
    """Stops returning some outputs, and removes what only they needed."""

    name = "--drop-outputs"

    @classmethod
    def apply_all(cls, edits: Sequence[Self], model: ir.Model, warnings: list[str]) -> Remapped | None:
        graph = model.graph
        unread = set(advice.unread_inputs(model))
        returned = dict.fromkeys(value.name or "" for value in graph.outputs)
        dropped = set(cls.to_remove(model, "output", [name for edit in edits for name in edit.names], returned))
        if not dropped:
            return None
        if not (left := [value for value in graph.outputs if value.name not in dropped]):
            raise OptionError(f"{cls.name} would leave no output")
        graph.outputs[:] = left
        sweep(graph, marks.pinned(graph))
        warnings += [text for text in advice.unread_inputs(model) if text not in unread]
        return Remapped(outputs=[value.name or "" for value in left])


@dataclass(frozen=True, eq=False, repr=False)
class SetInput(BatchableEdit):
    """Makes a constant of an input. A number fills it, and an axis of size 1 follows a size that it shares."""

    input: str
    value: Any
    name, form = "--set-input", "NAME=VALUE, with a number, a list or an .npy file"

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(*arrays.assignment(text))

    @property
    def files(self) -> list[PathLike]:
        return [self.value] if arrays.is_file(self.value) else []

    def __repr__(self) -> str:
        return f"SetInput({self.input!r}, {arrays.fingerprint(self.value)})"

    @classmethod
    def apply_all(cls, edits: Sequence[Self], model: ir.Model, warnings: list[str]) -> Remapped | None:
        inputs = {value.name or "": value for value in model.graph.inputs}
        names = [name for edit in edits for name in split_names(edit.input, inputs)]
        if not cls.to_remove(model, "input", names, inputs):
            return None
        given = {
            inputs[name]: edit.value
            for edit in edits
            for pattern in split_names(edit.input, inputs)
            for name in matching(pattern, inputs)
        }
        for value in given:
            require_plain(value)
        if model.ir_version < 4:
            constants.freeze_initializers(model)
        carriers = _Carriers([value for value in walk.required_inputs(model) if value not in given])
        fills = [_InputConstant.of(value, data, carriers) for value, data in given.items()]
        if fixed := {label: size for fill in fills for label, size in fill.fixed_sizes.items()}:
            set_shapes(model, {}, fixed)
        model.graph.inputs[:] = [value for value in model.graph.inputs if value not in given]
        for value in given:
            model.graph.initializers.pop(value.name or "", None)
        with cls.rewriting(model, VERBATIM) as rewriter:  # or equal constants would be one tensor, with one name
            for value in given:
                rewriter.names().claim(value.name or "", None)
            adapters = [fill.apply(rewriter) for fill in fills]
        return Remapped({name: name for adapter in adapters for name in adapter.results}, adapters=adapters)


class _Carriers:
    """The inputs that stay, from which a constant can take its sizes."""

    def __init__(self, inputs: Collection[ir.Value]) -> None:
        self._by_label: dict[str, tuple[ir.Value, int]] = {}
        self._by_pattern: dict[tuple[bool, ...], ir.Value] = {}
        for value in inputs:
            self._by_pattern.setdefault(tuple(map(_is_fixed, value.shape or ())), value)
            for axis, size in enumerate(value.shape or ()):
                if not _is_fixed(size):
                    self._by_label.setdefault(str(size), (value, axis))

    def of(self, value: ir.Value, axis: int) -> tuple[ir.Value, int] | None:
        """The input and axis that give this size: one of the same name, or else the same axis of an input like this."""
        shape = value.shape or ()
        if _is_fixed(size := shape[axis]):
            return None
        if str(size) not in PLACEHOLDERS:
            return self._by_label.get(str(size))
        alike = self._by_pattern.get(tuple(map(_is_fixed, shape)))
        return None if alike is None else (alike, axis)


@dataclass(frozen=True)
class _InputConstant:
    """The constant for one input."""

    input: ir.Value
    array: Array
    stretched: dict[int, tuple[ir.Value, int]]
    """For each axis of size 1 that follows another input, that input and its axis."""
    fixed_sizes: dict[str, int]
    """The sizes that it fixes: those of the named dimensions that it shares, and is longer than 1 along."""

    @classmethod
    def of(cls, value: ir.Value, data: Any, carriers: _Carriers) -> _InputConstant:
        name = value.name or ""
        shape = list(value.shape or ())
        given = arrays.read(name, data, value.dtype or ir.DataType.FLOAT, "input")
        shared = {axis: carrier for axis in range(len(shape)) if (carrier := carriers.of(value, axis))}
        if not given.ndim and any(not _is_fixed(size) and axis not in shared for axis, size in enumerate(shape)):
            raise OptionError(f"input {name!r} has the shape {value.shape}, which no other input gives; pass a list")
        array = _fitted(name, given, value.shape)
        stretched = {axis: carrier for axis, carrier in shared.items() if array.shape[axis] == 1}
        longer = {str(shape[axis]): array.shape[axis] for axis in shared if axis not in stretched}
        return cls(
            value, array, stretched, {label: size for label, size in longer.items() if label not in PLACEHOLDERS}
        )

    def apply(self, rewriter: Rewriter) -> Adapter:
        name = self.input.name or ""
        if self.stretched:
            new = self._expanded(rewriter)
            new.name, new.type, new.shape = name, self.input.type, self.input.shape
        else:
            new = constants.new_constant(tensors.from_array(self.array), name)
            rewriter.model.graph.initializers[name] = new
        edges.redirect(self.input, new)
        sources = list(dict.fromkeys(carrier for carrier, _ in self.stretched.values()))

        def compute(*fed: Array) -> list[Array]:
            shape = list(self.array.shape)
            for axis, (carrier, its_axis) in self.stretched.items():
                shape[axis] = fed[sources.index(carrier)].shape[its_axis]
            return [np.broadcast_to(self.array, shape)]

        return Adapter([value.name or "" for value in sources], [name], compute)

    def _expanded(self, rewriter: Rewriter) -> ir.Value:
        b = rewriter.inside(rewriter.model.graph)
        sizes: list[Any] = [[1]] * self.array.ndim
        for axis, (carrier, its_axis) in self.stretched.items():
            sizes[axis] = b.Gather(b.Shape(carrier), [its_axis])
        expanded: ir.Value = b.Expand(self.array, b.Concat(*sizes, axis=0))
        rewriter.insert(expanded)
        return expanded


def _is_fixed(size: int | ir.SymbolicDim) -> bool:
    return isinstance(size, int) and size >= 0


def _fitted(name: str, array: Array, shape: ir.Shape | None) -> Array:
    """The array in the input's shape. A flat list may stand for any shape that has as many elements."""
    if shape is None:
        return array
    sizes = [size if isinstance(size, int) and size >= 0 else -1 for size in shape]
    if array.ndim == len(sizes) and all(size in (-1, own) for size, own in zip(sizes, array.shape, strict=True)):
        return array
    if not array.ndim:
        return np.full(np.abs(sizes).astype(int), array, array.dtype)
    free = [axis for axis, size in enumerate(sizes) if size < 0]
    sizes = [1 if axis in free[:-1] else size for axis, size in enumerate(sizes)]
    count = abs(prod(sizes))
    if array.ndim == 1 and count and (array.size == count or (free and not array.size % count)):
        return array.reshape(sizes)
    raise OptionError(f"input {name!r} has the shape {shape}, which a value of shape {list(array.shape)} does not fit")
