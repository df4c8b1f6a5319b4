"""Gives a reshape the freed sizes: it sees which axes are merged, and splits them again in the same way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from itertools import product as combinations
from math import prod

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.passes.edit.dynamic.doubts import Doubt
from onnxkit.passes.edit.dynamic.reader import Number, SizeReader
from onnxkit.passes.edit.dynamic.walker import built
from onnxkit.shapes import dims
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.polynomial import Dim, exact_quotient, product, symbols

_MOST_READINGS = 256


class Reshapes:
    """Mends reshapes, and remembers which axes they have merged."""

    def __init__(self, reader: SizeReader) -> None:
        self._reader, self._evidence = reader, reader.evidence
        self._whole: dict[Dim, Dim] = {}
        """The size that a product of rounded parts was split from, and equals on every run."""

    def mend(self, node: ir.Node) -> None:
        reader, evidence = self._reader, self._evidence
        source = reader.shape(first(node))
        if not any(map(evidence.is_free, source)):
            return
        carried = [reader.doubts.open_on(first(node), axis) for axis in range(len(source))]
        target = self._target(node, source)
        rest = prod(evidence.was(size) for size in target if size != -1) or 1
        numbers = [evidence.was(product(source)) // rest if size == -1 else evidence.was(size) for size in target]
        entries = evidence.result_sizes(node, numbers)
        shape: list[Dim] = []
        for taken, axes in _groups(source, [evidence.was(size) for size in source], numbers):
            parts = source[taken.start : taken.stop]
            if len(axes) == 1 and (len(parts) == 1 or not any(map(evidence.is_free, parts))):
                reader.guessed_axes += [(doubt, axes[0]) for axis in taken for doubt in carried[axis]]
            shape += self._regrouped(
                node, parts, [target[index] for index in axes], [entries[index] for index in axes], axes
            )
        if len(shape) != len(target) or not self._fits(shape, entries):
            shape = self._by_entries(node, source, target, entries)
        self._doubt_single_window(node, source, target, shape)
        shape = [self._whole.get(size, size) for size in shape]
        is_computed = node.op_type == "Reshape" and product(target) == product(source)
        if len(shape) == len(target) and tuple(shape) != reader.as_inferred(node) and not is_computed:
            reader.substitute(node, reader.reshaped(first(node), shape), shape)

    def _doubt_single_window(self, node: ir.Node, source: Shape, target: Sequence[Dim], shape: Sequence[Dim]) -> None:
        """A new axis of size 1 before a free one may count windows, of which the old size held just one."""
        reader, is_free = self._reader, self._evidence.is_free
        if node.op_type != "Reshape" or shape.count(1) <= source.count(1) or reader.is_shown(node, source):
            return
        counts = [index for index in range(1, len(shape) - 1) if shape[index] == 1 and is_free(shape[index + 1])]
        counts = [index for index in counts if isinstance(target[index + 1], int) and target[index + 1] != -1]
        if len(counts) > 1 or any(target[index] == -1 for index in counts):
            reader.doubts.add(node, "makes one window of a whole axis, and the window is taken to grow with it")

    def _target(self, node: ir.Node, source: Shape) -> list[Dim]:
        reader, evidence = self._reader, self._evidence
        if node.op_type == "Reshape":
            entries = built(reader.b.sizes(node, "shape"))
            copies = not reader.b.attribute(node, "allowzero")
            return [
                source[index] if size == 0 and copies and index < len(source) else size
                for index, size in enumerate(entries)
            ]
        if node.op_type == "Squeeze":
            ones = tuple(1 if evidence.was(size) == 1 else size for size in source)
            if not reader.b.sizes(node, "axes"):  # which takes away every axis that was 1
                return [size for size in ones if size != 1]
            return list(reader.requested(node, ones))
        return list(reader.requested(node, source))

    def _fits(self, shape: Sequence[Dim], entries: Sequence[Sequence[int]]) -> bool:
        pairs = zip(shape, entries, strict=True)
        return all(self._evidence.values(size)[: len(values)] == values for size, values in pairs)

    def _regrouped(
        self, node: ir.Node, parts: Shape, target: Shape | list[Dim], entries: list[list[int]], axes: range
    ) -> Shape:
        """Sizes for some axes of the result, which hold the same elements as these `parts` of the source."""
        evidence = self._evidence
        total = product(parts)
        numbers = [values[0] for values in entries]
        if len(target) == 1:
            self._note_merge(parts)
            return (total,)
        given = tuple(number if size == -1 else size for size, number in zip(target, numbers, strict=True))
        if not target or product(given) == total:
            return given
        if -1 not in target and symbols(product(given)) >= symbols(total):  # the graph computes them
            return given
        sure = [shape for shape in self._in_order(parts, numbers) if self._fits(shape, entries)]
        if -1 in target and all(number == 1 for number in numbers[: target.index(-1)]):  # a count of what follows
            sure = sure or [_with_rest(total, given, target.index(-1))]
        elif -1 in target and any(map(evidence.is_free, given)):
            sure = [_with_rest(total, given, target.index(-1))]
        readings = [shape for shape in sure if self._fits(shape, entries)]
        is_sure = len(readings) == 1
        readings = readings or [shape for shape in self._others(total, given, target) if self._fits(shape, entries)]
        if not readings:
            return given
        shape = readings[0]
        if not is_sure and (len(readings) > 1 or not evidence.varies([total], len(entries[0]))):
            doubt = self._doubt(node, readings, numbers)
            fixed = [axis for axis, size in zip(axes, shape, strict=True) if isinstance(size, int) and size != 1]
            if len(fixed) == 1 and sum(map(evidence.is_free, shape)) == 1:
                self._reader.guessed_axes.append((doubt, fixed[0]))
        if product(shape) != total:
            self._whole[product(shape)] = total
        return shape

    def _doubt(self, node: ir.Node, readings: Sequence[Shape], numbers: Sequence[int]) -> Doubt:
        doubts = self._reader.doubts
        first_reading, *others = (f"[{', '.join(map(doubts.spelled, shape))}]" for shape in readings[:2])
        rival = f", but {others[0]} fits too" if others else ""
        return doubts.add(node, f"makes axes of {list(numbers)}, which are taken to be {first_reading}{rival}")

    def _note_merge(self, parts: Shape) -> None:
        factors = tuple(size for size in parts if size != 1)
        if len(factors) > 1 and not isinstance(total := product(factors), int):
            self._evidence.merged.setdefault(total, {})[factors] = None

    def _unmerged(self, parts: Shape) -> Iterator[Shape]:
        """These axes, with each merged one as the axes that it was made of."""
        choices = [
            [axes for merge in self._evidence.merged.get(size, ()) for axes in self._unmerged(merge)] for size in parts
        ]
        choices = [found or [(size,)] for size, found in zip(parts, choices, strict=True)]
        for choice in islice(combinations(*choices), _MOST_READINGS):
            yield tuple(size for axes in choice for size in axes)

    def _in_order(self, parts: Shape, numbers: Sequence[int]) -> list[Shape]:
        """The ways to make these numbers of the axes in their order, without cutting through one that is free."""
        plain = self._dealt(parts, numbers)
        ways = [plain] if plain else [self._dealt(factors, numbers) for factors in self._unmerged(parts)]
        for hand in (hand for way in ways for hand in way or ()):
            self._note_merge(hand)
        return list(dict.fromkeys(tuple(map(product, way)) for way in ways if way))

    def _dealt(self, factors: Shape, numbers: Sequence[int]) -> list[Shape] | None:
        """The factors that go into each number. A fixed one may be divided between neighbours."""
        pending = [size for size in factors if size != 1]
        hands = []
        for number in numbers:
            hand: list[Dim] = []
            while number > 1 and pending:
                size = pending.pop(0)
                if number % self._evidence.was(size) == 0:
                    hand.append(size)
                    number //= self._evidence.was(size)
                elif isinstance(size, int) and size % number == 0:
                    hand.append(number)
                    pending.insert(0, size // number)
                    number = 1
                else:
                    return None
            hands.append(tuple(hand))
        return None if pending else hands

    def _others(self, total: Dim, given: Shape, target: Sequence[Dim]) -> list[Shape]:
        """Further readings, the likeliest first: sizes that tensors have had, and then one axis that takes the rest."""
        evidence = self._evidence
        choices = [[size, *evidence.seen_as(size)] if isinstance(size, int) else [size] for size in given]
        seen = [shape for shape in islice(combinations(*choices), _MOST_READINGS) if product(shape) == total]
        order = sorted(range(len(given)), key=lambda index: (target[index] != -1, given[index] == 1))
        rests = [_with_rest(total, given, index) for index in order if isinstance(given[index], int)]
        rests.sort(key=lambda shape: product(shape) != total)
        return list(dict.fromkeys([*seen, *rests]))

    def _by_entries(self, node: ir.Node, source: Shape, target: Sequence[Dim], entries: list[list[int]]) -> list[Dim]:
        """The shape read size by size, for exports that show that the axes do not go together as one suggests."""
        varying = [
            index for index, values in enumerate(entries) if len(set(values)) > 1 and isinstance(target[index], int)
        ]
        if not varying:
            return []
        shape = [values[0] if isinstance(size, int) else size for size, values in zip(target, entries, strict=True)]
        rest = max(varying, key=lambda index: (not self._evidence.seen_as(entries[index][0]), entries[index][0]))
        for index in varying:
            if index != rest:
                shape[index] = self._reader.read(node, Number("size", entries[index]))
        return list(_with_rest(product(source), tuple(shape), rest))


def _with_rest(total: Dim, shape: Shape, axis: int) -> Shape:
    others = product(size for index, size in enumerate(shape) if index != axis)
    rest = exact_quotient(total, others) or dims.floor_divide(total, others)
    return (*shape[:axis], rest, *shape[axis + 1 :])


def _groups(source: Shape, before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements on both sides."""
    left = right = 0
    while left < len(before) or right < len(after):
        start, begin = left, right
        is_one = before[left : left + 1] == [1]
        to_one = after[right : right + 1] == [1]
        spare = _leading_ones(before[left:]) - _leading_ones(after[right:])
        if is_one and source[left] == 1 and spare > 0:
            left += 1
        elif to_one and not is_one:
            right += 1
        else:
            left, right = min(left + 1, len(before)), min(right + 1, len(after))
        while (have := prod(before[start:left])) != (need := prod(after[begin:right])):
            if (left == len(before) and have < need) or (right == len(after) and need < have):
                return
            if have < need:
                left += 1
            else:
                right += 1
        yield range(start, left), range(begin, right)


def _leading_ones(sizes: Sequence[int]) -> int:
    return sum(takewhile(lambda size: size == 1, sizes))
