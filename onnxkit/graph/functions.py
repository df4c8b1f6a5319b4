"""Local functions: who calls whom, and inlining. Everything here is linear in the nodes that it reads or makes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from graphlib import CycleError, TopologicalSorter

import onnx_ir as ir

from onnxkit.errors import ModelError
from onnxkit.graph import edges, marks, walk
from onnxkit.graph.clone import Cloner
from onnxkit.graph.erase import erase
from onnxkit.graph.names import Names

MOST_EXPANDED_NODES = 1_000_000
"""The checker and every runtime expand each call, and nested calls multiply."""
DEEPEST_CALL = 100
_RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
"""A runtime may have a kernel of its own for a function in one of these."""


class CallGraph:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self.calls: defaultdict[ir.Function, list[tuple[ir.Graph, ir.Node]]] = defaultdict(list)
        """For each function, the nodes that call it, each with its outermost graph."""
        self._callees: dict[ir.Graph, list[ir.Function]] = {}
        for root in walk.roots(model) if model.functions else ():
            self._callees[root] = []
            self._note_calls(root, walk.nodes(root))

    def _note_calls(self, root: ir.Graph, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            if (function := self._model.functions.get(node.op_identifier())) is not None:
                self.calls[function].append((root, node))
                self._callees[root].append(function)

    def callees_first(self) -> list[ir.Function]:
        """Empty if functions call each other in a circle."""
        callees = {function: self._callees[function.graph] for function in self._model.functions.values()}
        try:
            return list(TopologicalSorter(callees).static_order())
        except CycleError:
            return []

    def expanded_size(self) -> int:
        """The nodes that the main graph would have with every call inlined."""
        sizes: dict[ir.Function | None, int] = {}

        def size(graph: ir.Graph) -> int:
            called = ((node, self._model.functions.get(node.op_identifier())) for node in walk.nodes(graph))
            return sum(sizes.get(function, node.op_type != "Constant") for node, function in called)

        for function in self.callees_first():
            sizes[function] = size(function.graph)
        return size(self._model.graph)

    def require_bounded(self) -> None:
        depths: dict[ir.Function, int] = {}
        visits: dict[ir.Function, int] = {}
        for function in self.callees_first():
            callees = self._callees[function.graph]
            depths[function] = 1 + max(map(depths.__getitem__, callees), default=0)
            visits[function] = sum(1 for _ in walk.nodes(function.graph)) + sum(map(visits.__getitem__, callees))
            if depths[function] > DEEPEST_CALL:
                raise ModelError(f"its functions call each other more than {DEEPEST_CALL} levels deep")
        total = sum(visits.get(function, 0) for function in self._callees.get(self._model.graph, ()))
        if max([total, *visits.values()]) > MOST_EXPANDED_NODES:
            raise ModelError(f"its function calls expand to more than {MOST_EXPANDED_NODES:,} nodes")

    def optional_inputs(self) -> set[ir.Value]:
        """The inputs of functions that some call leaves out, or gives an input that was itself left out."""
        found: set[ir.Value] = set()
        for function in reversed(self.callees_first()):
            for _, call in self.calls[function]:
                given = dict(zip(function.inputs, call.inputs, strict=False))
                found.update(it for it in function.inputs if given.get(it) is None or given[it] in found)
        return found

    def inlinable(self) -> list[ir.Function]:
        """The functions that are called and agree with the model on opsets, each after those that it calls."""
        versions = {item for root in walk.roots(self._model) for item in root.opset_imports.items()}
        disputed = {domain for domain, count in Counter(domain for domain, _ in versions).items() if count > 1}
        return [
            function
            for function in self.callees_first()
            if function.domain not in _RUNTIME_DOMAINS and disputed.isdisjoint(function.opset_imports)
            if self.is_expandable(function)
        ]

    def is_expandable(self, function: ir.Function) -> bool:
        """A call that passes on an attribute which its own caller may leave out must wait until that is inlined."""
        defaults = {name for name, parameter in function.attributes.items() if parameter.value is not None}
        given = (item for _, call in self.calls[function] for item in call.attributes.values())
        return bool(self.calls[function]) and not any(item.is_ref() and item.name in defaults for item in given)

    def inline(self, functions: Iterable[ir.Function], pays: Callable[[ir.Function], bool] = lambda _: True) -> int:
        """Replace the calls of each function that pays by its body, drop the function, and count the calls."""
        model, names_in, count = self._model, cache(Names.of), 0
        domains, gone = set(), set()
        for function in filter(pays, functions):
            for root, call in self.calls.pop(function):
                if root not in gone:
                    root.opset_imports.update(function.opset_imports)
                    nodes = _expand(call, function, names_in(root))
                    self._note_calls(root, (inner for node in nodes for inner in walk.with_bodies(node)))
                    count += 1
            gone.add(function.graph)
            domains.add(function.domain)
            del model.functions[function.identifier()]
        domains -= {node.domain for node in walk.model_nodes(model)} | {name[0] for name in model.functions} | {""}
        for root in walk.roots(model):
            for domain in domains.intersection(root.opset_imports):
                del root.opset_imports[domain]
        return count


def inline_all(model: ir.Model) -> int:
    """Inline every function that can be, and count the calls."""
    total = 0
    while functions := (graph := CallGraph(model)).inlinable():
        total += graph.inline(functions)
    return total


def _expand(call: ir.Node, function: ir.Function, names: Names) -> list[ir.Node]:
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
    return nodes
