"""Numbers values, so that those of two models get one number exactly if they are computed in the same way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy

import onnx_ir as ir

from onnxkit.graph import constants, edges, identity, walk
from onnxkit.graph.tensors import Tensor


class Structure:
    """Names do not count. An Identity is its operand, and a call is its function's body."""

    def __init__(
        self,
        model: ir.Model,
        numbers: dict[Hashable, int],
        tensor_key: Callable[[Tensor], Hashable] = identity.tensor_key,
    ) -> None:
        """Models that are compared share `numbers`. Give the inputs theirs with `assume`."""
        self._functions, self._numbers, self._tensor_key = model.functions, numbers, tensor_key
        self._of: dict[ir.Value | None, int] = {None: self.number(None)}
        self._arguments: Mapping[str, Hashable] = {}
        """The attributes of the call, inside a function."""
        self._calls: dict[Hashable, Structure] = {}
        self._enter(model.graph, 0)
        for function in model.functions.values():
            self.assume(function.inputs, (self.number(("parameter", index)) for index, _ in enumerate(function.inputs)))
            self._enter(function.graph, -1000)

    def number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def assume(self, values: Iterable[ir.Value], numbers: Iterable[int]) -> None:
        self._of.update(zip(values, numbers, strict=False))

    def of(self, values: Sequence[ir.Value | None]) -> tuple[int, ...]:
        pending = list(values)
        while pending:
            if (value := pending[-1]) is None or value in self._of:
                pending.pop()
            elif (tensor := constants.tensor_of(value) or value.const_value) is not None:
                self._of[value] = self.number(self._tensor_key(tensor))
            elif (node := value.producer()) is None:
                self._of[value] = self.number(value)
            elif missing := [source for source in _sources(node, value) if source not in self._of]:
                pending += missing
            else:
                self._of[value] = self._computed(node, value)
        return tuple(self._of[value] for value in values)

    def _enter(self, graph: ir.Graph, depth: int) -> None:
        for body in (body for node in graph for body in walk.subgraphs(node)):
            self.assume(body.inputs, (self.number((depth, index)) for index, _ in enumerate(body.inputs)))
            self._enter(body, depth + 1)

    def _computed(self, node: ir.Node, value: ir.Value) -> int:
        op = walk.op_name(node)
        index = value.index() or 0
        sources = self.of(_sources(node, value))
        if op == "Identity" and sources:
            return sources[0]
        attributes = {name: self._attribute(item) for name, item in sorted(edges.attributes(node).items())}
        if (function := self._functions.get(node.op_identifier())) is not None and index < len(function.outputs):
            return self._called(function, sources, attributes).of([function.outputs[index]])[0]
        if op == "If" or (op == "Loop" and index >= _states(node)):  # its sources say which output it is
            return self.number((op, sources))
        count = op in ("Loop", "Scan") or len(node.outputs)
        if op == "Scan":
            for name in ("scan_output_axes", "scan_output_directions"):
                every = [*[0] * _states(node), *node.attributes.get_ints(name, ()), *[0] * len(node.outputs)]
                attributes[name] = every[index]
        return self.number((op, node.overload, count, *attributes.items(), sources, index))

    def _attribute(self, item: ir.Attr) -> Hashable:
        if item.ref_attr_name:
            return self._arguments.get(item.ref_attr_name, item.ref_attr_name)
        return item.type == ir.AttributeType.GRAPH or identity.attribute_key(item)

    def _called(self, function: ir.Function, operands: Sequence[int], given: Mapping[str, Hashable]) -> Structure:
        if (key := (function, tuple(operands), *given.items())) not in self._calls:
            self._calls[key] = inner = copy(self)
            defaults = {
                name: self._attribute(default)
                for name, default in function.attributes.items()
                if default.value is not None
            }
            inner._of = {None: self._of[None]}
            inner._arguments = {**defaults, **given}
            inner.assume(function.inputs, [*operands, *[self._of[None]] * len(function.inputs)])
            inner._enter(function.graph, self.number(key) << 20)
        return self._calls[key]


def _states(node: ir.Node) -> int:
    """How many values a Loop or a Scan carries."""
    return len(node.inputs) - node.attributes.get_int("num_scan_inputs", 2)


def _sources(node: ir.Node, value: ir.Value) -> list[ir.Value | None]:
    """The node's inputs, and the outputs of its bodies as far as this value depends on them."""
    op = walk.op_name(node)
    index = value.index() or 0
    bodies = identity.bodies_by_name(node)
    if op == "If":
        return [*node.inputs, *(result for body in bodies for result in body.outputs[index : index + 1])]
    if op in ("Loop", "Scan"):
        conditions = 1 if op == "Loop" else 0  # a Loop's body returns its condition first
        own = conditions + index
        carried = (result for body in bodies for result in body.outputs[: conditions + _states(node)])
        return [*node.inputs, *carried, *(result for body in bodies for result in body.outputs[own : own + 1])]
    return [*node.inputs, *(result for body in bodies for result in body.outputs)]
