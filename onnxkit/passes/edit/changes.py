"""Edits that are meant to change what a model computes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError, unknown_name
from onnxkit.graph import constants, edges, identity, schemas, tensors, walk
from onnxkit.graph.names import rename_shadows
from onnxkit.graph.select import NameList, select, split_names
from onnxkit.io.load import PathLike
from onnxkit.pairs import pair
from onnxkit.passes.edit import arrays, attributes
from onnxkit.passes.edit.batch import BatchableEdit
from onnxkit.passes.edit.ports import all_named
from onnxkit.shapes.annotate import describe
from onnxkit.shapes.facts import Facts
from onnxkit.verify.claims import Adapter, Remapped


def _nodes_by_name(model: ir.Model) -> dict[str, list[ir.Node]]:
    """The nodes by their names, and by those of their first outputs where no node has that name."""
    found: dict[str, list[ir.Node]] = {}
    nodes = list(walk.nodes(model.graph))
    for node in nodes:
        if node.name:
            found.setdefault(node.name, []).append(node)
    node_names = set(found)
    for node in nodes:
        if node.outputs and node.outputs[0].name not in node_names:
            found.setdefault(node.outputs[0].name or "", []).append(node)
    return found


def _same_names(values: Sequence[ir.Value | None]) -> dict[str, str]:
    return {value.name: value.name for value in values if value is not None and value.name}


@contextmanager
def _changing(model: ir.Model) -> Iterator[None]:
    """After the block, declare anew each tensor whose type or shape it has changed."""
    rename_shadows(model.graph)
    facts = Facts(model.graph)
    declared = (value for node in walk.nodes(model.graph) for value in node.outputs if value.type)
    before = {value: (facts[value].dtype, facts[value].shape) for value in declared}
    yield
    facts = Facts(model.graph)
    alive = [value for value in before if value.graph is not None]
    stale = [value for value in alive if (facts[value].dtype, facts[value].shape) != before[value]]
    for value in stale:
        value.shape = None
    describe(facts, stale)
    for value in stale:
        if value.graph is not model.graph:
            value.shape = None


@dataclass(frozen=True, eq=False)
class Remove(BatchableEdit):
    """Removes nodes, for which globs may stand. A node's readers read its first input that depends on the model's."""

    nodes: NameList
    name, form = "--remove", "NODE"

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(text)

    @classmethod
    def apply_all(cls, edits: Sequence[Self], model: ir.Model, warnings: list[str]) -> Remapped | None:
        known = _nodes_by_name(model)
        names = [name for edit in edits for name in split_names(edit.nodes, known)]
        chosen = dict.fromkeys(node for name in cls.to_remove(model, "node", names, known) for node in known[name])
        if not chosen:
            return None
        fed = walk.fed_values(model)
        with _changing(model), cls.rewriting(model) as rewriter:
            bypasses = {node.outputs[0]: cls._bypass(node, fed) for node in chosen}
            sources = {old.name or "": _source(new, bypasses) for old, new in bypasses.items()}
            kept = {source: source.name or "" for source in sources.values()}
            for node in reversed(chosen):
                if node.graph is not None:
                    old = node.outputs[0]
                    new = cls._bypass(node, fed)
                    rewriter.replace(old, rewriter.at(node).Identity(new) if old.is_graph_output() else new)
        alive = {source for source in kept if source.graph is not None}
        given = {name: source.name or "" for name, source in sources.items() if source in alive}
        return Remapped(given, {source.name or "": kept[source] for source in alive}, stand_ins="differ")

    @staticmethod
    def _bypass(node: ir.Node, fed: set[ir.Value]) -> ir.Value:
        """The input that the node's readers are to read in its place."""
        given = [value for value in node.inputs if value is not None]
        if not given or any(map(edges.is_read, node.outputs[1:])):
            cause = "more than its first output is read" if given else "it has no input"
            raise OptionError(f"cannot remove {walk.describe(node)}, because {cause}")
        return next((value for value in given if value in fed), given[0])


def _source(value: ir.Value, bypasses: dict[ir.Value, ir.Value]) -> ir.Value:
    """The end of a chain of bypasses, to which each of them then leads at once."""
    chain = []
    while value in bypasses:
        chain.append(value)
        value = bypasses[value]
    for link in chain:
        bypasses[link] = value
    return value


@dataclass(frozen=True, eq=False)
class SetAttribute(BatchableEdit):
    """Gives an attribute of some nodes another value."""

    node: str
    """Globs work."""
    attribute: str
    value: Any
    name, form = "--set-attribute", "NODE:ATTRIBUTE=VALUE"

    @classmethod
    def from_text(cls, text: str) -> Self:
        place, value = pair(text)
        cut = max(place.rfind(":"), place.rfind("."))
        return cls(*pair(place, place[cut] if cut >= 0 else ":"), value)

    @classmethod
    def apply_all(cls, edits: Sequence[Self], model: ir.Model, warnings: list[str]) -> Remapped | None:
        known = _nodes_by_name(model)
        wanted: dict[tuple[ir.Node, str], ir.Attr] = {}
        for edit in edits:
            for name in select("node", edit.node, known):
                for node in known[name]:
                    wanted[node, edit.attribute] = edit._attribute_for(node, model)
        changes: dict[ir.Node, list[ir.Attr]] = {}
        for (node, name), new in wanted.items():
            old = node.attributes.get(name)
            if old is None or identity.attribute_key(old) != identity.attribute_key(new):
                changes.setdefault(node, []).append(new)
        if not changes:
            return None
        with _changing(model), cls.rewriting(model) as rewriter:
            for node, changed in changes.items():
                rewriter.set_attributes(node, *changed)
        given = _same_names([value for node in changes for value in node.outputs])
        kept = _same_names([value for node in changes for value in node.inputs])
        return Remapped(given, kept, stand_ins="differ")

    def _attribute_for(self, node: ir.Node, model: ir.Model) -> ir.Attr:
        """The new attribute, in the type that the node's schema or its present attribute has."""
        schema = schemas.schema(node.op_type, model.opset_imports.get(node.domain, 0), node.domain)
        if schema is None:
            old = node.attributes.get(self.attribute)
            return attributes.attribute(self.attribute, self.value, None if old is None else old.type)
        if self.attribute not in schema.attribute_types:
            raise unknown_name(f"attribute of {walk.describe(node)}", self.attribute, schema.attribute_types)
        return attributes.attribute(
            self.attribute, self.value, ir.AttributeType(schema.attribute_types[self.attribute])
        )


@dataclass(frozen=True, eq=False, repr=False)
class SetWeight(BatchableEdit):
    """Gives a weight other numbers in its own type. A single number fills it, and a flat list takes its shape."""

    weight: str
    value: Any
    name, form = "--set-weight", "NAME=VALUE, with a number, a list or an .npy file"

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(*arrays.assignment(text))

    @property
    def files(self) -> list[PathLike]:
        return [self.value] if arrays.is_file(self.value) else []

    def __repr__(self) -> str:
        return f"SetWeight({self.weight!r}, {arrays.fingerprint(self.value)})"

    @classmethod
    def apply_all(cls, edits: Sequence[Self], model: ir.Model, warnings: list[str]) -> Remapped | None:
        values = (value for namesakes in all_named(model).values() for value in namesakes)
        stored = {value: tensor for value in values if (tensor := _stored(value))}
        known = dict.fromkeys(value.name or "" for value in stored)
        wanted = {name: edit.value for edit in edits for name in select("weight", edit.weight, known)}
        changes: dict[ir.Value, tensors.Array] = {}
        for value, old in stored.items():
            name = value.name or ""
            if name not in wanted:
                continue
            array = arrays.read(name, wanted[name], old.dtype, "weight")
            if array.ndim == 0 or (array.ndim == 1 and array.size == old.size):
                array = np.broadcast_to(array, old.size).reshape(tensors.shape_of(old))
            if identity.tensor_key(tensors.from_array(array)) != identity.tensor_key(old):
                changes[value] = array
        if not changes:
            return None
        with _changing(model), cls.rewriting(model) as rewriter:
            for value, array in changes.items():
                rewriter.set_weight(value, tensors.from_array(array))
        checkable = (value for value in changes if value.graph is model.graph and not value.is_graph_input())
        adapters = [Adapter([], [value.name or ""], [changes[value]].copy) for value in checkable]
        return Remapped(_same_names([*changes]), adapters=adapters, stand_ins="differ")


def _stored(value: ir.Value) -> tensors.Tensor | None:
    return value.const_value if value.producer() is None else constants.tensor_of(value)
