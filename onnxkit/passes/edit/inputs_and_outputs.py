"""Adds and drops outputs, and makes constants of inputs."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, edges, tensors, walk
from onnxkit.graph.select import NameList, select
from onnxkit.graph.tensors import Array
from onnxkit.io.load import PathLike
from onnxkit.passes import Context, Outcome
from onnxkit.passes.edit import arrays
from onnxkit.passes.edit.input_shapes import set_shapes
from onnxkit.passes.edit.ports import all_named, require_plain
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.report import advice
from onnxkit.rewrite.cut import expose, select_outputs
from onnxkit.shapes.facts import PLACEHOLDERS
from onnxkit.verify.claims import Adapter, Remapped
from onnxkit.verify.taps import Taps


@dataclass(frozen=True, eq=False)
class _OnNames(ModelEdit):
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
    """One from a branch is empty when that does not run, and one from a loop has a row for each iteration."""

    name = "--add-outputs"

    def apply(self, model: ir.Model) -> Remapped | None:
        known, returned = all_named(model), [value.name or "" for value in model.graph.outputs]
        if not (chosen := [name for name in select("tensor", self.names, known) if name not in returned]):
            return None
        if own := [name for name in chosen if known[name][0].graph is model.graph]:
            expose(model, [*returned, *own])
        kept, taps = dict[str, str](), Taps(model, in_place=True) if own != chosen else None
        for name in (name for name in chosen if name not in own):
            assert taps is not None
            value, *namesakes = known[name]
            if namesakes or not taps.can_show(value):
                cause = "several subgraphs have one of that name" if namesakes else "its type or its way out is unknown"
                raise OptionError(f"{name!r} cannot be an output, because {cause}")
            outer = taps.show_whole(value)
            value.name, outer.name, kept[name] = taps.rewriter.names().fresh(f"{name}/inner"), name, name
        return Remapped(kept=kept, outputs=[*returned, *own, *kept])


class DropOutputs(_OnNames):
    name = "--drop-outputs"

    def run(self, model: ir.Model, context: Context) -> Outcome:
        returned, unread = [value.name or "" for value in model.graph.outputs], advice.unread_inputs(model)
        dropped = self.to_remove(model, "output", self.names, returned)
        if not (left := [name for name in returned if name not in dropped]):
            raise OptionError(f"{self.name} would leave no output")
        if dropped:
            select_outputs(model, left)
        warnings = [text for text in advice.unread_inputs(model) if text not in unread]
        return Outcome(bool(dropped), Remapped(outputs=left), warnings=warnings)


@dataclass(frozen=True, eq=False, repr=False)
class SetInput(ModelEdit):
    """A single number fills the input's shape. An axis of size 1 follows a size that it shares with other inputs."""

    input: str
    value: Any
    name, form = "--set-input", "NAME=VALUE, with a number, a list or an .npy file"

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(*arrays.assignment(text))

    @property
    def files(self) -> list[PathLike]:
        return [self.value] * arrays.is_file(self.value)

    def __repr__(self) -> str:
        return f"SetInput({self.input!r}, {arrays.fingerprint(self.value)})"

    def apply(self, model: ir.Model) -> Remapped | None:
        inputs = {value.name or "": value for value in model.graph.inputs}
        if not (chosen := [inputs[name] for name in self.to_remove(model, "input", self.input, inputs)]):
            return None
        if model.ir_version < 4:
            constants.freeze_initializers(model)
        others = [value for value in walk.required_inputs(model) if value not in chosen]
        adapters = [self._set(model, value, others) for value in chosen]
        return Remapped({name: name for it in adapters for name in it.results}, adapters=adapters)

    def _set(self, model: ir.Model, old: ir.Value, others: list[ir.Value]) -> Adapter:
        require_plain(old)
        name, graph = old.name or "", model.graph
        given = arrays.read(name, self.value, old.dtype or ir.DataType.FLOAT, "input")
        shared = {axis: it for axis, _ in enumerate(old.shape or ()) if (it := _carrier(old, axis, others))}
        if not given.ndim and any(not _is_fixed(it) and at not in shared for at, it in enumerate(old.shape or ())):
            raise OptionError(f"input {name!r} has the shape {old.shape}, which no other input gives; pass a list")
        array = _fitted(name, given, old.shape)
        fixed = {str((old.shape or ())[at]): array.shape[at] for at in shared if array.shape[at] != 1}
        shared = {axis: carrier for axis, carrier in shared.items() if array.shape[axis] == 1}
        if fixed := {label: size for label, size in fixed.items() if label not in PLACEHOLDERS}:
            set_shapes(model, {}, fixed)
        if old in graph.inputs:
            graph.inputs.remove(old)
        graph.initializers.pop(name, None)
        sources = list(dict.fromkeys(value for value, _ in shared.values()))
        if shared:
            with self.rewriting(model) as rewriter:
                b = rewriter.inside(graph)
                sizes = [
                    b.Gather(b.Shape(shared[at][0]), [shared[at][1]]) if at in shared else [1]
                    for at in range(array.ndim)
                ]
                rewriter.insert(new := b.Expand(array, b.Concat(*sizes, axis=0)))
            new.name, new.type, new.shape = name, old.type, old.shape
        else:
            graph.initializers[name] = new = constants.new_constant(tensors.from_array(array), name)
        edges.redirect(old, new)

        def compute(*fed: Array) -> list[Array]:
            sizes = {at: fed[sources.index(value)].shape[axis] for at, (value, axis) in shared.items()}
            return [np.broadcast_to(array, [sizes.get(at, size) for at, size in enumerate(array.shape)])]

        return Adapter([value.name or "" for value in sources], [name], compute)


def _is_fixed(size: int | ir.SymbolicDim) -> bool:
    return isinstance(size, int) and size >= 0


def _carrier(value: ir.Value, axis: int, others: list[ir.Value]) -> tuple[ir.Value, int] | None:
    """An axis of another input with the same name, or for one without a name, the same axis of an input like it."""
    shape = value.shape or ()
    if _is_fixed(size := shape[axis]):
        return None
    if str(size) not in PLACEHOLDERS:
        return next(((it, at) for it in others for at, own in enumerate(it.shape or ()) if own == size), None)
    alike = (it for it in others if [*map(_is_fixed, it.shape or ())] == [*map(_is_fixed, shape)])
    return next(((it, axis) for it in alike), None)


def _fitted(name: str, array: Array, shape: ir.Shape | None) -> Array:
    """A flat list may stand for any shape that has as many elements."""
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
