"""Local functions: who calls whom, and new ones. Everything here is linear in the nodes that it reads."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx_ir as ir

from onnxkit.errors import ModelError
from onnxkit.graph import constants, marks, tensors, walk
from onnxkit.graph.clone import Cloner
from onnxkit.graph.names import Names

MOST_EXPANDED_NODES = 1_000_000
"""The checker and every runtime expand each call, and nested calls multiply."""
DEEPEST_CALL = 100
_FUNCTIONS_SINCE, _OVERLOADS_SINCE = 8, 10
_RUNTIME_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
"""A runtime may have a kernel of its own for a function in one of these."""


class CallGraph:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self.calls: defaultdict[ir.Function, list[tuple[ir.Graph, ir.Node]]] = defaultdict(list)
        """For each function, the nodes that call it, each with its outermost graph."""
        self._callees: dict[ir.Graph, list[ir.Function]] = {}
        if model.functions:
            for root in walk.roots(model):
                self._callees[root] = []
                self.note_calls(root, walk.nodes(root))

    def note_calls(self, root: ir.Graph, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            if (function := self._model.functions.get(node.op_identifier())) is not None:
                self.calls[function].append((root, node))
                self._callees[root].append(function)

    def callees_first(self) -> list[ir.Function]:
        """The functions, each after those that it calls. There are none if they call each other in a circle."""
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
                found.update(
                    parameter
                    for parameter in function.inputs
                    if given.get(parameter) is None or given[parameter] in found
                )
        return found

    def inlinable(self) -> list[ir.Function]:
        """The functions that are called and agree with the model on opsets, each after those that it calls."""
        versions = {item for root in walk.roots(self._model) for item in root.opset_imports.items()}
        disputed = {domain for domain, count in Counter(domain for domain, _ in versions).items() if count > 1}
        return [
            function
            for function in self.callees_first()
            if function.domain not in _RUNTIME_DOMAINS and disputed.isdisjoint(function.opset_imports)
            if marks.OPAQUE not in function.metadata_props and self.is_expandable(function)
        ]

    def is_expandable(self, function: ir.Function) -> bool:
        """A call that passes on an attribute which its own caller may leave out must wait until that is inlined."""
        defaults = {name for name, parameter in function.attributes.items() if parameter.value is not None}
        given = (item for _, call in self.calls[function] for item in call.attributes.values())
        return bool(self.calls[function]) and not any(item.is_ref() and item.name in defaults for item in given)


def opaque_function(
    model: ir.Model,
    key: ir.OperatorIdentifier,
    region: Sequence[ir.Node],
    inputs: Sequence[ir.Value | None],
    outputs: Sequence[ir.Value],
    attributes: Mapping[str, ir.Attr],
) -> ir.Function:
    """A function that holds copies of these nodes and of their constants. It takes the attributes, and ignores them."""
    names, nodes = Names(), list[ir.Node]()
    parameters = [ir.Value(name=names.fresh((value and value.name) or "input")) for value in inputs]
    cloner = Cloner({value: own for value, own in zip(inputs, parameters, strict=True) if value}, names.fresh)
    for value in dict.fromkeys(value for node in region for value in walk.operands(node) if value not in inputs):
        if (tensor := constants.tensor_of(value)) is not None and value.producer() not in region:
            cloner.values[value] = held = ir.Value(name=names.fresh(value.name or ""))
            nodes.append(constants.constant_node(held, tensors.alias(tensor)))
    nodes += map(cloner.node, region)
    domains = {"", *(inner.domain for node in nodes for inner in walk.with_bodies(node))}
    opsets = {domain: version for domain, version in model.opset_imports.items() if domain in domains}
    body = ir.Graph(parameters, [cloner.values[value] or value for value in outputs], nodes=nodes, opset_imports=opsets)
    function = ir.Function(
        *key, graph=body, attributes=[ir.Attr(name, given.type, None) for name, given in attributes.items()]
    )
    function.metadata_props[marks.OPAQUE] = "1"
    return function


def add(model: ir.Model, function: ir.Function) -> None:
    """Add a function, and raise the model's IR version to one that has it."""
    model.functions[function.identifier()] = function
    model.ir_version = max(model.ir_version, _OVERLOADS_SINCE if function.overload else _FUNCTIONS_SINCE)


def called_by(graph: ir.Graph, model: ir.Model) -> list[ir.Function]:
    """The model's functions that the graph calls, be it through others."""
    found: set[ir.Function] = set()
    pending = [graph] if model.functions else []
    while pending:
        called = {model.functions.get(node.op_identifier()) for node in walk.nodes(pending.pop())}
        new = {function for function in called if function is not None} - found
        found |= new
        pending += [function.graph for function in new]
    return [function for function in model.functions.values() if function in found]
