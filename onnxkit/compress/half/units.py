"""Divides a graph into units, each of which is wholly float32 or wholly half."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import onnx_ir as ir

from onnxkit.compress.half import ports
from onnxkit.compress.half.formats import HalfType
from onnxkit.graph import constants, marks, schemas, traits, walk
from onnxkit.graph.tensors import Tensor
from onnxkit.io.types import decode_type
from onnxkit.shapes.facts import Facts
from onnxkit.targets.target import Target

MOVES = traits.VIEW_OPS | frozenset(
    "Identity Cast Constant ConstantOfShape Concat Split Slice Expand Tile Pad Trilu Where Compress Gather "  # noqa: SIM905
    "GatherElements GatherND ScatterElements ScatterND DepthToSpace SpaceToDepth ReverseSequence".split()
)
"""Ops that compute nothing, and so are as good in one type as in another."""


class Read(NamedTuple):
    """An input of a node, or an output of a graph."""

    reader: ir.Node | ir.Graph
    position: int

    @property
    def value(self) -> ir.Value:
        value = (self.reader.inputs if isinstance(self.reader, ir.Node) else self.reader.outputs)[self.position]
        assert value is not None
        return value


@dataclass(eq=False)
class Unit:
    """A node, one variable of an If, Loop or Scan, or an input or output of the model."""

    node: ir.Node | None
    reads: list[Read]
    results: list[ir.Value]
    obstacle: str | None = None
    """Why the unit cannot be half. It is empty for the float32 ports of a node that otherwise can."""
    ties: list[Unit] = field(default_factory=list)
    """The units that must have the same type, since no Cast can stand between."""

    def __post_init__(self) -> None:
        self.op = "" if self.node is None else walk.op_name(self.node)
        self.operands = [read.value for read in self.reads]

    def tie_to(self, other: Unit) -> None:
        self.ties.append(other)
        other.ties.append(self)


class Units:
    """The units of a model's float32 values, in the graph's order, which is the same for a copy of the model."""

    def __init__(self, model: ir.Model, half: HalfType, target: Target) -> None:
        self.half, self.model, self.graph, self.facts = half, model, model.graph, Facts(model.graph)
        self.all: list[Unit] = []
        self.inputs: dict[ir.Value, Unit] = {}
        self.outputs: dict[ir.Value, Unit] = {}
        self.source: dict[ir.Value, Unit] = {}
        """The unit that computes each value. Constants have none."""
        self.readers: defaultdict[ir.Value, list[Unit]] = defaultdict(list)
        self.types = _element_types(self.facts)
        self._target = target
        for value in self._floats(self.graph.inputs):
            self.inputs[value] = self._add(None, [], [value])
        for node in walk.nodes(self.graph):
            self._add_node(node)
        for value in self._floats(dict.fromkeys(self.graph.outputs)):
            reads = [Read(self.graph, index) for index, output in enumerate(self.graph.outputs) if output is value]
            self.outputs[value] = self._add(None, reads, [])
        self._tie()
        self._tie_shared_caches()

    def __iter__(self) -> Iterator[Unit]:
        return iter(self.all)

    def constant(self, value: ir.Value) -> Tensor | None:
        return None if value in self.source else constants.tensor_of(value)

    def readers_of(self, values: Iterable[ir.Value]) -> list[Unit]:
        return [unit for value in values for unit in self.readers.get(value, ())]

    def _floats(self, values: Iterable[ir.Value | None]) -> list[ir.Value]:
        return [value for value in values if value is not None and self.types.get(value) == ir.DataType.FLOAT]

    def _add(
        self, node: ir.Node | None, reads: list[Read], results: list[ir.Value], obstacle: str | None = None
    ) -> Unit:
        unit = Unit(node, reads, results, obstacle)
        self.all.append(unit)
        self.source.update(dict.fromkeys(results, unit))
        for value in dict.fromkeys(unit.operands):
            self.readers[value].append(unit)
        return unit

    def _add_node(self, node: ir.Node) -> None:
        bodies, op = walk.subgraphs(node), walk.op_name(node)
        reads = [] if op in ports.TAKES_ANY_TYPE else self._reads(node, node.inputs)
        reads += [read for body in bodies for read in self._reads(body, body.outputs)]
        results = self._floats([*node.outputs, *(value for body in bodies for value in body.inputs)])
        if not reads and not results:
            return
        if (
            op in traits.CONTROL_FLOW_OPS
            and (schema := ports.schema_of(self.facts, node))
            and (op != "Scan" or schema.since > 8)
        ):
            groups = [group for group in _variables(node) if self._can_be_half(schema, *group)]
            obstacle = f"the op takes no such {self.half.name} at opset {self.facts.opset}"
        else:
            free = ports.ports(self.facts, self.types, node, self.half.dtype, self._target)
            group = [Read(node, index) for index in free.inputs], [node.outputs[index] for index in free.outputs]
            groups, obstacle = [] if free.obstacle else [group], free.obstacle or ""
        for own_reads, own_results in groups:
            self._add(node, own_reads, own_results)
            reads = [read for read in reads if read not in own_reads]
            results = [value for value in results if value not in own_results]
        if reads or results:
            self._add(node, reads, results, obstacle)

    def _can_be_half(self, schema: schemas.Schema, reads: list[Read], results: list[ir.Value]) -> bool:
        values = [*(read.value for read in reads), *results]
        if len(self._floats(values)) < len(values):
            return False
        return all(ports.takes(self.facts, schema, "V", value, self.half.dtype) for value in values)

    def _reads(self, reader: ir.Node | ir.Graph, values: Sequence[ir.Value | None]) -> list[Read]:
        return [Read(reader, index) for index, value in enumerate(values) if self._floats([value])]

    def _tie(self) -> None:
        pinned = marks.pinned(self.graph)
        for value, source in self.source.items():
            if value in pinned:
                source.obstacle = "training or sparse data refers to it"
            if self.facts[value].container is not None:  # no Cast takes a sequence or an optional
                for reader in self.readers[value]:
                    source.tie_to(reader)
            elif value in self.inputs and value in self.outputs:
                source.tie_to(self.outputs[value])

    def _tie_shared_caches(self) -> None:
        """GroupQueryAttention may update its cache in place, in buffers that have one type in all layers."""
        tied: list[Unit] = []
        for unit in self.all:
            if unit.node is None or unit.op != "com.microsoft::GroupQueryAttention":
                continue
            caches = [past for past in unit.node.inputs[3:5] if past in unit.operands]
            pasts = [self.inputs[past] for past in caches if past in self.inputs]
            presents = [self.outputs[present] for present in unit.node.outputs[1:3] if present in self.outputs]
            if pasts and presents:
                tied += [unit, *pasts, *presents]
        for one, other in pairwise(tied):
            one.tie_to(other)


def reached(starts: Iterable[ir.Value], step: Callable[[ir.Value], Iterable[ir.Value]]) -> list[ir.Value]:
    """The starts, and all values that repeated steps lead to, the nearest first.

    Unlike the walks of `graph.walk`, this can follow units, which carry a loop's variable round to its next iteration.
    """
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for value in found:
        for following in step(value):
            if following not in seen:
                seen.add(following)
                found.append(following)
    return found


def _variables(node: ir.Node) -> list[tuple[list[Read], list[ir.Value]]]:
    """For each variable of a control flow node, where it is read and the values that hold it."""
    bodies = walk.subgraphs(node)
    if node.op_type == "If":
        return [([Read(body, index) for body in bodies], [value]) for index, value in enumerate(node.outputs)]
    (body,) = bodies
    is_loop = node.op_type == "Loop"
    first_input, first_output = (2, 1) if is_loop else (0, 0)
    carried = len(node.inputs) - (2 if is_loop else node.attributes.get_int("num_scan_inputs", 0))
    entering = [([Read(node, index)], [body.inputs[index]]) for index in range(first_input, len(node.inputs))]
    leaving = [([Read(body, first_output + index)], [value]) for index, value in enumerate(node.outputs)]
    states = [
        (reads_in + reads_out, values_in + values_out)
        for (reads_in, values_in), (reads_out, values_out) in zip(entering[:carried], leaving, strict=False)
    ]
    return [*states, *entering[carried:], *leaving[carried:]]


def _element_types(facts: Facts) -> dict[ir.Value, ir.DataType | None]:
    """After an unknown op, a type is known again as soon as it must equal that of a weight."""
    types: dict[ir.Value, ir.DataType | None] = {}
    for value in (value for graph in walk.graphs(facts.root) for value in walk.own_values(graph)):
        container = facts[value].container
        kind = None if container is None else decode_type(container).type
        types[value] = kind.dtype if kind else facts[value].dtype
    if None not in types.values():
        return types
    for node in walk.nodes(facts.root):
        if walk.subgraphs(node) or (schema := ports.schema_of(facts, node)) is None:
            continue
        variables = [(value, schema.type_variable(index)) for index, value in enumerate(node.inputs) if value]
        results = ((index, value) for index, value in enumerate(node.outputs) if value.name)
        variables += [(value, ports.output_variable(schema, index)) for index, value in results]
        known = {variable: dtype for value, variable in variables if (dtype := types[value]) is not None}
        types.update({value: known.get(variable) for value, variable in variables if types[value] is None})
    return types
