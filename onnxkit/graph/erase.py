"""Removes nodes, and finds the dead ones."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph import edges, walk


def erase(node: ir.Node) -> None:
    """Remove a node, and with it the reads of its subgraphs."""
    for inner in walk.with_bodies(node):
        edges.disconnect(inner)
        if inner.graph is not None:
            edges.unlink(inner)


def sweep(graph: ir.Graph, pinned: set[ir.Value]) -> int:
    """Remove the dead nodes and initializers of a graph and its subgraphs, and count them."""
    removed = 0
    for node in list(reversed(graph)):
        if node.outputs and not any(edges.is_read(value) or value in pinned for value in node.outputs):
            erase(node)
            removed += 1
        else:
            removed += sum(sweep(body, pinned) for body in walk.subgraphs(node))
    for name, value in list(graph.initializers.items()):
        if not (edges.is_read(value) or value.is_graph_input() or value in pinned):
            del graph.initializers[name]
            removed += 1
    return removed
