"""Further exports of one module, at other sizes, and which of their nodes answer to the model's."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn, TypeAlias

import onnx
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, edges, identity, walk
from onnxkit.graph.tensors import shape_of
from onnxkit.io.load import ModelSource, PathLike, load, path_of
from onnxkit.passes import Context, Pass
from onnxkit.shapes.facts import Facts

Sources: TypeAlias = ModelSource | Iterable[ModelSource]
Axes: TypeAlias = Mapping[tuple[ir.Value, int], str]
"""The name for each axis of an input."""

MOST_FORMULAS = 16
"""The elements of a longer constant are not taken for numbers that follow from the sizes, one by one."""
_SIZE_ATTRIBUTES = {
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), ("kernel_shape", "strides", "pads")),
    "Conv": ("pads",),
    "Slice": ("starts", "ends"),
    "Split": ("split",),
    "Pad": ("pads",),
}
"""Those that may differ between exports."""


@dataclass(frozen=True)
class Like:
    """What `--like` names."""

    sources: tuple[ModelSource, ...] = ()
    earlier: Sequence[Pass] = ()
    """The edits that the model has had so far, which each export gets too."""
    is_last: bool = True
    """False if a later edit may be the one that frees the sizes in which the exports differ."""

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
        """Several edits that are joined may each name the same export."""
        new = [source for source in sources if not any(_is_same_source(source, own) for own in self.sources)]
        return replace(self, sources=(*self.sources, *new))

    @property
    def files(self) -> list[PathLike]:
        return [path for source in self.sources if (path := path_of(source)) is not None]

    def loaded(self, context: Context | None) -> Iterator[Export]:
        for number, source in enumerate(self.sources, 1):
            export = Export(str(path_of(source) or f"export {number}"), load(source))
            try:
                for step in self.earlier if context else ():
                    assert context is not None
                    step.resolve(export.model)
                    step.run(export.model, Context(context.conditions))
            except OptionError as error:
                export.refuse(f"does not take the edits before: {error}")
            yield export


@dataclass
class Export:
    name: str
    model: ir.Model
    sizes: dict[str, int] = field(default_factory=dict)
    """By the names of the freed dimensions."""

    def refuse(self, reason: str) -> NoReturn:
        raise OptionError(f"--like {self.name} {reason}")

    def axes_like(self, axes: Axes) -> Axes:
        """The same axes of its own inputs."""
        inputs = {value.name: value for value in self.model.graph.inputs}
        return {(inputs[value.name], axis): label for (value, axis), label in axes.items()}

    def require_interface_of(self, model: ir.Model) -> None:
        ours, theirs = _interface(model), _interface(self.model)
        if ours != theirs:
            self.refuse(f"is another model: it {theirs}, where this one {ours}")

    def require_weights_of(self, model: ir.Model) -> None:
        """For graphs that are not matched: neither may have a weight that the other has only with other values."""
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


def exports_of(model: ir.Model, like: Like, context: Context | None) -> list[Export]:
    exports = list(like.loaded(context))
    for export in exports:
        export.require_interface_of(model)
    return exports


def usable(exports: Sequence[Export], like: Like, model: ir.Model, axes: Axes) -> list[Export]:
    """Those that differ from the model in these axes, and in no others. Each learns its sizes."""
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


class Twins:
    """The node of an export that answers to each of the model's, found from the outputs upwards.

    What the data passes through must be alike. What is computed from constants and sizes need not be, since exporters
    fold and share that as the numbers allow.
    """

    def __init__(self, model: ir.Model, export: Export, facts: Facts) -> None:
        self.export, self.facts = export, facts
        self.nodes: dict[ir.Node, ir.Node] = {}
        self._data = data_values(model) | data_values(export.model)
        pending = list(zip(model.graph.outputs, export.model.graph.outputs, strict=True))
        done = set()
        while pending:
            if (pair := pending.pop()) not in done:
                done.add(pair)
                pending += self._match(*map(_behind_identities, pair))

    def _match(self, ours: ir.Value, theirs: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
        """Returns the operands that then answer to each other."""
        node, twin = ours.producer(), theirs.producer()
        is_data = ours in self._data or theirs in self._data
        own, other = _stored(ours), _stored(theirs)
        if own is not None and other is not None:
            is_weight = own.size > MOST_FORMULAS and shape_of(own) == shape_of(other)
            if is_weight and identity.tensor_key(own) != identity.tensor_key(other):
                self.export.refuse(f"has other weights: {ours.name!r} differs")
            return []
        if node is None and twin is None and (ours in self._data) == (theirs in self._data):
            return []
        if node is None or twin is None or _outline(node) != _outline(twin) or ours.index() != theirs.index():
            if is_data:
                one, other_one = _origin(ours), _origin(theirs)
                self._refuse(f"its {one} has other operands" if one == other_one else f"it has {other_one} for {one}")
            return []
        if node in self.nodes:
            return []
        if (name := _other_attribute(node, twin)) is not None:
            if is_data:
                self._refuse(f"the attribute {name!r} of {walk.describe(node)} differs")
            return []
        self.nodes[node] = twin
        pairs = zip(_sources(node), _sources(twin), strict=True)
        return [(one, other) for one, other in pairs if one is not None and other is not None]

    def _refuse(self, reason: str) -> NoReturn:
        self.export.refuse(f"is another model, or one whose graph changes with the size: {reason}")


def data_values(model: ir.Model) -> set[ir.Value]:
    """The values that depend on the elements of the inputs, and not only on their sizes."""
    found = set(walk.required_inputs(model))
    found.update(value for body in walk.graphs(model.graph) if body is not model.graph for value in body.inputs)
    for node in walk.nodes(model.graph):
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(walk.operands(node)):
            found.update(node.outputs)
    return found


def _is_same_source(one: ModelSource, other: ModelSource) -> bool:
    return one is other or (path_of(one) is not None and path_of(one) == path_of(other))


def _interface(model: ir.Model) -> str:
    inputs = (f"{value.name!r} ({value.dtype}, {len(value.shape or ())} axes)" for value in walk.required_inputs(model))
    outputs = (repr(value.name) for value in model.graph.outputs)
    return f"takes {', '.join(inputs)} and gives {', '.join(outputs)}"


def _stored(value: ir.Value) -> ir.TensorProtocol | None:
    return constants.tensor_of(value) if value.const_value is None else value.const_value


def _weights(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    for root in walk.roots(model):
        for value in (value for graph in walk.graphs(root) for value in walk.own_values(graph)):
            if (tensor := _stored(value)) is not None and tensor.size > MOST_FORMULAS:
                yield value, tensor


def _behind_identities(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and walk.op_name(node) == "Identity" and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def _sources(node: ir.Node) -> list[ir.Value | None]:
    return [*node.inputs, *(value for body in identity.bodies_by_name(node) for value in body.outputs)]


def _outline(node: ir.Node) -> object:
    return walk.op_name(node), len(node.outputs), [value is None for value in _sources(node)]


def _origin(value: ir.Value) -> str:
    node = value.producer()
    return repr(value.name) if node is None else walk.describe(node)


def _other_attribute(node: ir.Node, twin: ir.Node) -> str | None:
    ours, theirs = edges.attributes(node), edges.attributes(twin)
    for name in sorted(ours.keys() | theirs.keys()):
        if name in _SIZE_ATTRIBUTES.get(walk.op_name(node), ()):
            continue
        if name not in ours or name not in theirs:
            return name
        is_body = ours[name].type == ir.AttributeType.GRAPH
        if not is_body and identity.attribute_key(ours[name]) != identity.attribute_key(theirs[name]):
            return name
    return None
