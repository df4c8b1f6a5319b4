"""Removal of what no output needs."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.rewrite import Builder, Replacement, Rewriter, model_pass, rule


@model_pass()
def remove_dead_nodes(rewriter: Rewriter) -> None:
    """Nodes and initializers that no output depends on go. Inputs stay, because callers feed them."""
    rewriter.remove_dead_nodes()


@rule("LayerNormalization", "MaxPool")
def drop_unread_outputs(b: Builder, node: ir.Node) -> Replacement:
    """Statistics and indices that nothing reads need not be computed."""
    if len(node.outputs) == 1 or any(map(b.is_used, node.outputs[1:])):
        return None
    return b.like(node, *node.inputs)
