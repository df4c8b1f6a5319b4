"""Inlining of local functions."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

import onnx_ir as ir

from onnxkit.graph import edges, marks, walk
from onnxkit.graph.clone import Cloner
from onnxkit.graph.names import Names
from onnxkit.io.load import load
from onnxkit.rewrite import Settings, model_pass
from onnxkit.rewrite.driver import rewrite
from onnxkit.rewrite.editor import erase
from onnxkit.rewrite.rule import NodeRule, RuleSet
from onnxkit.rules.dead_code import remove_dead_nodes

_MOST_GROWTH = 50
"""Nested calls can multiply a model's nodes without bound, so no trial starts from more than this multiple."""


@model_pass(late=True)
def inline_functions(model: ir.Model, settings: Settings) -> int:
    """Local functions are inlined where that leaves fewer nodes, counting what the other rules then remove."""
    if not (candidates := _inlinable(model)):
        return 0
    inlined = sum(_inline(model, function) for function in candidates if _is_shorter_inline(model, function))
    if inlined or _size_if_flat(model, candidates) > _MOST_GROWTH * (size := walk.op_counts(model).total()):
        return inlined
    trial = load(model)
    inline_all(trial)
    rules = RuleSet(rule for rule in settings.rules if isinstance(rule, NodeRule)) + remove_dead_nodes
    rewrite(trial, replace(settings, rules=rules, max_edits=None))
    return inline_all(model) if walk.op_counts(trial).total() < size else 0


def inline_all(model: ir.Model) -> int:
    """Inline every function that can be, and count the calls."""
    inlined = sum(_inline(model, function) for function in _inlinable(model))
    return inlined and inlined + inline_all(model)


def _calls(model: ir.Model, function: ir.Function) -> list[tuple[ir.Graph, ir.Node]]:
    name = function.identifier()
    return [(root, node) for root in walk.roots(model) for node in walk.nodes(root) if node.op_identifier() == name]


def _inlinable(model: ir.Model) -> list[ir.Function]:
    """The functions that are called and agree with the model on opsets, each after those that it calls."""
    callees = {
        name: [node.op_identifier() for node in walk.nodes(function.graph) if node.op_identifier() in model.functions]
        for name, function in model.functions.items()
    }
    try:
        ordered = [model.functions[name] for name in TopologicalSorter(callees).static_order()]
    except CycleError:
        return []
    versions = {(domain, version) for root in walk.roots(model) for domain, version in root.opset_imports.items()}
    disputed = {domain for domain, count in Counter(domain for domain, _ in versions).items() if count > 1}
    called = {node.op_identifier() for node in walk.model_nodes(model)} if ordered else set()
    called -= {node.op_identifier() for node in walk.model_nodes(model) if _may_fall_back_on_default(model, node)}
    # A runtime may have a kernel of its own for a function in a standard or vendor domain.
    local = (function for function in ordered if function.domain not in ("", "ai.onnx.ml", "com.microsoft"))
    return [it for it in local if it.identifier() in called and disputed.isdisjoint(it.opset_imports)]


def _may_fall_back_on_default(model: ir.Model, call: ir.Node) -> bool:
    """Such a call passes on an attribute that its own caller may leave out, so it must wait until that is inlined."""
    if (function := model.functions.get(call.op_identifier())) is None:
        return False
    defaults = {name for name, parameter in function.attributes.items() if parameter.value is not None}
    return any(given.is_ref() and name in defaults for name, given in call.attributes.items())


def _length(graph: ir.Graph) -> int:
    return sum(node.op_type != "Constant" for node in walk.nodes(graph))


def _is_shorter_inline(model: ir.Model, function: ir.Function) -> bool:
    calls, length = len(_calls(model, function)), _length(function.graph)
    return calls * length < calls + length


def _size_if_flat(model: ir.Model, functions: list[ir.Function]) -> int:
    sizes: dict[ir.OperatorIdentifier, int] = {}
    for function in functions:
        sizes[function.identifier()] = sum(sizes.get(node.op_identifier(), 1) for node in walk.nodes(function.graph))
    return sum(sizes.get(node.op_identifier(), node.op_type != "Constant") for node in walk.nodes(model.graph))


def _inline(model: ir.Model, function: ir.Function) -> int:
    calls = _calls(model, function)
    names = {root: Names.of(root) for root in dict.fromkeys(root for root, _ in calls)}
    for root, call in calls:
        root.opset_imports.update(function.opset_imports)
        _expand(call, function, names[root])
    del model.functions[function.identifier()]
    if all(node.domain != function.domain for node in walk.model_nodes(model)) and all(
        name[0] != function.domain for name in model.functions
    ):
        for root in walk.roots(model):
            root.opset_imports.pop(function.domain, None)
    return len(calls)


def _expand(call: ir.Node, function: ir.Function, names: Names) -> None:
    graph, given = call.graph, [*call.inputs, *[None] * len(function.inputs)]
    assert graph is not None
    cloner = Cloner(
        dict(zip(function.inputs, given, strict=False)), names.fresh, {**function.attributes, **call.attributes}
    )
    nodes, weights = cloner.body(function.graph)
    for value in (value for node in nodes for value in node.outputs):
        value.type, value.shape = None, None  # they described some other call
    for result, output in zip(function.outputs, call.outputs, strict=False):
        if output.name:
            nodes.append(ir.Node("", "Identity", [cloner.values[result]], outputs=[ir.Value(name="")], name=""))
            edges.swap_producers(output, nodes[-1].outputs[0])
    for value in weights:
        graph.initializers.add(value)
    graph.insert_before(call, nodes)
    marks.inherit(nodes, [call])
    erase(call)
