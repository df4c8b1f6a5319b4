"""Removal of what no output needs."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph import edges, marks, walk
from onnxkit.rewrite import Builder, Replacement, Settings, model_pass, rule
from onnxkit.rewrite.editor import erase


@model_pass()
def remove_dead_nodes(model: ir.Model, settings: Settings) -> int:
    """Nodes and initializers that no output depends on go. Inputs stay, because callers feed them."""
    return sum(sweep(root, marks.pinned(root)) for root in walk.roots(model))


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


@rule("LayerNormalization", "MaxPool")
def drop_unread_outputs(b: Builder, node: ir.Node) -> Replacement:
    """Statistics and indices that nothing reads need not be computed."""
    if len(node.outputs) == 1 or any(map(b.is_used, node.outputs[1:])):
        return None
    return b.like(node, *node.inputs)
