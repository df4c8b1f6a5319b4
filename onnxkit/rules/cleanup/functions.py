"""Inlining of local functions."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.graph.functions import CallGraph
from onnxkit.io.copy import copy
from onnxkit.rewrite import Rewriter, model_pass
from onnxkit.rewrite.driver import rewrite
from onnxkit.rewrite.inlining import inline, inline_all
from onnxkit.rewrite.rule import NodeRule, RuleSet
from onnxkit.rules.cleanup.dead_code import remove_dead_nodes

_MOST_GROWTH = 50
"""Nested calls can multiply a model's nodes without bound, so no trial starts from more than this multiple."""


@model_pass(late=True)
def inline_functions(rewriter: Rewriter) -> None:
    """Local functions are inlined where that leaves fewer nodes, counting what the other rules then remove."""
    graph = CallGraph(model := rewriter.model)
    if not (candidates := graph.inlinable()):
        return

    def is_shorter_inline(function: ir.Function) -> bool:
        calls = len(graph.calls[function])
        length = sum(node.op_type != "Constant" for node in walk.nodes(function.graph))
        return calls * length < calls + length

    inlined = inline(rewriter, graph, candidates, is_shorter_inline)
    if inlined or graph.expanded_size() > _MOST_GROWTH * (size := walk.op_counts(model).total()):
        return
    trial = copy(model)
    inline_all(trial)
    rules = RuleSet(rule for rule in rewriter.settings.rules if isinstance(rule, NodeRule)) + remove_dead_nodes
    rewrite(trial, replace(rewriter.settings, rules=rules))
    if walk.op_counts(trial).total() < size:
        inline_all(model, rewriter.listeners, rewriter.rule)
