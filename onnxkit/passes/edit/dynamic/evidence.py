"""What the freed sizes, and the numbers that may follow from them, are in each export."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, inputs
from onnxkit.graph import constants
from onnxkit.graph.tensors import Array
from onnxkit.passes.edit.dynamic.formulas import Samples
from onnxkit.passes.edit.dynamic.twins import Twins
from onnxkit.passes.edit.dynamic.walker import Walker
from onnxkit.shapes import dims
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Atom, Dim, Sizes, lone_atom, product, symbols

_STAND_INS = (1009, 1013, 1019, 1021, 1031, 1033, 1039, 1049)
"""Primes for the sizes that were dynamic all along, so that no other size is mistaken for one of them."""
_FOLLOW_THEIR_INPUT = ("Resize", "Upsample", "ConvTranspose", "MaxPool", "AveragePool", "LpPool", "MaxUnpool", "STFT")


class Evidence:
    """The sizes in each export. A list with an entry for each has the model's first, and only that without a twin."""

    def __init__(self, walker: Walker, old_sizes: Mapping[str, int], others: Sequence[Twins]) -> None:
        self._walker, self.others = walker, others
        labels = {label: symbol for symbol, label in walker.facts.labels.items()}
        self.named = {labels[label]: label for label in old_sizes}
        """The symbols that the user has freed."""
        self._freed = set(self.named)
        self._stand_ins: Sizes = {}
        each = [old_sizes, *(twins.export.sizes for twins in others)]
        self._numbers = [{symbol: sizes[label] for symbol, label in self.named.items()} for sizes in each]
        self.seen: dict[Dim, set[int]] = {}
        """The free sizes so far, each with the axes that had it, counted from the end."""
        self.merged: dict[Dim, dict[Shape, None]] = {}
        """For a size, each list of axes that a reshape has made it of."""
        self.joined: dict[Dim, dict[Shape, None]] = {}
        """For a size, each list of parts that a Concat has made it of."""
        self._samples: dict[Dim, list[int]] = {}
        for symbol in self.named:
            symbol.low = 1
        for value in walker.rewriter.model.graph.inputs:
            self._note_sizes(value)

    def is_free(self, size: Dim) -> bool:
        """Whether the size changes with a freed one."""
        return not isinstance(size, int) and not symbols(size).isdisjoint(self._freed)

    def is_plain(self, size: Dim) -> bool:
        """Whether the size follows from the freed ones alone."""
        return self.is_free(size) and symbols(size) <= self._freed

    def was(self, size: Dim) -> int:
        """The number that the size had in the model's own export."""
        return size if isinstance(size, int) else self.values(size)[0]

    def values(self, size: Dim) -> list[int]:
        """The number that the size has in each export."""
        if size not in self._samples:
            for symbol in sorted(symbols(size) - self._numbers[0].keys(), key=lambda symbol: symbol.key):
                self._stand_in(symbol)
            self._samples[size] = [dims.evaluate(size, self._stand_ins | numbers) for numbers in self._numbers]
        return self._samples[size]

    def samples(self, sizes: Iterable[Dim], count: int) -> Samples:
        """The numbers in the first `count` exports, for those of these sizes that follow from the freed ones."""
        return {size: self.values(size)[:count] for size in sizes if self.is_plain(size)}

    def input_sizes(self) -> list[Dim]:
        """Each freed size, and their product in each input."""
        shapes = (self._walker.b.shape(value) or () for value in self._walker.rewriter.model.graph.inputs)
        areas = (product(filter(self.is_free, shape)) for shape in shapes)
        return [size for size in dict.fromkeys([*(symbol.as_dim() for symbol in self.named), *areas]) if size != 1]

    def varies(self, sizes: Iterable[Dim], count: int) -> bool:
        """Whether the first `count` exports show what happens when any of these sizes changes."""
        given = [size for size in sizes if self.is_free(size)] or self.input_sizes()
        parts = {symbol.as_dim() for size in given for symbol in symbols(size) & self._freed}
        return all(len(set(self.values(size)[:count])) > 1 for size in (*given, *parts))

    def seen_as(self, number: int, near: Dim = 0, axis: int | None = None) -> list[Dim]:
        """The free sizes that were this number. First come those of the same symbols as `near`, then of this axis."""
        alike = [size for size in self.seen if self.was(size) == number and self.is_plain(size)]
        return sorted(
            alike, key=lambda size: (size != near, symbols(size) != symbols(near), axis not in self.seen[size])
        )

    def twins(self, node: ir.Node) -> list[tuple[Facts, ir.Node]]:
        """The node that answers to this one in each further export, or none unless all have one."""
        found = [(twins.facts, twins.nodes[node]) for twins in self.others if node in twins.nodes]
        return found if len(found) == len(self.others) else []

    def arguments(self, node: ir.Node, name: str, default: Sequence[Dim] | None = None) -> list[list[int]]:
        """For each entry of a list that the node takes, its number in each export."""
        ours = self._walker.b.sizes(node, name, default) or ()
        return self._entries(
            ours, [(facts, facts.sizes_argument(twin, name, default)) for facts, twin in self.twins(node)]
        )

    def elements(self, node: ir.Node, position: int) -> list[list[int]]:
        """For each entry of an operand that is a short list of integers, its number in each export."""
        operand = node.inputs[position]
        ours = (operand and self._walker.b.elements(operand)) or ()
        theirs = [(facts, twin.inputs[position]) for facts, twin in self.twins(node)]
        return self._entries(ours, [(facts, facts[value].elements) for facts, value in theirs if value is not None])

    def result_sizes(self, node: ir.Node, ours: Sequence[Dim]) -> list[list[int]]:
        """For each axis of the node's result, its size in each export."""
        return self._entries(ours, [(facts, facts[twin.outputs[0]].shape) for facts, twin in self.twins(node)])

    def arrays(self, node: ir.Node, position: int) -> list[Array]:
        """A constant operand, in each export."""
        operands = [node.inputs[position], *(twin.inputs[position] for _, twin in self.twins(node))]
        tensors = [constant_behind(operand) for operand in operands]
        known = tensors[:1] if None in tensors else tensors
        return [tensor.numpy() for tensor in known if tensor is not None]

    def note_result(self, node: ir.Node, index: int, old: ir.Value, new: ir.Value) -> None:
        """Learn the free sizes of one result of a mended node."""
        b = self._walker.b
        before = self._walker.old[old].shape or ()
        for axis, (was, size) in enumerate(zip(before, b.shape(new) or (), strict=False)):
            symbol = lone_atom(size)
            if (
                symbol is None
                or symbol.function
                or symbol in self._freed
                or not self._walker.facts.is_own_size(new, axis)
            ):
                continue
            # A size that inference has no formula for is free too, if its number in each export is known.
            if isinstance(was, int):
                shapes = [facts[twin.outputs[index]].shape or before for facts, twin in self.twins(node)]
                self._learn_numbers(symbol, was, [shape[axis] for shape in shapes])
            if isinstance(was, int) or node.op_type in _FOLLOW_THEIR_INPUT:
                self._freed.add(symbol)
        self._note_sizes(new)
        if node.op_type == "Concat" and (along := axis_of(b, node, b.rank(new))) is not None:
            parts = tuple(self._walker.shape(value)[along] for value in inputs(node))
            if len(parts) > 1 and self.is_free(sum(parts)):
                self.joined.setdefault(sum(parts), {})[parts] = None

    def _learn_numbers(self, symbol: Atom, own: int, elsewhere: Sequence[Dim]) -> None:
        """An export that does not show its number is taken to have the model's own."""
        for numbers, size in zip_longest(self._numbers, [own, *elsewhere]):
            numbers[symbol] = size if isinstance(size, int) else own
        self._samples.pop(symbol.as_dim(), None)

    def _note_sizes(self, value: ir.Value) -> None:
        shape = self._walker.b.shape(value) or ()
        for axis, size in enumerate(shape, -len(shape)):
            if self.is_free(size):
                self.seen.setdefault(size, set()).add(axis)

    def _stand_in(self, symbol: Atom) -> int:
        return self._stand_ins.setdefault(symbol, _STAND_INS[len(self._stand_ins) % len(_STAND_INS)])

    def _entries(self, ours: Sequence[Dim], theirs: Sequence[tuple[Facts, Sequence[Dim] | None]]) -> list[list[int]]:
        entries = []
        for index, size in enumerate(ours):
            found = [self._number(facts, sizes[index]) for facts, sizes in theirs if sizes and len(sizes) == len(ours)]
            numbers = [number for number in found if number is not None]
            entries.append([self.was(size), *(numbers if len(numbers) == len(theirs) else ())])
        return entries

    def _number(self, facts: Facts, size: Dim) -> int | None:
        """The number of a size in another export. Only the symbols for the inputs' axes mean the same there."""
        origins = [facts.origins[symbol] for symbol in symbols(size)]
        if not all(
            value.is_graph_input() and value.graph is facts.root and axis is not None for value, axis in origins
        ):
            return None
        return dims.evaluate(size, {symbol: self._stand_in(symbol) for symbol in symbols(size)})


def constant_behind(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The value's constant, also behind Identity nodes, which torch adds for each further name of equal constants."""
    while value is not None and (node := value.producer()) is not None and node.op_type == "Identity":
        value = node.inputs[0]
    return None if value is None else constants.tensor_of(value)
