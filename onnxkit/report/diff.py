"""What differs between two models."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.matching import Matching, operations, sources
from onnxkit.graph import constants, identity, schemas, tensors, walk
from onnxkit.graph.sparse import sparse_weights
from onnxkit.graph.tensors import Tensor
from onnxkit.report import table
from onnxkit.report.listing import spell_attribute
from onnxkit.report.summary import Port
from onnxkit.report.weights import spell_type
from onnxkit.terminal import printable

FORMAT_VERSION = 1
_MOST_LINES = 20


@dataclass(frozen=True)
class Change:
    subject: str
    before: str | None
    after: str | None
    """None stands for absent."""

    def __str__(self) -> str:
        return f"{self.subject}: " + " -> ".join("none" if it is None else it for it in (self.before, self.after))


@dataclass(frozen=True)
class NodeChange:
    op: str
    name: str
    """That of its first output, if it has none."""
    changes: list[Change] = field(default_factory=list)

    @classmethod
    def of(cls, node: ir.Node, changes: list[Change]) -> NodeChange:
        return cls(walk.op_name(node), node.name or node.outputs[0].name or "", changes)

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}" + ": " * bool(self.changes) + "; ".join(map(str, self.changes))


@dataclass(frozen=True)
class WeightChange:
    name: str
    before: str
    after: str
    """Each is a type with a shape. The figures are None unless both hold numbers in one shape."""
    max_abs_change: float | None = None
    relative_l2: float | None = None

    def __str__(self) -> str:
        parts = [self.before if self.before == self.after else f"{self.before} -> {self.after}"]
        if self.max_abs_change is not None:
            parts.append(f"moved by up to {self.max_abs_change:.3g}, relative L2 {self.relative_l2:.3g}")
        return f"{self.name!r}: {', '.join(parts)}"


@dataclass(frozen=True)
class Diff:
    interface: list[Change]
    opsets: list[Change]
    metadata: list[Change]
    removed: list[NodeChange]
    added: list[NodeChange]
    altered: list[NodeChange]
    weights: list[WeightChange]

    @property
    def changed(self) -> bool:
        return any(vars(self).values())

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "changed": self.changed, **table.finite(asdict(self))}

    def __str__(self) -> str:
        lines = []
        for name, entries in ((it.name, getattr(self, it.name)) for it in fields(self) if getattr(self, it.name)):
            title = f"nodes {name}" if isinstance(entries[0], NodeChange) else name
            lines += [f"{title} ({len(entries)}):", *(f"  {printable(str(it))}" for it in entries[:_MOST_LINES])]
            lines += [f"  and {len(entries) - _MOST_LINES} more; --json lists all"] * (len(entries) > _MOST_LINES)
        return "\n".join(lines) or "no change"


class Comparison:
    """Two models with their nodes matched."""

    def __init__(self, old: ir.Model, new: ir.Model) -> None:
        self.old, self.new, self.matching = old, new, Matching(old, new)
        self._matched = {*self.matching.nodes, *self.matching.nodes.values()}
        self.removed, self.added = ([it for it in operations(side) if it not in self._matched] for side in (old, new))
        self._weights: dict[tuple[ir.Value | None, ir.Value | None], WeightChange | None] = {}
        self._overridable = {value for it in (old, new) if it.ir_version >= 4 for value in it.graph.inputs}
        self._sparse = sparse_weights(old) | sparse_weights(new)
        self.reweighted: set[ir.Node] = set()
        found = ((self.matching.nodes.get(node), node) for node in operations(old))
        self.altered = {theirs: it for theirs, ours in found if theirs and (it := list(self._changes(ours, theirs)))}

    def diff(self) -> Diff:
        interface = list(self._interface())
        notes = ({**it.metadata_props} for it in (self.old, self.new))
        opsets = (
            {name or "ai.onnx": str(it) for name, it in side.opset_imports.items()} for side in (self.old, self.new)
        )
        return Diff(
            interface,
            _differing(*opsets),
            _differing(*notes),
            [NodeChange.of(node, []) for node in self.removed],
            [NodeChange.of(node, []) for node in self.added],
            [NodeChange.of(*item) for item in self.altered.items()],
            list(dict.fromkeys(filter(None, self._weights.values()))),
        )

    def _interface(self) -> Iterator[Change]:
        for side in ("input", "output"):
            ours, theirs = ({it.name: it for it in getattr(model.graph, f"{side}s")} for model in (self.old, self.new))
            ports = ({f"{side} {name!r}": str(Port.of(it)) for name, it in each.items()} for each in (ours, theirs))
            yield from _differing(*ports)
            common = [[name for name in each if name in ours and name in theirs] for each in (ours, theirs)]
            if common[0] != common[1]:
                yield Change(f"order of the {side}s", *map(str, common))
            for name in (name for name in common[0] if not self._is_same_source(ours[name], theirs[name])):
                yield Change(f"source of {side} {name!r}", *(_source(it[name]) for it in (ours, theirs)))
        for key in self.old.functions.keys() & self.new.functions.keys():
            functions = self.old.functions[key], self.new.functions[key]
            yield from _differing(
                *({f"{key[1]}'s {n}": spell_attribute(a) for n, a in it.attributes.items()} for it in functions)
            )
            for pair in zip(*(it.outputs for it in functions), strict=False):
                if not self._is_same_source(*pair):
                    yield Change(f"source of an output of {key[1]}", *map(_source, pair))

    def _changes(self, old: ir.Node, new: ir.Node) -> Iterator[Change]:
        ours, theirs = _attributes(old, self.old), _attributes(new, self.new)
        for name in (name for name in {**ours, **theirs} if _key(ours.get(name)) != _key(theirs.get(name))):
            yield Change(name, *(spell_attribute(it[name]) if name in it else None for it in (ours, theirs)))
        if old.overload != new.overload or len(old.outputs) != len(new.outputs):
            yield Change("outputs and overload", *(f"{len(it.outputs)} {it.overload}".strip() for it in (old, new)))
        for index, pair in enumerate(zip_longest(sources(old), sources(new))):
            if not self._is_same_source(*pair):
                yield Change(f"input {index}", *map(_source, pair))
            if self._weights.get(pair):
                self.reweighted.add(new)

    def _is_same_source(self, old: ir.Value | None, new: ir.Value | None) -> bool:
        """Nodes that came or went are reported as such, and weights apart from their readers."""
        if old is None or new is None:
            return old is new
        ours, theirs = (
            value.const_value or constants.tensor_of(value) or self._sparse.get(value) for value in (old, new)
        )
        if ours is not None and theirs is not None:
            if (old, new) not in self._weights:
                self._weights[old, new] = _weight_change(new.name or "", ours, theirs)
            return self.matching.values.get(old) is new or not self._overridable.intersection((old, new))
        computed = (value.producer() for value, tensor in ((old, ours), (new, theirs)) if tensor is None)
        is_reported = any(node is not None and node not in self._matched for node in computed)
        return is_reported or (self.matching.values.get(old) is new and ours is theirs)


def _differing(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[Change]:
    return [Change(it, ours.get(it), theirs.get(it)) for it in {**ours, **theirs} if ours.get(it) != theirs.get(it)]


def _attributes(node: ir.Node, model: ir.Model) -> dict[str, ir.Attr]:
    """Without bodies, and without those that spell out their default."""
    schema = schemas.schema(node.op_type, model.opset_imports.get(node.domain, 0), node.domain)
    defaults = schema.defaults if schema else {}
    given = (it for it in node.attributes.values() if it.type != ir.AttributeType.GRAPH)
    return {it.name: it for it in given if it.name not in defaults or repr(it.value) != repr(defaults[it.name])}


def _key(item: ir.Attr | None) -> object:
    return item and (item.ref_attr_name or identity.attribute_key(item))


def _source(value: ir.Value | None) -> str | None:
    node = None if value is None else value.producer()
    return None if value is None else repr(value.name) if node is None else walk.describe(node)


def _weight_change(name: str, old: Tensor, new: Tensor) -> WeightChange | None:
    types = spell_type(old), spell_type(new)
    if types[0] == types[1] and tensors.is_same(old, new):
        return None
    if old.shape != new.shape or ir.DataType.STRING in (old.dtype, new.dtype) or not old.size:
        return WeightChange(name, *types)
    largest = moved = length = 0.0
    with np.errstate(all="ignore"):
        for ours, theirs in zip(tensors.flat_blocks(old), tensors.flat_blocks(new), strict=True):
            ours, theirs = (
                it.astype(np.result_type(float, it.dtype if it.dtype.kind == "c" else float)) for it in (ours, theirs)
            )
            gaps = np.abs(np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, ours - theirs))
            largest, moved = max(largest, float(np.nan_to_num(gaps.max(), nan=math.inf))), moved + float(gaps @ gaps)
            length += float(np.square(np.abs(ours[np.isfinite(ours)])).sum())
    return WeightChange(name, *types, largest, math.sqrt(moved / length) if length else math.inf)
