"""The numbers whose meaning was guessed, and what may still settle them further down the graph."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import onnx_ir as ir

from onnxkit.analysis.lanes import lanes
from onnxkit.analysis.operands import first
from onnxkit.graph import walk
from onnxkit.passes.edit.dynamic.evidence import Evidence, constant_behind
from onnxkit.passes.edit.dynamic.formulas import Scale
from onnxkit.passes.edit.dynamic.walker import Walker
from onnxkit.shapes import dims
from onnxkit.shapes.annotate import spell
from onnxkit.shapes.fact import Demand
from onnxkit.shapes.polynomial import Dim, Sizes, symbols

Reading: TypeAlias = Dim | float | Scale
"""What a number may stand for."""

_MOST_NAMED = 5
_KEEP_THEIR_AXES = ("Conv", "BatchNormalization", "InstanceNormalization", "GroupNormalization", "LayerNormalization")


@dataclass(eq=False)
class Doubt:
    """A number whose meaning was guessed."""

    text: str
    readings: Sequence[Reading] = ()
    """All readings that fit, if they are known. The guess is harmless if they agree wherever the model runs."""
    lapses_with: ir.Node | None = None
    """The guess no longer matters once this node is gone."""
    is_settled: bool = False

    @property
    def is_open(self) -> bool:
        return not self.is_settled and (self.lapses_with is None or self.lapses_with.graph is not None)


class Doubts:
    """All the doubts of one walk."""

    def __init__(self, walker: Walker, evidence: Evidence, wanted: Mapping[str, int]) -> None:
        self._walker, self._evidence = walker, evidence
        self._all: list[Doubt] = []
        self._on_axes: dict[tuple[ir.Value, int], set[Doubt]] = {}
        """The guesses that a later node settles if it needs the size that the axis has got."""
        self._carriers: set[ir.Value | None] = set()
        self.wanted = {symbol: wanted[label] for symbol, label in evidence.named.items() if label in wanted}

    def add(self, node: ir.Node, text: str, readings: Sequence[Reading] = (), lapses: bool = False) -> Doubt:
        doubt = Doubt(f"{walk.describe(node)} {text}", readings, node if lapses else None)
        self._all.append(doubt)
        return doubt

    def add_text(self, text: str) -> None:
        self._all.append(Doubt(text))

    def spelled(self, reading: Reading) -> str:
        if isinstance(reading, Scale):
            return reading.spelled(self.spelled(reading.size))
        if isinstance(reading, (int, float)):
            return f"{reading:.6g}"
        text = spell(self._walker.facts, reading)
        return "the size of an earlier tensor" if text.startswith("n") and text[1:].isdecimal() else text

    def attach(self, doubt: Doubt, value: ir.Value, axis: int) -> None:
        self._on_axes.setdefault((value, axis % len(self._walker.shape(value))), set()).add(doubt)
        self._carriers.add(value)

    def open_on(self, value: ir.Value, axis: int) -> list[Doubt]:
        return [doubt for doubt in self._on_axes.get((value, axis), ()) if not doubt.is_settled]

    def settle_at(self, node: ir.Node) -> dict[int, set[Doubt]]:
        """Settle the guessed sizes that this node needs. Returns the rest, by the axis of the node's result.

        It needs a free size that another operand is sure to have, and a fixed one that its weight has.
        """
        b = self._walker.b
        passed: dict[int, set[Doubt]] = {}
        if not any(value in self._carriers for value in node.inputs):
            return passed
        for doubt in self._fixed_by_weight(node):
            doubt.is_settled = True
        for lane in lanes(b, node, b.shape):
            guessed: list[tuple[Dim, Doubt]] = []
            sure: set[Dim] = set()
            for position, value in enumerate(node.inputs):
                shape = b.shape(value) if value is not None and position in lane.axes else None
                if value is None or not shape or not -len(shape) <= (axis := lane.axes[position]) < len(shape):
                    continue
                doubts = self.open_on(value, axis % len(shape))
                guessed += [(shape[axis], doubt) for doubt in doubts]
                if not doubts:
                    sure.add(shape[axis])
            for size, doubt in guessed:
                doubt.is_settled |= size in sure and self._evidence.is_free(size)
                passed.setdefault(lane.result_axis(0), set()).add(doubt)
        return passed

    def _fixed_by_weight(self, node: ir.Node) -> list[Doubt]:
        b = self._walker.b
        if node.op_type not in ("Conv", "MatMul", "Gemm") or constant_behind(node.inputs[1]) is None:
            return []
        shape = b.shape(first(node)) or (0, 0)
        axis = 1 if node.op_type == "Conv" else 0 if b.attribute(node, "transA") else len(shape) - 1
        return self.open_on(first(node), axis) if isinstance(shape[axis], int) else []

    def carry(self, node: ir.Node, result: ir.Value, passed: Mapping[int, set[Doubt]]) -> None:
        """Hand the guesses about the operands' axes on to the result's."""
        b = self._walker.b
        if not (shape := b.shape(result)):
            return
        for axis, doubts in passed.items():
            for doubt in doubts:
                self.attach(doubt, result, axis)
        if node.op_type in _KEEP_THEIR_AXES and node.graph is not None and first(node) in self._carriers:
            for axis, (size, own) in enumerate(zip(b.shape(first(node)) or (), shape, strict=False)):
                for doubt in self.open_on(first(node), axis) if size == own else ():
                    self.attach(doubt, result, axis)

    def guesses(self) -> list[str]:
        """The texts of the guesses that are still open, each with the setting that would settle it."""
        live = [doubt for doubt in self._all if doubt.is_open]
        probes = self._probes() if any(doubt.readings for doubt in live) else []
        texts = list(dict.fromkeys(doubt.text for doubt in live if not _agree(doubt.readings, probes)))
        advice = "--like OTHER.onnx, an export of the module at another size, would settle it"
        if self._evidence.others:
            advice = "a further --like, at a size that differs more (an odd one, say), would settle it"
        rest = [f"{len(texts) - _MOST_NAMED} more numbers were guessed"] if len(texts) > _MOST_NAMED else []
        return [f"{text}; {advice}" for text in (*texts[:_MOST_NAMED], *rest)]

    def _probes(self) -> list[Sizes]:
        """Sizes at which the model runs, as far as inference can tell."""
        named = self._evidence.named.keys()
        demands = {(demand.left, demand.relation, demand.right): demand for demand in self._walker.facts.demands}
        telling = [demand for demand in demands.values() if symbols(demand.left) | symbols(demand.right) <= named]
        return [sizes for sizes in self._trial_sizes() if all(holds(demand, sizes) for demand in telling)]

    def _trial_sizes(self) -> Iterator[Sizes]:
        old = {symbol: self._evidence.was(symbol.as_dim()) for symbol in self._evidence.named}
        for step in (1, 2, 3, 5, 8, 12, 16, 21, 32, 48, 64, 101, 128):
            yield {symbol: size + step * turn for turn, (symbol, size) in enumerate(old.items(), 1)} | self.wanted
        for factor in (2, 5, 16):
            yield {symbol: size * (factor + turn) for turn, (symbol, size) in enumerate(old.items())} | self.wanted


def holds(demand: Demand, sizes: Sizes) -> bool:
    return demand.holds(dims.evaluate(demand.left, sizes), dims.evaluate(demand.right, sizes))


def _agree(readings: Sequence[Reading], probes: Sequence[Sizes]) -> bool:
    if not readings or not probes:
        return False
    for sizes in probes:
        numbers = [_number(reading, sizes) for reading in readings]
        if not all(math.isclose(number, numbers[0], rel_tol=1e-5) for number in numbers):
            return False
    return True


def _number(reading: Reading, sizes: Sizes) -> float:
    """What the reading comes to at these sizes, or NaN if they do not determine it."""
    if isinstance(reading, (int, float)):
        return reading
    size = reading.size if isinstance(reading, Scale) else reading
    if not symbols(size) <= sizes.keys():
        return math.nan
    number = dims.evaluate(size, sizes)
    return reading.at(number) if isinstance(reading, Scale) else number
