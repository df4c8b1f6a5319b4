"""Frees sizes that are no batch, such as a picture's height.

Inference carries their symbols through most nodes. What is left is each constant that equals what a size was.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, takewhile
from itertools import product as combinations
from math import prod

import onnx_ir as ir

from onnxkit.analysis.lanes import lanes, slice_windows
from onnxkit.analysis.operands import first
from onnxkit.graph import schemas, walk
from onnxkit.passes.edit.dynamic.baked import Unbaker
from onnxkit.passes.edit.dynamic.walker import Walker, built, padded
from onnxkit.rewrite import Rewriter
from onnxkit.shapes import dims
from onnxkit.shapes.annotate import spell
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.fact import Demand
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Atom, Dim, product, symbols

_STAND_INS = (1009, 1013, 1019, 1021, 1031, 1033, 1039, 1049)
"""Primes for the sizes that were dynamic all along, so that no other size is mistaken for one of them."""
_MOST_GUESSES = 4096


class FreeLengths(Walker):
    def __init__(self, rewriter: Rewriter, old: Facts, old_sizes: Mapping[str, int], wanted: Mapping[str, int]) -> None:
        super().__init__(rewriter, old, " and ".join(map(repr, old_sizes)))
        labels = {label: symbol for symbol, label in self.facts.labels.items()}
        self._freed = {labels[label] for label in old_sizes}
        for symbol in self._freed:
            symbol.low = 1
        self._numbers: dict[Atom, int] = {labels[label]: size for label, size in old_sizes.items()}
        self._wanted = {labels[label]: size for label, size in wanted.items() if label in old_sizes}
        self._seen: dict[Dim, None] = {}
        """The symbolic sizes, in the order in which they came."""
        self._note_sizes(rewriter.model.graph.inputs)

    def mend(self, node: ir.Node) -> None:
        op, demands = walk.op_name(node), len(self.facts.demands)
        outputs = node.outputs
        if op in ("If", "Loop", "Scan"):
            for body in self.live_bodies(node):
                self.enter_loop(node, body)
                self.visit(body)
        elif any(self._is_free(size) for it in node.inputs if it is not None for size in self.b.shape(it) or ()):
            self._unbake_operands(node)
            if op in schemas.RESHAPE_OPS:
                self._reshape(node)
            elif op == "Slice":
                self._slice(node)
            elif op == "Expand":
                self._expand(node)
            elif op == "Resize":
                self._resize(node)
        self._note_sizes([value for value in outputs if value.name and value.producer()])
        for demand in filter(self._pins, self.facts.demands[demands:]):
            needs = f"{spell(self.facts, demand.left)} {demand.relation} {spell(self.facts, demand.right)}"
            self.refuse(node, f"needs that {needs}, so a weight or a setting depends on the size")

    def _is_free(self, size: Dim) -> bool:
        return not symbols(size).isdisjoint(self._freed)

    def _was(self, size: Dim) -> int:
        for symbol in sorted(symbols(size) - self._numbers.keys(), key=lambda it: it.key):
            self._numbers[symbol] = _STAND_INS[len(self._numbers) % len(_STAND_INS)]
        return dims.evaluate(size, self._numbers)

    def _note_sizes(self, values: Sequence[ir.Value]) -> None:
        self._seen.update((size, None) for it in values for size in self.b.shape(it) or () if symbols(size))

    def _pins(self, demand: Demand) -> bool:
        involved = symbols(demand.left) | symbols(demand.right)
        if not involved or not involved <= self._freed:
            return False
        if involved <= self._wanted.keys():
            return not demand.holds(*(dims.evaluate(side, self._wanted) for side in (demand.left, demand.right)))
        has_number = isinstance(demand.left, int) or isinstance(demand.right, int)
        return has_number and demand.relation in ("equals", "broadcasts with")

    def _unbake_operands(self, node: ir.Node) -> None:
        for lane in lanes(self.b, node, self.b.shape):
            operands = {
                at: it for at, it in enumerate(node.inputs) if it and at in lane.axes and self.b.shape(it) is not None
            }
            sizes = {at: padded(self.shape(it), lane.axes[at])[lane.axes[at]] for at, it in operands.items()}
            if (size := next(filter(self._is_free, sizes.values()), None)) is None:
                continue
            for at in (at for at, it in sizes.items() if it == self._was(size)):
                if (new := Unbaker(self, size)(built(node.inputs[at]), lane.axes[at])) is None:
                    name = operands[at].name
                    self.refuse(node, f"reads {name!r}, whose values depend on the size, as those of a weight do")
                self.set_input(node, at, new if at in lane.broadcasting else self.expanded(new, lane.axes[at], size))

    def _slice(self, node: ir.Node) -> None:
        shape, ends = self.shape(first(node)), self.b.sizes(node, "ends") or ()
        axes = list(slice_windows(self.b, node, shape) or ())
        steps = self.b.sizes(node, "steps", [1] * len(axes)) or ()
        baked = (
            at
            for at, (axis, end, step) in enumerate(zip(axes, ends, steps, strict=False))
            if self._is_free(shape[axis]) and end == self._was(shape[axis]) and dims.at_least(step, 1)
        )
        self.slice_to_the_end(node, list(baked))

    def _expand(self, node: ir.Node) -> None:
        pairs = zip(self.shape(first(node))[::-1], (self.b.sizes(node, "shape") or ())[::-1], strict=False)
        baked = [-at for at, (size, it) in enumerate(pairs, 1) if self._is_free(size) and it == self._was(size) != 1]
        if baked:
            self.set_input(node, 1, self.patched(built(node.inputs[1]), dict.fromkeys(baked, 1)))

    def _resize(self, node: ir.Node) -> None:
        """To the size of another tensor if one had it, as in a skip connection, and otherwise by the same factor."""
        shape, entries = self.shape(first(node)), dict[int, Dim]()
        axes = self.b.axes(node, len(shape), range(len(shape))) or []
        for at, (size, target) in enumerate(
            zip((shape[it] for it in axes), self.b.sizes(node, "sizes") or (), strict=False)
        ):
            if self._is_free(size) and isinstance(target, int):
                alike = (it for it in (size, *self._seen) if symbols(it) == symbols(size) and self._was(it) == target)
                entries[at] = next(alike, None) or dims.floor_divide(size * target, self._was(size))
        if entries:
            self.set_input(node, 3, self.patched(built(node.inputs[3]), entries))

    def _reshape(self, node: ir.Node) -> None:
        source = self.shape(first(node))
        if node.op_type == "Squeeze" and any(self._is_free(size) and self._was(size) == 1 for size in source):
            target = list(self.requested(node, tuple(1 if self._was(it) == 1 else it for it in source)))
        elif node.op_type == "Reshape":
            entries = built(self.b.sizes(node, "shape"))
            copies = not self.b.attribute(node, "allowzero")
            target = [source[at] if it == 0 and copies and at < len(source) else it for at, it in enumerate(entries)]
        else:
            return
        rest = prod(self._was(size) for size in target if size != -1) or 1
        was = [self._was(product(source)) // rest if size == -1 else self._was(size) for size in target]
        shape = tuple(
            size
            for group in _groups(source, [*map(self._was, source)], was)
            for size in self._split(*group, target, was)
        )
        if len(shape) == len(target) and shape != self.as_inferred(node) and product(target) != product(source):
            self.rewriter.replace(
                result := node.outputs[0],
                self.b.Identity(new) if (new := self.reshaped(first(node), shape)) is first(node) else new,
            )
            self.known(result, shape)

    def _split(self, total: Dim, axes: range, target: Sequence[Dim], was: Sequence[int]) -> Shape:
        """Sizes for these axes of the result, whose product is the total."""
        given = [was[at] if target[at] == -1 else target[at] for at in axes]
        if not axes or product(given) == total:
            return tuple(given)
        choices = [
            [size] if not isinstance(size, int) else [size, *(it for it in self._seen if self._was(it) == size)]
            for size in given
        ]
        for guess in islice(combinations(*choices), _MOST_GUESSES):
            if product(guess) == total:
                return guess
        free = max(range(len(given)), key=lambda at: (target[axes[at]] == -1, was[axes[at]]))
        others = product(size for at, size in enumerate(given) if at != free)
        return tuple(dims.floor_divide(total, others) if at == free else size for at, size in enumerate(given))


def _groups(source: Shape, before: Sequence[int], after: Sequence[int]) -> Iterator[tuple[Dim, range]]:
    """The shortest runs of axes that hold the same elements on both sides, each with its size in the source."""
    left = right = 0
    while left < len(before) or right < len(after):
        start, begin = left, right
        is_one, to_one = before[left : left + 1] == [1], after[right : right + 1] == [1]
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
            left, right = left + (have < need), right + (need < have)
        yield product(source[start:left]), range(begin, right)


def _leading_ones(sizes: Sequence[int]) -> int:
    return sum(takewhile(lambda size: size == 1, sizes))
