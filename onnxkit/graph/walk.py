"""Traversal of models, subgraphs included."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import onnx_ir as ir

from onnxkit.graph import traits
from onnxkit.graph.edges import attributes

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    found: list[ir.Graph] = []
    for attribute in attributes(node).values():
        kind = attribute.type
        if kind is _GRAPH and attribute.value is not None:
            found.append(attribute.value)
        elif kind is _GRAPHS and attribute.value is not None:
            found += attribute.value
    return found


def nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node in order, each after the nodes of its own subgraphs."""
    for node in graph:
        if attributes(node):
            for body in subgraphs(node):
                yield from nodes(body)
        yield node


def with_bodies(node: ir.Node) -> list[ir.Node]:
    """The nodes of a node's subgraphs, and then the node itself."""
    bodies = subgraphs(node)
    return [*(inner for body in bodies for inner in nodes(body)), node] if bodies else [node]


def graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """The graph, then every graph inside it."""
    yield graph
    for node in graph:
        if attributes(node):
            for body in subgraphs(node):
                yield from graphs(body)


def roots(model: ir.Model) -> list[ir.Graph]:
    """The main graph and the body of each local function."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def model_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """Every graph of the model, those of its functions included."""
    return (graph for root in roots(model) for graph in graphs(root))


def model_nodes(model: ir.Model) -> Iterator[ir.Node]:
    return (node for root in roots(model) for node in nodes(root))


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """The named values of the graph and of every graph inside it."""
    return (value for body in graphs(graph) for value in own_values(body))


def own_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """The named values that this graph defines, without those of its subgraphs."""
    yield from graph.inputs
    yield from (value for value in graph.initializers.values() if not value.is_graph_input())
    yield from (value for node in graph for value in node.outputs if value.name)


def operands(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the outer values that its subgraphs read."""
    found = [value for value in node.inputs if value is not None]
    for body in subgraphs(node):
        found += [value for inner in body for value in operands(inner) if value.graph is not body]
    return found


def data_operands(node: ir.Node) -> list[ir.Value]:
    """The operands whose elements the node reads, and not only their sizes."""
    return [] if op_name(node) in traits.SIZE_OPS else operands(node)


def ancestors(
    ends: Iterable[ir.Value],
    reads: Callable[[ir.Node], Iterable[ir.Value]] = operands,
    stops_at: Callable[[ir.Value], bool] | None = None,
) -> set[ir.Node]:
    """The nodes that these values are computed by. The walk leaves out the producer of a value that it `stops_at`."""
    found: set[ir.Node] = set()
    pending = list(ends)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or node in found or (stops_at is not None and stops_at(value)):
            continue
        found.add(node)
        pending += reads(node)
    return found


def descendants(
    graph: Iterable[ir.Node], starts: Iterable[ir.Value], reads: Callable[[ir.Node], Iterable[ir.Value]] = operands
) -> set[ir.Value]:
    """These values, and those of the sorted graph that are computed from them. `nodes(graph)` includes its bodies."""
    found = set(starts)
    for node in graph:
        if not found.isdisjoint(reads(node)):
            found.update(node.outputs)
    return found


def fed_values(model: ir.Model, reads: Callable[[ir.Node], Iterable[ir.Value]] = operands) -> set[ir.Value]:
    """The values that depend on what the caller must feed, or on a body's inputs."""
    bodies = [graph for graph in graphs(model.graph) if graph is not model.graph]
    body_inputs = [value for body in bodies for value in body.inputs]
    return descendants(nodes(model.graph), [*required_inputs(model), *body_inputs], reads)


def data_values(model: ir.Model) -> set[ir.Value]:
    """The values that depend on the elements of the inputs, and not only on their sizes."""
    return fed_values(model, data_operands)


def is_sorted(root: ir.Graph) -> bool:
    seen: set[ir.Node | None] = {None}
    for node in nodes(root):
        for value in node.inputs:
            if value is not None and value.producer() not in seen:
                return False
        seen.add(node)
    return True


def required_inputs(model: ir.Model) -> list[ir.Value]:
    """The inputs that a caller must feed: those without a default."""
    return [value for value in model.graph.inputs if not value.is_initializer()]


def op_name(node: ir.Node) -> str:
    return f"{domain}::{node.op_type}" if (domain := node.domain) else node.op_type


def op_counts(model: ir.Model) -> Counter[str]:
    """Nodes by op. Constant nodes are data, like initializers, and are left out."""
    counts = Counter(map(op_name, model_nodes(model)))
    del counts["Constant"]
    return counts


def describe(node: ir.Node) -> str:
    """How messages point at a node, which need not have a name."""
    if node.name:
        return f"{op_name(node)} {node.name!r}"
    return f"{op_name(node)} -> {node.outputs[0].name!r}" if node.outputs else op_name(node)


@contextmanager
def collector_paused() -> Iterator[None]:
    """The garbage collector would rescan a large graph again and again while it is being built."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
