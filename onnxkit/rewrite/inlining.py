"""Replaces the calls of local functions by their bodies."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.graph.functions import CallGraph
from onnxkit.rewrite.listener import Listener
from onnxkit.rewrite.rewriter import Rewriter
from onnxkit.rewrite.settings import VERBATIM


def inline(
    rewriter: Rewriter,
    graph: CallGraph,
    functions: Iterable[ir.Function],
    pays: Callable[[ir.Function], bool] = lambda _: True,
) -> int:
    """Inline each function that pays, drop it, and count the calls."""
    model, count = rewriter.model, 0
    domains, gone = set(), set()
    for function in filter(pays, functions):
        for root, call in graph.calls.pop(function):
            if root not in gone and call.graph is not None:  # or an earlier edit has left it dead
                root.opset_imports.update(function.opset_imports)
                graph.note_calls(root, _expand(rewriter, call, function))
                count += 1
        gone.add(function.graph)
        domains.add(function.domain)
        del model.functions[function.identifier()]
    domains -= {node.domain for node in walk.model_nodes(model)} | {name[0] for name in model.functions} | {""}
    for root in walk.roots(model):
        for domain in domains.intersection(root.opset_imports):
            del root.opset_imports[domain]
    return count


def inline_all(model: ir.Model, listeners: Iterable[Listener] = (), rule: str = "the inlining") -> int:
    """Inline every function that can be, and count the calls."""
    total = 0
    while functions := (graph := CallGraph(model)).inlinable():
        with Rewriter(model, VERBATIM, listeners=listeners) as rewriter:
            rewriter.rule = rule
            total += inline(rewriter, graph, functions)
    return total


def _expand(rewriter: Rewriter, call: ir.Node, function: ir.Function) -> list[ir.Node]:
    """Returns the new nodes, with those of their bodies."""
    given = [*call.inputs, *[None] * len(function.inputs)][: len(function.inputs)]
    results = rewriter.at(call).inline(function.graph, *given, attributes={**function.attributes, **call.attributes})
    swaps = {old: new for old, new in zip(call.outputs, results, strict=False) if old.name}
    nodes = rewriter.stage(rewriter.facts(call.graph).root).needed(swaps.values())
    for value in (value for node in nodes for value in node.outputs):
        value.type, value.shape = None, None  # they described some other call
    rewriter.replace(swaps or {call.outputs[0]: results[0]})
    return [inner for node in nodes if node.graph is not None for inner in walk.with_bodies(node)]
