"""Copies the body of a subgraph or a function, so that it can stand in for its caller."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx_ir as ir

from onnxkit.graph import edges

_Kind = ir.AttributeType


class Cloner:
    """`values` maps originals to their copies. Whatever it lacks is an outer value, and is read as it is."""

    def __init__(
        self,
        values: dict[ir.Value, ir.Value | None],
        fresh_name: Callable[[str], str],
        arguments: Mapping[str, ir.Attr] | None = None,
    ) -> None:
        self.values, self._fresh_name, self._arguments = values, fresh_name, arguments

    def body(self, graph: ir.Graph) -> tuple[list[ir.Node], list[ir.Value]]:
        """Copies of the graph's nodes and initializers, which belong to no graph yet."""
        weights = [self.values.get(value) or self._value(value) for value in graph.initializers.values()]
        return [self.node(node) for node in graph], weights

    def _value(self, value: ir.Value) -> ir.Value:
        name = value.name and self._fresh_name(value.name)
        copy = ir.Value(name=name, type=value.type, shape=value.shape, const_value=value.const_value)
        self.values[value] = copy
        return copy

    def node(self, node: ir.Node) -> ir.Node:
        inputs = [value and self.values.get(value, value) for value in node.inputs]
        given = [copy for item in edges.attributes(node).values() if (copy := self._attribute(item)) is not None]
        return ir.Node(
            node.domain,
            node.op_type,
            inputs,
            given,
            overload=node.overload,
            outputs=[self._value(value) for value in node.outputs],
            name=node.name and self._fresh_name(node.name),
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )

    def _attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        if attribute.ref_attr_name and self._arguments is not None:
            if (bound := self._arguments.get(attribute.ref_attr_name)) is None or bound.type == _Kind.UNDEFINED:
                return None
            bound = Cloner({}, self._fresh_name)._attribute(bound) or bound
            return ir.Attr(attribute.name, bound.type, bound.value, bound.ref_attr_name)
        if attribute.type == _Kind.GRAPH and attribute.value is not None:
            return ir.AttrGraph(attribute.name, self._graph(attribute.value))
        if attribute.type == _Kind.GRAPHS and attribute.value is not None:
            return ir.AttrGraphs(attribute.name, [self._graph(graph) for graph in attribute.value])
        return attribute

    def _graph(self, graph: ir.Graph) -> ir.Graph:
        inputs = [self._value(value) for value in graph.inputs]
        nodes, weights = self.body(graph)
        outputs = [self.values[value] or value for value in graph.outputs]
        return ir.Graph(
            inputs, outputs, nodes=nodes, initializers=weights, name=graph.name, doc_string=graph.doc_string
        )
