"""Removal of what no output needs."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph import marks, walk
from onnxkit.graph.erase import sweep
from onnxkit.rewrite import Builder, Replacement, Settings, model_pass, rule


@model_pass()
def remove_dead_nodes(model: ir.Model, settings: Settings) -> int:
    """Nodes and initializers that no output depends on go. Inputs stay, because callers feed them."""
    return sum(sweep(root, marks.pinned(root)) for root in walk.roots(model))


@rule("LayerNormalization", "MaxPool")
def drop_unread_outputs(b: Builder, node: ir.Node) -> Replacement:
    """Statistics and indices that nothing reads need not be computed."""
    if len(node.outputs) == 1 or any(map(b.is_used, node.outputs[1:])):
        return None
    return b.like(node, *node.inputs)
