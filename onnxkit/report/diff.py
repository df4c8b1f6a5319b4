"""What differs between two models."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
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
    """Each side as text, or None where the thing is absent."""

    def __str__(self) -> str:
        before, after = ("none" if side is None else side for side in (self.before, self.after))
        return f"{self.subject}: {before} -> {after}"


@dataclass(frozen=True)
class NodeChange:
    op: str
    name: str
    """The node's name, or else its first output's."""
    changes: list[Change] = field(default_factory=list)

    @classmethod
    def of(cls, node: ir.Node, changes: list[Change]) -> NodeChange:
        return cls(walk.op_name(node), node.name or node.outputs[0].name or "", changes)

    def __str__(self) -> str:
        node = f"{self.op} {self.name!r}"
        return f"{node}: {'; '.join(map(str, self.changes))}" if self.changes else node


@dataclass(frozen=True)
class WeightChange:
    name: str
    before: str
    after: str
    """Each side is a type with a shape. The figures below are None unless both hold numbers in one shape."""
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
        for name, entries in vars(self).items():
            if not entries:
                continue
            title = f"nodes {name}" if isinstance(entries[0], NodeChange) else name
            lines.append(f"{title} ({len(entries)}):")
            lines += [f"  {printable(str(entry))}" for entry in entries[:_MOST_LINES]]
            if len(entries) > _MOST_LINES:
                lines.append(f"  and {len(entries) - _MOST_LINES} more; --json lists all")
        return "\n".join(lines) or "no change"


class MatchedModels:
    """Two models with their nodes matched."""

    def __init__(self, old: ir.Model, new: ir.Model) -> None:
        self.old, self.new = old, new
        self.matching = Matching(old, new)
        self._matched = {*self.matching.nodes, *self.matching.nodes.values()}
        self.removed = [node for node in operations(old) if node not in self._matched]
        self.added = [node for node in operations(new) if node not in self._matched]
        self._weights: dict[tuple[ir.Value | None, ir.Value | None], WeightChange | None] = {}
        self._overridable = {value for model in (old, new) if model.ir_version >= 4 for value in model.graph.inputs}
        self._sparse = sparse_weights(old) | sparse_weights(new)
        self.reweighted: set[ir.Node] = set()
        """The nodes of the new model that read a weight that has changed."""
        self.altered: dict[ir.Node, list[Change]] = {}
        for node in operations(old):
            twin = self.matching.nodes.get(node)
            if twin is not None and (changes := list(self._changes(node, twin))):
                self.altered[twin] = changes

    def diff(self) -> Diff:
        old, new = self.old.graph, self.new.graph
        interface = [
            *self._port_changes("input", old.inputs, new.inputs),
            *self._port_changes("output", old.outputs, new.outputs),
            *self._function_changes(),
        ]
        return Diff(
            interface=interface,
            opsets=_differing(_opsets(self.old), _opsets(self.new)),
            metadata=_differing(self.old.metadata_props, self.new.metadata_props),
            removed=[NodeChange.of(node, []) for node in self.removed],
            added=[NodeChange.of(node, []) for node in self.added],
            altered=[NodeChange.of(node, changes) for node, changes in self.altered.items()],
            weights=list(dict.fromkeys(filter(None, self._weights.values()))),
        )

    def _port_changes(self, side: str, old: Sequence[ir.Value], new: Sequence[ir.Value]) -> Iterator[Change]:
        yield from _differing(_ports(side, old), _ports(side, new))
        ours = {value.name: value for value in old}
        theirs = {value.name: value for value in new}
        old_order = [name for name in ours if name in theirs]
        new_order = [name for name in theirs if name in ours]
        if old_order != new_order:
            yield Change(f"order of the {side}s", str(old_order), str(new_order))
        for name in old_order:
            if not self._is_same_source(ours[name], theirs[name]):
                yield Change(f"source of {side} {name!r}", _source(ours[name]), _source(theirs[name]))

    def _function_changes(self) -> Iterator[Change]:
        for key, old in self.old.functions.items():
            if (new := self.new.functions.get(key)) is None:
                continue
            yield from _differing(_defaults(old), _defaults(new))
            for ours, theirs in zip(old.outputs, new.outputs, strict=False):
                if not self._is_same_source(ours, theirs):
                    yield Change(f"source of an output of {old.name}", _source(ours), _source(theirs))

    def _changes(self, old: ir.Node, new: ir.Node) -> Iterator[Change]:
        ours, theirs = _attributes(old, self.old), _attributes(new, self.new)
        for name in ours | theirs:
            if _key(ours.get(name)) != _key(theirs.get(name)):
                yield Change(name, *(spell_attribute(side[name]) if name in side else None for side in (ours, theirs)))
        if old.overload != new.overload or len(old.outputs) != len(new.outputs):
            yield Change(
                "outputs and overload", *(f"{len(node.outputs)} {node.overload}".strip() for node in (old, new))
            )
        for index, (before, after) in enumerate(zip_longest(sources(old), sources(new))):
            if not self._is_same_source(before, after):
                yield Change(f"input {index}", _source(before), _source(after))
            if self._weights.get((before, after)):
                self.reweighted.add(new)

    def _is_same_source(self, old: ir.Value | None, new: ir.Value | None) -> bool:
        """Whether two operands answer to each other. Nodes that came or went, and weights, are reported elsewhere."""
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
    keys = {**ours, **theirs}
    return [Change(key, ours.get(key), theirs.get(key)) for key in keys if ours.get(key) != theirs.get(key)]


def _opsets(model: ir.Model) -> dict[str, str]:
    return {domain or "ai.onnx": str(version) for domain, version in model.opset_imports.items()}


def _ports(side: str, values: Sequence[ir.Value]) -> dict[str, str]:
    return {f"{side} {value.name!r}": str(Port.of(value)) for value in values}


def _defaults(function: ir.Function) -> dict[str, str]:
    return {f"{function.name}'s {name}": spell_attribute(default) for name, default in function.attributes.items()}


def _attributes(node: ir.Node, model: ir.Model) -> dict[str, ir.Attr]:
    """The node's attributes, without bodies and without those that spell out their default."""
    schema = schemas.schema(node.op_type, model.opset_imports.get(node.domain, 0), node.domain)
    defaults = schema.defaults if schema else {}
    found = {}
    for name, attribute in node.attributes.items():
        is_default = name in defaults and repr(attribute.value) == repr(defaults[name])
        if attribute.type != ir.AttributeType.GRAPH and not is_default:
            found[name] = attribute
    return found


def _key(item: ir.Attr | None) -> object:
    return item and (item.ref_attr_name or identity.attribute_key(item))


def _source(value: ir.Value | None) -> str | None:
    if value is None:
        return None
    node = value.producer()
    return repr(value.name) if node is None else walk.describe(node)


def _weight_change(name: str, old: Tensor, new: Tensor) -> WeightChange | None:
    before, after = spell_type(old), spell_type(new)
    if before == after and tensors.is_same(old, new):
        return None
    if old.shape != new.shape or ir.DataType.STRING in (old.dtype, new.dtype) or not old.size:
        return WeightChange(name, before, after)
    largest_gap = squared_gaps = squared_norm = 0.0
    with np.errstate(all="ignore"):
        for ours, theirs in zip(
            map(_wide, tensors.flat_blocks(old)), map(_wide, tensors.flat_blocks(new)), strict=True
        ):
            is_equal = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
            gaps = np.abs(np.where(is_equal, 0, ours - theirs))
            largest_gap = max(largest_gap, float(np.nan_to_num(gaps.max(), nan=math.inf)))
            squared_gaps += float(gaps @ gaps)
            squared_norm += float(np.square(np.abs(ours[np.isfinite(ours)])).sum())
    relative_l2 = math.sqrt(squared_gaps / squared_norm) if squared_norm else math.inf
    return WeightChange(name, before, after, largest_gap, relative_l2)


def _wide(block: tensors.Array) -> tensors.Array:
    return block.astype(np.complex128 if block.dtype.kind == "c" else np.float64)
