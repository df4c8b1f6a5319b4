"""The part of a graph that a rewrite changes, with as much of what comes before it as its check needs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from itertools import count

import onnx_ir as ir

from onnxkit.graph import constants, identity, schemas, tensors, traits, walk
from onnxkit.graph.clone import Cloner
from onnxkit.rewrite import Edit

_SOURCES = (
    traits.LAYER_OPS
    | traits.INTEGER_PRODUCT_OPS
    | traits.NORM_OPS
    | traits.SOFTMAX_OPS
    | traits.CONTROL_FLOW_OPS
    | {"Attention", "NonMaxSuppression", "NonZero", "TopK", "Unique", "Compress"}
)
"""No rule proves anything about a value by looking through one of these, so their results may be made up."""
_THRESHOLDS = traits.COMPARISON_OPS | {"Clip", "Min", "Max", "ThresholdedRelu", "Shrink"}
_MOST_NODES = 2000
_LARGEST_SETTING, _LARGEST_LIST = 16, 1024
"""Larger constants are weights. Regions that differ only in their weights' values get one check."""
_LARGEST_CONTEXT_WEIGHT = 1 << 22


class Region:
    def __init__(self, edit: Edit, members: Collection[ir.Node]) -> None:
        assert edit.facts is not None
        self.edit, self.facts, self.members = edit, edit.facts, members
        self.old, self.new = _cone(edit.swaps, members), _cone(edit.swaps.values(), members)
        produced = {value for node in (*self.old, *self.new) for value in node.outputs}
        read = (value for node in (*self.old, *self.new) for value in walk.operands(node))
        edge = [value for value in dict.fromkeys((*read, *edit.swaps, *edit.swaps.values())) if value not in produced]
        self.constants = {value: tensor for value in edge if (tensor := constants.tensor_of(value)) is not None}
        self.inputs = [value for value in edge if value not in self.constants]
        """The values that are made up."""

    @property
    def nodes(self) -> list[ir.Node]:
        """The old and the new nodes, with those of their bodies."""
        return [inner for node in dict.fromkeys((*self.old, *self.new)) for inner in walk.with_bodies(node)]

    @property
    def has_softmax(self) -> bool:
        """Attention assumes that no score nears the numbers of its mask, so such a region gets no extreme inputs."""
        return any(node.op_type == "Softmax" for node in self.nodes)

    def thresholds(self) -> list[float]:
        """The numbers at which a result jumps or bends."""
        if self.has_softmax:
            return []
        numbers = []
        deciding = [node for node in self.nodes if node.op_type in _THRESHOLDS]
        for node in deciding:
            for tensor in (constants.tensor_of(value) for value in node.inputs if value is not None):
                if tensor is not None and tensor.size == 1 and tensor.dtype != ir.DataType.STRING:
                    numbers.append(tensor.numpy().item())
        for node in deciding:
            settings = node.attributes.values()
            numbers += [attribute.value for attribute in settings if attribute.type == ir.AttributeType.FLOAT]
        return [float(number) for number in numbers if number is not None and 1 < abs(number) < 1e30]

    def key(self) -> Hashable:
        """Equal for regions of one structure, whatever their inputs' sizes."""
        numbers: dict[ir.Value | None, Hashable] = {value: index for index, value in enumerate(self.inputs)}
        weights = {
            value
            for value, tensor in self.constants.items()
            if tensor.size > (_LARGEST_LIST if tensor.dtype == ir.DataType.INT64 else _LARGEST_SETTING)
        }
        old = {*self.edit.swaps, *(value for node in self.old for value in walk.operands(node))}
        new = {*self.edit.swaps.values(), *(value for node in self.new for value in walk.operands(node))}
        # A rule that drops a weight, and makes none in its place, has looked at its values.
        alike = weights if weights - old else weights & new
        for value, tensor in self.constants.items():
            is_weight = value in alike
            numbers[value] = (
                len(numbers),
                (tensor.dtype, tensor.shape.dims) if is_weight else identity.tensor_key(tensor),
            )
        steps = []
        for node in dict.fromkeys((*self.old, *self.new)):
            steps.append((node if walk.subgraphs(node) else identity.op_key(node), *map(numbers.get, node.inputs)))
            numbers.update(zip(node.outputs, count(len(numbers))))
        return self.edit.rule, *steps, *((numbers[old], numbers[new]) for old, new in self.edit.swaps.items())

    def models(self, types: Sequence[ir.DataType]) -> tuple[ir.Model, ir.Model]:
        """The old and the new side. Their inputs are `in0`, `in1` and so on, and their weights stay where they are."""
        return (
            self._model(types, self.old, self.edit.swaps, self.facts.opset),
            self._model(types, self.new, self.edit.swaps.values(), self.edit.opset),
        )

    def _model(
        self, types: Sequence[ir.DataType], nodes: list[ir.Node], ends: Iterable[ir.Value], opset: int
    ) -> ir.Model:
        names = (f"v{index}" for index in count())
        inputs = [ir.Value(name=f"in{index}", type=ir.TensorType(dtype)) for index, dtype in enumerate(types)]
        weights = [ir.Value(name=next(names), const_value=tensors.alias(tensor)) for tensor in self.constants.values()]
        given = dict(zip((*self.inputs, *self.constants), (*inputs, *weights), strict=True))
        cloner = Cloner({**given}, lambda _: next(names))
        copies, outputs = [cloner.node(node) for node in nodes], list[ir.Value]()
        for value in (value for node in copies for inner in walk.with_bodies(node) for value in inner.outputs):
            value.name, value.shape = next(names) if value.name is None else value.name, None
        for index, end in enumerate(ends):
            if (result := cloner.values[end]) is None or end in given or result in outputs:
                copies.append(ir.Node("", "Identity", [result], outputs=[result := ir.Value()]))
            result.name = f"out{index}"
            outputs.append(result)
        read = [weight for weight in weights if weight.uses()]
        opsets = {node.domain: node.version or 1 for node in nodes} | {**self.facts.opsets, "": opset}
        graph = ir.Graph(inputs, outputs, nodes=copies, initializers=read, opset_imports=opsets, name="edit")
        has_call = any(node.op_identifier() in self.edit.functions for node in self.nodes)
        return ir.Model(graph, ir_version=10, functions=[*self.edit.functions.values()] if has_call else [])


def regions(edit: Edit) -> Iterator[Region]:
    """Ever wider regions. A rule may rely on how its operands were computed, as when it has proved a mask causal."""
    replaced = [node for old in edit.swaps if (node := old.producer()) is not None]
    assert edit.facts is not None
    if edit.opset != edit.facts.opset:  # the nodes before it may be at either opset
        producers = (value.producer() for node in replaced for value in node.inputs if value is not None)
        identities = (node for node in producers if node and node.op_type == "Identity")
        yield Region(edit, {*replaced, *edit.added, *identities})
        return
    yield (narrow := Region(edit, {*replaced, *edit.removed, *edit.added}))
    yield (wide := Region(edit, _widened(narrow.members, narrow.inputs)))
    sources = [node for value in narrow.inputs if (node := value.producer()) is not None and _may_join(node)]
    operands = [value for node in sources for value in walk.operands(node)]
    yield Region(edit, _widened({*wide.members, *sources}, operands))


def _widened(members: Collection[ir.Node], values: Sequence[ir.Value]) -> set[ir.Node]:
    found, pending = set(members), list(values)
    for value in pending:
        node = value.producer()
        if node and node not in found and node.op_type not in _SOURCES and _may_join(node) and len(found) < _MOST_NODES:
            found.add(node)
            pending += walk.operands(node)
    return found


def _may_join(node: ir.Node) -> bool:
    weights = (constants.tensor_of(value) for value in node.inputs if value is not None)
    is_light = all(tensor is None or tensor.size <= _LARGEST_CONTEXT_WEIGHT for tensor in weights)
    return not node.domain and is_light and not schemas.draws_random_numbers(node) and not walk.subgraphs(node)


def _cone(ends: Iterable[ir.Value], members: Collection[ir.Node]) -> list[ir.Node]:
    """The members that compute these values, each after its operands."""
    ordered: dict[ir.Node, None] = {}
    pending = [node for value in ends if (node := value.producer()) in members and node]
    while pending:
        sources = (value.producer() for value in walk.operands(pending[-1]))
        if missing := [node for node in sources if node and node in members and node not in ordered]:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)
