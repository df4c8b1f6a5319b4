"""Constant-time reads and edits of the edges of a graph.

onnx-ir's public methods copy all the uses of a value, or all the outputs of a graph, on every call,
which makes rewriting quadratic. This is the only module that touches its private fields.
"""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter

import onnx_ir as ir

_node_of_use = attrgetter("node")


def use_count(value: ir.Value) -> int:
    """How many node inputs read the value, in subgraphs too."""
    return len(value._uses)


def is_read(value: ir.Value) -> bool:
    """Whether a node reads the value, or its graph returns it."""
    return bool(value._uses) or value._is_graph_output


def readers(value: ir.Value) -> Iterator[ir.Node]:
    """The node of each use. Do not edit the graph while iterating."""
    return map(_node_of_use, value._uses)


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    inputs = node._inputs
    if (old := inputs[index]) is not None:
        old._remove_usage(node, index)
    node._inputs = (*inputs[:index], value, *inputs[index + 1 :])
    if value is not None:
        value._add_usage(node, index)


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Make every node that reads `old` read `new`."""
    for node, index in list(old._uses):
        set_input(node, index, new)


def swap_producers(first: ir.Value, second: ir.Value) -> None:
    """Let each value come out of the other's node. Names, types and readers stay with the values."""
    for value, other in ((first, second), (second, first)):
        node = value._producer
        assert node is not None
        node._outputs = tuple(other if output is value else output for output in node._outputs)
    first._producer, second._producer = second._producer, first._producer
    first._index, second._index = second._index, first._index


def insert_output(node: ir.Node, position: int, value: ir.Value) -> None:
    node._outputs = (*node._outputs[:position], value, *node._outputs[position:])
    for index, output in enumerate(node._outputs):
        output._producer, output._index = node, index


def disconnect(node: ir.Node) -> None:
    """Stop the node from reading its inputs."""
    for index, value in enumerate(node._inputs):
        if value is not None:
            value._remove_usage(node, index)
    node._inputs = ()


def unlink(node: ir.Node) -> None:
    """Take the node out of its graph's list."""
    assert node._graph is not None
    node._graph._nodes.remove(node)
    node._graph = None


def attributes(node: ir.Node) -> dict[str, ir.Attr]:
    """The plain dict behind `node.attributes`, which is several times faster to read."""
    return node._attributes.data
