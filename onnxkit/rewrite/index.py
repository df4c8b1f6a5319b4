"""Remembers what the visited part of a graph already computes, so that nothing is computed twice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property

import onnx_ir as ir

from onnxkit.graph import edges, identity, schemas, traits
from onnxkit.graph.tensors import shape_of
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Dim, Polynomial

_LARGEST_LOCAL_CONSTANT = 1024
"""A subgraph keeps its own copy of a smaller constant, because shape inference cannot read an outer one."""


_FUSED_AFTER = traits.UNARY_OPS | {"Add", "Mul", "Clip", "BatchNormalization"}


class Index:
    """Each table is per graph, and a search goes outwards. Entries may have died, so searches check them."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._nodes: dict[tuple[ir.Graph | None, Hashable], ir.Node] = {}
        self._holders: dict[tuple[ir.Graph | None, Hashable], ir.Value] = {}
        self._carriers: dict[tuple[ir.Graph | None, Dim], tuple[ir.Value, int]] = {}
        self._constants: defaultdict[ir.Graph | None, identity.EqualTensors] = defaultdict(identity.EqualTensors)

    def key(self, node: ir.Node) -> Hashable | None:
        """None for a node whose equal might give another result."""
        schema = self._facts.schema(node)
        if schema is None or schemas.draws_random_numbers(node):
            return None
        if schema.has_subgraphs and not schemas.is_deterministic(node, self._facts.opset):
            return None
        return identity.node_key(node, schema)

    def twin(self, key: Hashable, graph: ir.Graph | None) -> ir.Node | None:
        for scope in self._facts.scopes(graph):
            node = self._nodes.get((scope, key))
            if node is not None and node.graph is not None and self.key(node) == key:
                return node
        return None

    def add_node(self, node: ir.Node) -> None:
        if (key := self.key(node)) is not None:
            self._nodes[node.graph, key] = node
        for value in node.outputs:
            if value.name:
                self.add_value(value)

    def add_value(self, value: ir.Value) -> None:
        fact, graph = self._facts[value], value.graph
        if fact.contents is not None:
            key = graph, (fact.dtype, fact.shape, *fact.contents.flat)
            if key not in self._holders or self._holders[key].graph is None:
                self._holders[key] = value
        for axis, size in enumerate(fact.shape or ()):
            if type(size) is Polynomial:
                known = self._carriers.get((graph, size))
                if (known is None or known[0].graph is None) and not _is_inside_kernel(value):
                    self._carriers[graph, size] = value, axis

    def holders(self, contents: Hashable, graph: ir.Graph | None) -> Iterator[ir.Value]:
        """Values with these contents, given as type, shape and elements. The outermost comes first."""
        found = (self._holders.get((scope, contents)) for scope in reversed(self._facts.scopes(graph)))
        return (value for value in found if value is not None)

    def carriers(self, size: Dim, graph: ir.Graph | None) -> Iterator[tuple[ir.Value, int]]:
        """Values that have an axis of this size, with that axis."""
        found = (self._carriers.get((scope, size)) for scope in reversed(self._facts.scopes(graph)))
        return (pair for pair in found if pair is not None)

    def equal_constant(self, value: ir.Value, graph: ir.Graph | None) -> ir.Value:
        """The first constant with the same bytes that nodes in `graph` may read instead."""
        assert value.const_value is not None
        if graph is not self._facts.root and value.const_value.size > _LARGEST_LOCAL_CONSTANT:
            for scope in self._facts.scopes(graph)[:0:-1]:
                if (first := self._constants[scope].first_like(value)) is not value:
                    return first
                self._constants[scope].forget(value)
        return self._constants[graph].first_like(value)

    def constants_like(self, dtype: ir.DataType, shape: tuple[int, ...]) -> list[ir.Value]:
        return self._constants_by_type.get((dtype, shape), [])

    @cached_property
    def _constants_by_type(self) -> dict[Hashable, list[ir.Value]]:
        table: dict[Hashable, list[ir.Value]] = defaultdict(list)
        for value in self._facts.root.initializers.values():
            if value.const_value is not None:
                table[value.const_value.dtype, shape_of(value.const_value)].append(value)
        return table

    def forget_constant(self, value: ir.Value, graph: ir.Graph | None) -> None:
        self._constants[graph].forget(value)


def _is_inside_kernel(value: ir.Value) -> bool:
    """Whether a runtime may fuse the value away, as between a Conv and its Relu. A Shape on it would prevent that."""
    if (node := value.producer()) is None or value.is_graph_output():
        return False
    readers = [reader.op_type for reader, _ in zip(edges.readers(value), range(2), strict=False)]
    if "QuantizeLinear" in (node.op_type, *readers):
        return True
    return len(readers) == 1 and readers[0] in _FUSED_AFTER
