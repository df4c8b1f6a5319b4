"""Finds which nodes of a model become integer ops, and which of their tensors share a scale."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.compress.quantize.npu import ops
from onnxkit.compress.quantize.npu.ops import EVERYTHING, Span
from onnxkit.graph import traits, walk
from onnxkit.rewrite import VERBATIM, Builder, Rewriter

_NO_ARITHMETIC = traits.SIZE_OPS | traits.CONTROL_FLOW_OPS | {"Cast"}
_MAXIMA = frozenset({"ArgMax", "GlobalMaxPool", "MaxPool", "ReduceMax"})
_CARRIES_A_MASK = ops.MOVERS | {"Add", "Where"}


@dataclass(frozen=True)
class IntegerOp:
    """A node that becomes an integer op. Names stand for values, so that this holds for any copy of the model."""

    op: str
    site: str
    """The node's first result."""
    operands: dict[int, str]
    """The operands that are computed, by their positions."""
    results: list[str]
    only_moves: bool
    bounds: Span | None


@dataclass(frozen=True)
class RangeSource:
    """A tensor whose numbers are new, and so count for a range."""

    name: str
    site: str
    """The result of the node that computes the tensor, or else of one that reads it."""
    limits: Span = EVERYTHING
    """The span beyond which its numbers make no difference."""
    known: Span | None = None
    """Its range, if that needs no calibration."""


@dataclass(eq=False)
class ScaleGroup:
    """Tensors that share a scale."""

    name: str
    sources: list[RangeSource] = field(default_factory=list)
    is_final: bool = False
    """Whether the group only joins results, which may differ too much in size for any one scale."""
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
        self.float_ops: list[FloatOp] = []
        self.group_of: dict[str, ScaleGroup] = {}
        self.masked: dict[str, str] = {}
        """For tensors that lead only to a Softmax or a maximum, and may hold a mask's huge numbers, that op's input."""
        self.scores: set[str] = set()
        """The inputs of Softmax ops."""
        self._members = defaultdict[ScaleGroup, list[str]](list)
        with Rewriter(model, VERBATIM) as rewriter:
            steps = self._integer_ops(rewriter, spared)
            for node, step in reversed(steps.items()):
                self._trace_mask(rewriter.at(node), node, step)
            final = _final_movers(rewriter, steps)
            for node, step in steps.items():
                self._join(rewriter.at(node), node, step, node in final)
        self.steps = list(steps.values())

    @property
    def groups(self) -> list[ScaleGroup]:
        return list(dict.fromkeys(self.group_of.values()))

    def groups_at(self, step: IntegerOp) -> list[ScaleGroup]:
        return [self.group_of[name] for name in (*step.operands.values(), *step.results)]

    def _integer_ops(self, rewriter: Rewriter, spared: Collection[str]) -> dict[ir.Node, IntegerOp]:
        steps = {}
        for node in _nodes_with_data(rewriter.model):
            b = rewriter.at(node)
            if not _computes_in_floats(b, node):
                continue
            if (reason := _obstacle(b, node, spared)) is not None:
                self.float_ops.append(FloatOp.at(node, reason))
            else:
                steps[node] = _integer_op(b, node)
        return steps

    def _join(self, b: Builder, node: ir.Node, step: IntegerOp, is_final: bool) -> None:
        """Give each of the op's tensors a group."""
        values = {value.name: value for value in (*node.inputs, *node.outputs) if value is not None}
        for name in step.operands.values():
            if name not in self.group_of:
                site = name if values[name].producer() else step.site
                self._assign([name], ScaleGroup(name, [RangeSource(name, site, _limits(b, values[name]))]))
        if not step.only_moves:
            for name in step.results:
                source = RangeSource(name, name, _limits(b, values[name]), ops.RESULT_SPANS.get(step.op))
                self._assign([name], ScaleGroup(name, [source], is_fixed=step.op in ("Sigmoid", "Tanh")))
            return

        if step.op == "Concat":
            group = ScaleGroup(step.site, [RangeSource(step.site, step.site)], is_final=is_final)
            for name in step.operands.values():
                other = self.group_of[name]
                if b.use_count(values[name]) == 1 and not other.is_fixed and other.is_final == group.is_final:
                    self._absorb(group, other)
        elif (table := b.tensor(node.inputs[0])) is not None:
            group = ScaleGroup(step.site, [RangeSource(step.site, step.site, known=ops.span_of(table.numpy()))])
        else:
            group = self.group_of[step.operands[0]]
        self._assign(step.results, group)

    def _assign(self, names: list[str], group: ScaleGroup) -> None:
        self.group_of |= dict.fromkeys(names, group)
        self._members[group] += names

    def _absorb(self, group: ScaleGroup, other: ScaleGroup) -> None:
        """What a Concat alone reads is computed on its scale at once, and needs no conversion."""
        if other is not group:
            group.sources += other.sources
            self._assign(self._members.pop(other), group)

    def _trace_mask(self, b: Builder, node: ir.Node, step: IntegerOp) -> None:
        """Note the op's operands that lead only to a Softmax or a maximum. Its readers must have been traced before."""
        for value in node.inputs:
            if value is None or value.name not in step.operands.values() or b.is_returned(value):
                continue
            readers = [reader for reader in b.all_readers(value) if walk.op_name(reader) != "Shape"]
            scores = {self._scores_after(reader, value) for reader in readers}
            if scores and None not in scores:
                self.masked[value.name or ""] = min(filter(None, scores))

    def _scores_after(self, reader: ir.Node, value: ir.Value) -> str | None:
        """The input of such an op that the value leads to through this reader, if it leads to nothing else."""
        op = walk.op_name(reader)
        if op == "Softmax":
            self.scores.add(value.name or "")
        if op == "Softmax" or op in _MAXIMA:
            return value.name
        return self.masked.get(reader.outputs[0].name or "") if op in _CARRIES_A_MASK else None


def _nodes_with_data(model: ir.Model) -> list[ir.Node]:
    """Floats that come from sizes alone end up as sizes, or as a few factors, and rounding them would only harm."""
    inputs = [value for graph in walk.graphs(model.graph) for value in graph.inputs]
    data = walk.descendants(walk.nodes(model.graph), inputs, walk.data_operands)
    return [node for node in walk.nodes(model.graph) if not data.isdisjoint(node.outputs)]


def _computes_in_floats(b: Builder, node: ir.Node) -> bool:
    if walk.op_name(node) in _NO_ARITHMETIC:
        return False
    types = {b.dtype(value) for value in (*node.inputs, *node.outputs) if value is not None and value.name}
    return any(dtype is None or dtype.is_floating_point() for dtype in types)


def _obstacle(b: Builder, node: ir.Node, spared: Collection[str]) -> str | None:
    op = walk.op_name(node)
    if op not in ops.INTEGER_OPS:
        return "accelerators have no integer form of it"
    if not ops.data_positions(b, node) or (op in ops.NORMS and len(node.outputs) > 1):
        return "it does not compute in float32 alone"
    return "it is left out" if node.outputs[0].name in spared else None


def _integer_op(b: Builder, node: ir.Node) -> IntegerOp:
    operands = {}
    for position in ops.data_positions(b, node):
        value = node.inputs[position]
        if value is not None and b.tensor(value) is None:
            operands[position] = value.name or ""
    return IntegerOp(
        op=node.op_type,
        site=node.outputs[0].name or "",
        operands=operands,
        results=[value.name for value in node.outputs if value.name and b.dtype(value) == ir.DataType.FLOAT],
        only_moves=ops.only_moves(b, node),
        bounds=ops.bounds_of(b, node),
    )


def _final_movers(rewriter: Rewriter, steps: Mapping[ir.Node, IntegerOp]) -> set[ir.Node]:
    """The ops of the main graph that only move data, and after which nothing computes."""
    final: set[ir.Node] = set()
    for node, step in reversed(list(steps.items())):
        b = rewriter.at(node)
        readers = (reader for value in node.outputs for reader in b.all_readers(value))
        if step.only_moves and b.in_main_graph and final.issuperset(readers):
            final.add(node)
    return final


def _limits(b: Builder, value: ir.Value) -> Span:
    spans = [ops.telling_span(b, reader) if b.schema(reader) else EVERYTHING for reader in b.all_readers(value)]
    if b.is_returned(value) or not spans:
        return EVERYTHING
    return min(low for low, _ in spans), max(high for _, high in spans)
