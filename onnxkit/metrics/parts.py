"""Takes a tensor apart along the Concats that made it, so that boxes in pixels do not drown their scores."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, traits, walk
from onnxkit.graph.tensors import Array
from onnxkit.shapes.concrete import ConcreteShapes
from onnxkit.shapes.facts import Facts

Shape: TypeAlias = tuple[int, ...]

_ELEMENTWISE = traits.UNARY_OPS | traits.BROADCAST_OPS | {"Identity", "Clip", "CastLike", "Dropout", "PRelu"}
_SELECTIONS = frozenset({"Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress", "Pad", "Tile", "Expand"})
"""Ops that pick, repeat or add rows of their first operand."""
_SCATTERS = frozenset({"ScatterND", "ScatterElements"})
"""Ops that overwrite elements of their first operand. torch exports `y[..., :4] = boxes` as one."""
_MOST_PARTS = 16
"""More than this are the steps or rows of a few quantities."""
_LONGEST_CHAIN = 32
"""A Concat that lies more nodes before a tensor joins features of the network, and not results."""


def may_be_joined(value: ir.Value, model: ir.Model) -> bool:
    """Whether a Concat, a ScatterND or a function call lies behind the value. This infers nothing, and so is quick."""
    level = {value}
    for _ in range(_LONGEST_CHAIN):
        nodes = {node for node in map(ir.Value.producer, level) if node is not None}
        if any(
            walk.op_name(node) in ("Concat", "ScatterND") or node.op_identifier() in model.functions for node in nodes
        ):
            return True
        level = {source for result in level for source in _sources(result)}
    return False


def part_numbers(value: ir.Value, shape: Shape, facts: Facts, shapes: ConcreteShapes) -> Array | None:
    """For each element of the value, the number of its part. None if it has only one part."""
    numbers = _PartTracer(facts, shapes).numbers(value, shape, _LONGEST_CHAIN)
    return numbers if numbers is not None and numbers.size and numbers.min() < numbers.max() else None


def _sources(value: ir.Value) -> list[ir.Value]:
    """The values whose parts are also those of this one."""
    node = value.producer()
    if node is None or node.domain:
        return []
    position = node.outputs.index(value)
    if node.op_type == "If":
        return [branch.outputs[position] for branch in walk.subgraphs(node) if position < len(branch.outputs)]
    if node.op_type in ("Loop", "Scan"):
        position += node.op_type == "Loop"  # a Loop's body returns its condition first
        return [body.outputs[position] for body in walk.subgraphs(node) if position < len(body.outputs)]
    if node.op_type in _ELEMENTWISE:
        return [operand for operand in node.inputs if operand is not None and operand.producer() is not None]
    if node.op_type in _SELECTIONS or node.op_type in _SCATTERS or node.op_type in traits.VIEW_OPS:
        return [operand for operand in node.inputs[:1] if operand is not None]
    return []


class _PartTracer:
    """Sizes are passed up from the result, where the run has shown them, and part numbers are passed back down."""

    def __init__(self, facts: Facts, shapes: ConcreteShapes) -> None:
        self._facts, self._shapes = facts, shapes
        self._known: dict[tuple[ir.Value, Shape], Array | None] = {}

    def numbers(self, value: ir.Value, shape: Shape, reach: int) -> Array | None:
        node = value.producer()
        if node is None or reach == 0 or 0 in shape or self._facts.schema(node) is None:
            return None
        if (value, shape) not in self._known:
            self._known[value, shape] = self._traced(node, value, shape, reach - 1)
        return self._known[value, shape]

    def _traced(self, node: ir.Node, value: ir.Value, shape: Shape, reach: int) -> Array | None:
        if node.op_type == "Concat":
            return self._joined(node, shape, reach)
        sources = _sources(value)
        if not sources:
            return None
        if node.op_type == "Transpose":
            return self._transposed(node, sources[0], shape, reach)
        if node.op_type in traits.RESHAPE_OPS:
            return self._reshaped(sources[0], shape, reach)
        if node.op_type in _SELECTIONS:
            return self._selected(node, value, sources[0], shape, reach)
        if node.op_type == "ScatterND":
            return _overlaid([self.numbers(sources[0], shape, reach), _overwritten(node, shape)])
        if node.op_type in ("Loop", "Scan"):
            return self._stacked(sources[0], shape, reach)
        # Which branch of an If ran is not known, so the parts of each that fits the shape are kept apart.
        fitting = [source for source in sources if self._may_have(source, shape)]
        return _overlaid([self.numbers(source, shape, reach) for source in fitting])

    def _may_have(self, value: ir.Value, shape: Shape) -> bool:
        known = self._shapes[value]
        if known is None:
            return True
        return len(known) == len(shape) and all(size in (None, real) for size, real in zip(known, shape, strict=True))

    def _transposed(self, node: ir.Node, source: ir.Value, shape: Shape, reach: int) -> Array | None:
        order = node.attributes.get_ints("perm") or range(len(shape))[::-1]
        if len(order) != len(shape):
            return None
        numbers = self.numbers(source, tuple(shape[axis] for axis in np.argsort(order)), reach)
        return None if numbers is None else numbers.transpose(order)

    def _reshaped(self, source: ir.Value, shape: Shape, reach: int) -> Array | None:
        before = _completed(self._shapes[source], math.prod(shape))
        numbers = None if before is None else self.numbers(source, before, reach)
        return None if numbers is None else numbers.reshape(shape)

    def _stacked(self, source: ir.Value, shape: Shape, reach: int) -> Array | None:
        """A loop's result is that of its body, with or without a first axis for the iterations."""
        for before in (shape, shape[1:]):
            if self._may_have(source, before) and (numbers := self.numbers(source, before, reach)) is not None:
                return np.broadcast_to(numbers, shape)
        return None

    def _selected(self, node: ir.Node, result: ir.Value, source: ir.Value, shape: Shape, reach: int) -> Array | None:
        known = self._shapes[source]
        if not known:
            return None
        numbers = self.numbers(source, tuple(1 if size is None else size for size in known), reach)
        if numbers is None:
            return None
        picked = self._picked(node, result, numbers)
        if picked is not None and picked.shape == shape:
            return picked
        # Whichever rows are picked, as the best boxes are, each has all the parts.
        row = _without_repeats(numbers)
        axis = node.attributes.get_int("axis", 0) % row.ndim
        added = len(shape) - row.ndim
        if added and row.shape[axis] == 1:
            row = row.reshape(*row.shape[:axis], *[1] * max(added + 1, 0), *row.shape[axis + 1 :])
        while row.ndim > len(shape) and len(row) == 1:
            row = row[0]
        fits = row.ndim <= len(shape) and all(a in (1, b) for a, b in zip(row.shape[::-1], shape[::-1], strict=False))
        return np.broadcast_to(row, shape) if fits else None

    def _picked(self, node: ir.Node, result: ir.Value, numbers: Array) -> Array | None:
        """The op's result on the numbers, if constants say which elements it takes."""
        axis = node.attributes.get_int("axis", 0)
        if node.op_type == "Gather":
            indices = None if node.inputs[1] is None else constants.tensor_of(node.inputs[1])
            return None if indices is None else numbers.take(indices.numpy(), axis, mode="wrap")
        if node.op_type == "Split":
            sizes = [self._size(piece, axis) for piece in node.outputs]
            if None in sizes:
                return None
            return np.split(numbers, np.cumsum(np.array(sizes))[:-1], axis)[node.outputs.index(result)]
        return self._sliced(node, numbers) if node.op_type == "Slice" else None

    def _sliced(self, node: ir.Node, numbers: Array) -> Array | None:
        defaults = {"starts": None, "ends": None, "steps": [1] * numbers.ndim, "axes": range(numbers.ndim)}
        arguments = [self._facts.sizes_argument(node, name, default) for name, default in defaults.items()]
        index = [slice(None)] * numbers.ndim
        for start, end, step, axis in zip(*(argument or () for argument in arguments), strict=False):
            if not (
                isinstance(axis, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int)
            ):
                return None
            index[axis] = slice(start, end, step or None)
        return numbers[tuple(index)]

    def _size(self, value: ir.Value, axis: int) -> int | None:
        shape = self._shapes[value]
        return shape[axis] if shape and -len(shape) <= axis < len(shape) else None

    def _joined(self, node: ir.Node, shape: Shape, reach: int) -> Array | None:
        axis = node.attributes.get_int("axis", 1)
        if not -len(shape) <= axis < len(shape):
            return None
        axis %= len(shape)
        operands = [operand for operand in node.inputs if operand is not None]
        sizes = [self._size(operand, axis) for operand in operands]
        rest = shape[axis] - sum(filter(None, sizes))
        if sizes.count(None) > 1 or rest < 0 or (rest and None not in sizes):
            return None
        pieces = []
        for operand, size in zip(operands, sizes, strict=True):
            own = (*shape[:axis], rest if size is None else size, *shape[axis + 1 :])
            numbers = self.numbers(operand, own, reach)
            pieces.append(np.zeros(own, np.uint8) if numbers is None else numbers)
        if _are_levels(pieces, axis):
            return np.concatenate(pieces, axis)
        is_few = sum(map(_count, pieces)) <= _MOST_PARTS
        return _numbered(pieces, range(len(pieces)) if is_few else [*map(_kind, operands)], axis)


def _overwritten(node: ir.Node, shape: Shape) -> Array | None:
    """1 for each element that a ScatterND writes and 0 for the others, if its indices are a constant."""
    tensor = None if node.inputs[1] is None else constants.tensor_of(node.inputs[1])
    if tensor is None:
        return None
    numbers = np.zeros(shape, np.uint8)
    try:
        numbers[tuple(np.moveaxis(tensor.numpy(), -1, 0))] = 1
    except IndexError:  # the shape has a guessed size
        return None
    return numbers


def _count(numbers: Array) -> int:
    return int(numbers.max(initial=0)) + 1


def _kind(value: ir.Value) -> str:
    """The op that computed the value, apart from those that only reshaped it."""
    while (node := value.producer()) is not None and node.op_type in traits.VIEW_OPS and node.inputs[0] is not None:
        value = node.inputs[0]
    return "" if node is None else node.op_type


def _are_levels(pieces: Sequence[Array], axis: int) -> bool:
    """Whether the pieces are rows that all have the same parts, as the levels of a detector are."""
    rows = [_without_repeats(piece) for piece in pieces if piece.size]
    return rows[0].size > 1 and all(row.shape[axis] == 1 and np.array_equal(row, rows[0]) for row in rows)


def _numbered(pieces: Sequence[Array], kinds: Sequence[Hashable], axis: int) -> Array | None:
    """The pieces joined, where only those of one kind share numbers. None if that makes too many parts."""
    counts: dict[Hashable, int] = {}
    for piece, kind in zip(pieces, kinds, strict=True):
        counts[kind] = max(counts.get(kind, 0), _count(piece))
    firsts = dict(zip(counts, np.cumsum([0, *counts.values()]).tolist(), strict=False))
    if sum(counts.values()) > np.iinfo(np.uint8).max:
        return None
    return np.concatenate([piece + firsts[kind] for piece, kind in zip(pieces, kinds, strict=True)], axis)


def _overlaid(numberings: Sequence[Array | None]) -> Array | None:
    """Numbers under which two elements are in one part only if they are so in every numbering."""
    known = [numbers for numbers in numberings if numbers is not None]
    if not known:
        return None
    found = known[0]
    for numbers in known[1:]:
        pairs, inverse = np.unique(found.astype(np.uint16) << 8 | numbers, return_inverse=True)
        if len(pairs) <= _MOST_PARTS:
            found = inverse.reshape(found.shape).astype(np.uint8)
    return found


def _without_repeats(numbers: Array) -> Array:
    """The numbers with a length of 1 on each axis along which they do not change."""
    for axis in range(numbers.ndim):
        first = numbers.take([0], axis)
        if (first == numbers).all():
            numbers = first
    return numbers


def _completed(shape: list[int | None] | None, count: int) -> Shape | None:
    """The shape with its one unknown size chosen so that it has `count` elements."""
    if shape is None or shape.count(None) > 1:
        return None
    known = math.prod(size for size in shape if size is not None)
    full = tuple(count // max(known, 1) if size is None else size for size in shape)
    return full if math.prod(full) == count else None
