"""Finds which nodes of a model become integer ops, and which of their tensors share a scale."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.compress.quantize.npu import ops
from onnxkit.compress.quantize.npu.ops import EVERYTHING, Span
from onnxkit.graph import walk
from onnxkit.rewrite import VERBATIM, Builder, Rewriter

_FLOAT = ir.DataType.FLOAT
_NO_ARITHMETIC = ("Shape", "Size", "Cast", "If", "Loop", "Scan")


@dataclass(frozen=True)
class Step:
    """A node that becomes an integer op. Names stand for values, so that it holds for any copy of the model."""

    op: str
    site: str
    """Its first result."""
    operands: dict[int, str]
    """By position, those that are computed."""
    constants: list[int]
    results: list[str]
    only_moves: bool
    bounds: Span | None


@dataclass(frozen=True)
class Source:
    """A tensor whose numbers are new, and so count for a range."""

    name: str
    site: str
    """The result of the node that computes it, or else of one that reads it."""
    limits: Span = EVERYTHING
    """Beyond which its numbers make no difference."""
    known: Span | None = None
    """Its range, if that needs no calibration."""


@dataclass(eq=False)
class Group:
    """Tensors that share a scale."""

    name: str
    sources: list[Source] = field(default_factory=list)
    is_final: bool = False
    """Whether it only joins results, which may differ too much in size for any one scale."""
    is_fixed: bool = False
    """Whether hardware prescribes its scale."""


@dataclass(frozen=True)
class FloatOp:
    name: str
    op: str
    reason: str

    @classmethod
    def at(cls, node: ir.Node, reason: str) -> FloatOp:
        return cls(node.name or node.outputs[0].name or "", walk.op_name(node), reason)


class Network:
    def __init__(self, model: ir.Model, spared: Collection[str]) -> None:
        """The nodes with the results `spared` stay in float."""
        self.steps: list[Step] = []
        self.float_ops: list[FloatOp] = []
        self.group_of: dict[str, Group] = {}
        self._members = defaultdict[Group, list[str]](list)
        self.masked: dict[str, str] = {}
        """For tensors that lead only to a Softmax, and may hold a mask's huge numbers, that Softmax's input."""
        with Rewriter(model, VERBATIM) as rewriter:
            nodes = {}
            for node in _nodes_with_data(model):
                b = rewriter.at(node)
                if (reason := _obstacle(b, node, spared)) is None:
                    nodes[node] = _step(b, node)
                elif reason:
                    self.float_ops.append(FloatOp.at(node, reason))
            self.steps = [*nodes.values()]
            final: set[ir.Node] = set()
            for node, step in reversed(nodes.items()):
                b = rewriter.at(node)
                self._trace_mask(b, node, step)
                if step.only_moves and all(_ends(b, value, final) for value in node.outputs):
                    final.add(node)
            for node, step in nodes.items():
                self._join(rewriter.at(node), node, step, node in final)

    @property
    def groups(self) -> list[Group]:
        return [*dict.fromkeys(self.group_of.values())]

    def groups_at(self, step: Step) -> list[Group]:
        return [self.group_of[name] for name in (*step.operands.values(), *step.results)]

    def _join(self, b: Builder, node: ir.Node, step: Step, is_final: bool) -> None:
        values = {it.name: it for it in (*node.inputs, *node.outputs) if it is not None}
        for name in (name for name in step.operands.values() if name not in self.group_of):
            site = name if values[name].producer() else step.site
            self._assign([name], Group(name, [Source(name, site, _limits(b, values[name]))]))
        if not step.only_moves:
            known = ops.RESULT_SPANS.get(step.op)
            for name in step.results:
                source = Source(name, name, _limits(b, values[name]), known)
                self._assign([name], Group(name, [source], is_fixed=step.op in ("Sigmoid", "Tanh")))
            return
        if step.op != "Concat" and (table := b.tensor(node.inputs[0])) is not None:
            group = Group(step.site, [Source(step.site, step.site, known=ops.span_of(table.numpy()))])
        elif step.op != "Concat":
            group = self.group_of[step.operands[0]]
        else:
            group = Group(step.site, [Source(step.site, step.site)], is_final=is_final)
            for name in step.operands.values():
                other = self.group_of[name]
                if b.use_count(values[name]) == 1 and not other.is_fixed and other.is_final == group.is_final:
                    self._absorb(group, other)
        self._assign(step.results, group)

    def _assign(self, names: list[str], group: Group) -> None:
        self.group_of |= dict.fromkeys(names, group)
        self._members[group] += names

    def _absorb(self, group: Group, other: Group) -> None:
        """What a Concat alone reads is computed on its scale at once, and needs no conversion."""
        if other is not group:
            group.sources += other.sources
            self._assign(self._members.pop(other), group)

    def _trace_mask(self, b: Builder, node: ir.Node, step: Step) -> None:
        """Readers come first."""
        for value in (it for it in node.inputs if it is not None and it.name in step.operands.values()):
            leads = {self._softmax_after(reader, value) for reader in b.all_readers(value)} - {""}
            if None not in leads and not b.is_returned(value) and leads:
                self.masked[value.name or ""] = min(filter(None, leads))

    def _softmax_after(self, reader: ir.Node, value: ir.Value) -> str | None:
        """Its input. It is empty for a reader of the shape alone."""
        if (op := walk.op_name(reader)) in ("Softmax", "Shape"):
            return (value.name or "") * (op == "Softmax")
        return self.masked.get(reader.outputs[0].name or "") if op in ("Add", "Where", *ops.MOVERS) else None


def _nodes_with_data(model: ir.Model) -> Iterator[ir.Node]:
    """Floats that come from sizes alone end up as sizes, or as a few factors, and rounding them would only harm."""
    data = {value for graph in walk.graphs(model.graph) for value in graph.inputs}
    for node in walk.nodes(model.graph):
        if walk.op_name(node) not in ("Shape", "Size") and not data.isdisjoint(walk.operands(node)):
            data.update(node.outputs)
            yield node


def _obstacle(b: Builder, node: ir.Node, spared: Collection[str]) -> str | None:
    """It is empty for a node that does no arithmetic in floats."""
    types = {b.dtype(value) for value in (*node.inputs, *node.outputs) if value is not None and value.name}
    if (op := walk.op_name(node)) in _NO_ARITHMETIC or not any(it is None or it.is_floating_point() for it in types):
        return ""
    if op not in ops.INTEGER_OPS:
        return "accelerators have no integer form of it"
    if not ops.data_positions(b, node) or (op in ops.NORMS and len(node.outputs) > 1):
        return "it does not compute in float32 alone"
    return "it is left out" if node.outputs[0].name in spared else None


def _step(b: Builder, node: ir.Node) -> Step:
    given = {at: it for at in ops.data_positions(b, node) if (it := node.inputs[at]) is not None}
    operands = {at: it.name or "" for at, it in given.items() if b.tensor(it) is None}
    results = [it.name for it in node.outputs if it.name and b.dtype(it) == _FLOAT]
    constants, site = [at for at in given if at not in operands], node.outputs[0].name or ""
    return Step(node.op_type, site, operands, constants, results, ops.only_moves(b, node), ops.bounds_of(b, node))


def _ends(b: Builder, value: ir.Value, final: Collection[ir.Node]) -> bool:
    return b.in_main_graph and all(reader in final for reader in b.all_readers(value))


def _limits(b: Builder, value: ir.Value) -> Span:
    spans = [ops.telling_span(b, it) if b.schema(it) else EVERYTHING for it in b.all_readers(value)]
    if b.is_returned(value) or not spans:
        return EVERYTHING
    return min(low for low, _ in spans), max(high for _, high in spans)
