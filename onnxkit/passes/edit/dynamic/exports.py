"""Further exports of one module, at other sizes, as `--like` names them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn, TypeAlias

import onnx
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, identity, walk
from onnxkit.graph.tensors import shape_of
from onnxkit.io.load import ModelSource, PathLike, load, path_of
from onnxkit.passes import Context, Pass

Sources: TypeAlias = ModelSource | Iterable[ModelSource]
Axes: TypeAlias = Mapping[tuple[ir.Value, int], str]
"""The name for each axis of an input."""

MOST_FORMULAS = 16
"""The elements of a longer constant are not taken for numbers that follow from the sizes, one by one."""


@dataclass(frozen=True)
class Like:
    """What `--like` names."""

    sources: tuple[ModelSource, ...] = ()
    earlier: Sequence[Pass] = ()
    """The edits that the model has had so far, which each export gets too."""
    is_last: bool = True
    """Whether no later edit may be the one that frees the sizes in which the exports differ."""

    @classmethod
    def of(cls, given: Sources | Like) -> Like:
        if isinstance(given, Like):
            return given
        is_one = isinstance(given, (str, os.PathLike, onnx.ModelProto, ir.Model)) or not isinstance(given, Iterable)
        sources = (given,) if is_one else tuple(given)  # type: ignore[arg-type]
        for source in sources:
            if not isinstance(source, (str, os.PathLike, onnx.ModelProto, ir.Model)):
                raise OptionError(f"like takes paths or models, not {type(source).__name__}")
        return cls(sources)  # type: ignore[arg-type]

    def adding(self, sources: Iterable[ModelSource]) -> Like:
        """The exports with these too. Several edits that are joined may each name the same one."""
        new = [source for source in sources if not any(_is_same_source(source, own) for own in self.sources)]
        return replace(self, sources=(*self.sources, *new))

    @property
    def files(self) -> list[PathLike]:
        return [path for source in self.sources if (path := path_of(source)) is not None]

    def loaded(self, context: Context | None) -> Iterator[OtherExport]:
        for number, source in enumerate(self.sources, 1):
            export = OtherExport(str(path_of(source) or f"export {number}"), load(source))
            try:
                for step in self.earlier if context else ():
                    assert context is not None
                    step.resolve(export.model)
                    step.run(export.model, Context(context.conditions))
            except OptionError as error:
                export.refuse(f"does not take the edits before: {error}")
            yield export


@dataclass
class OtherExport:
    """A further export, loaded."""

    name: str
    model: ir.Model
    sizes: dict[str, int] = field(default_factory=dict)
    """Its sizes, by the names of the freed dimensions."""

    def refuse(self, reason: str) -> NoReturn:
        raise OptionError(f"--like {self.name} {reason}")

    def axes_like(self, axes: Axes) -> Axes:
        """The same axes of this export's own inputs."""
        inputs = {value.name: value for value in self.model.graph.inputs}
        return {(inputs[value.name], axis): label for (value, axis), label in axes.items()}

    def require_interface_of(self, model: ir.Model) -> None:
        ours, theirs = _interface(model), _interface(self.model)
        if ours != theirs:
            self.refuse(f"is another model: it {theirs}, where this one {ours}")

    def require_weights_of(self, model: ir.Model) -> None:
        """Refuse an export that has a weight only with other values. This serves where the graphs are not matched."""
        ours, theirs = (
            {identity.tensor_key(tensor): (value, tensor) for value, tensor in _weights(each)}
            for each in (model, self.model)
        )
        unmatched = {(tensor.dtype, shape_of(tensor)) for key, (_, tensor) in theirs.items() if key not in ours}
        for key, (value, tensor) in ours.items():
            if key not in theirs and (tensor.dtype, shape_of(tensor)) in unmatched:
                self.refuse(f"has other weights: it has nothing that equals {value.name!r}")

    def other_difference(self, model: ir.Model, axes: Axes) -> str | None:
        """A size of an input that is not freed, and yet is not the model's."""
        theirs = {value.name: value.shape or () for value in self.model.graph.inputs}
        for value in walk.required_inputs(model):
            for axis, (ours, other) in enumerate(zip(value.shape or (), theirs[value.name], strict=True)):
                if (value, axis) not in axes and ours != other and (isinstance(ours, int) or isinstance(other, int)):
                    return f"has {other} for {ours} at axis {axis} of {value.name!r}, which is not being freed"
        return None

    def read_sizes(self, axes: Axes) -> None:
        for (value, axis), label in self.axes_like(axes).items():
            size = (value.shape or ())[axis]
            if not isinstance(size, int) or size < 1:
                self.refuse(f"has no fixed size at axis {axis} of {value.name!r}")
            if self.sizes.setdefault(label, size) != size:
                self.refuse(f"has both {self.sizes[label]} and {size} for {label!r}")


def exports_of(model: ir.Model, like: Like, context: Context | None) -> list[OtherExport]:
    exports = list(like.loaded(context))
    for export in exports:
        export.require_interface_of(model)
    return exports


def usable(exports: Sequence[OtherExport], like: Like, model: ir.Model, axes: Axes) -> list[OtherExport]:
    """The exports that differ from the model in these axes, and in no others. Each learns its sizes."""
    known = {"the model": {label: (value.shape or ())[axis] for (value, axis), label in axes.items()}}
    found = []
    for export in exports:
        fault = export.other_difference(model, axes)
        if fault is None:
            export.read_sizes(axes)
            twin = next((name for name, sizes in known.items() if sizes == export.sizes), None)
            fault = twin and f"has the same sizes as {twin}, so it shows nothing; export the module at other sizes"
        if fault is None:
            known[export.name] = {**export.sizes}
            found.append(export)
        elif like.is_last:
            export.refuse(fault)
    return found


def _is_same_source(one: ModelSource, other: ModelSource) -> bool:
    return one is other or (path_of(one) is not None and path_of(one) == path_of(other))


def _interface(model: ir.Model) -> str:
    inputs = (f"{value.name!r} ({value.dtype}, {len(value.shape or ())} axes)" for value in walk.required_inputs(model))
    outputs = (repr(value.name) for value in model.graph.outputs)
    return f"takes {', '.join(inputs)} and gives {', '.join(outputs)}"


def stored_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    return constants.tensor_of(value) if value.const_value is None else value.const_value


def _weights(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for root in walk.roots(model):
        for value in walk.all_values(root):
            if (tensor := stored_tensor(value)) is not None and tensor.size > MOST_FORMULAS:
                yield value, tensor
