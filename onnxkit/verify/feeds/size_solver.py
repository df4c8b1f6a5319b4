"""Chooses sizes for a model's dynamic input dimensions that fit each other."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from functools import cached_property

import onnx_ir as ir

from onnxkit.analysis.memory import MemoryProfile
from onnxkit.graph import edges, walk
from onnxkit.shapes import dims
from onnxkit.shapes.fact import Demand
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Atom, Dim, Sizes, lone_atom, symbols, terms_of

_BATCHES = (2, 3, 1)
_LENGTHS = ((7, 12, 1), (32, 64, 96), (128, 256, 192), (224, 448, 320), (640, 960, 512), (16000, 24000, 8000))
"""Lengths to try for each of three feeds, smallest first."""
_FIRST_IMAGE_ROW = 1
_SEARCHED = (*range(1, 1281), 1500, 2048, 3000, 4096, 16000)
_MOST_REPAIRS = 24
MOST_ELEMENTS = 1 << 26
_LARGEST_TENSOR, _MOST_WORK = 1 << 23, 1 << 27
_MEMORY_BUDGET, _MEMORY_LIMIT = 192 << 20, 4 << 30
"""Lengths are cut until a run is predicted to fit the budget. Should those not run, any up to the limit are tried."""
_SHORTEST_CUT = 16
_GROWTH = 8
"""A size that depends on the data is taken to be this many times the input's length."""


class SizeSolver:
    def __init__(self, model: ir.Model, facts: Facts) -> None:
        self._model, self._facts = model, facts.infer_all()
        self._shapes = [facts[value].shape or () for value in facts.root.inputs if not value.is_initializer()]
        self.symbols = list(
            dict.fromkeys(atom for shape in self._shapes for size in shape if (atom := lone_atom(size)))
        )
        self._grown = self._grown_caches()
        self.cache_lengths = [atom for atom, _ in self._grown if self._is_only_extended(atom)]
        self._totals = self._cache_totals()
        self._demands = self._input_demands()

    def candidates(self, feed: int, fixed: Mapping[Atom, int]) -> Iterator[Sizes]:
        """Guesses for one feed, the likeliest first. The runtime has the last word."""
        seen: list[Sizes] = []
        for sizes in self._guesses(feed, fixed):
            if sizes not in seen and self._element_count(sizes) <= MOST_ELEMENTS:
                seen.append(sizes)
                yield sizes

    def _guesses(self, feed: int, fixed: Mapping[Atom, int]) -> Iterator[Sizes]:
        uncut = []
        for row in range(len(_LENGTHS)):
            for is_plain in (False, True):
                uncut.append(self._repaired({**self._guess(feed, row, is_plain), **fixed}, set(fixed)))
                yield self._within_budget(uncut[-1], set(fixed))
        yield from (sizes for sizes in uncut if self._peak_bytes(sizes) <= _MEMORY_LIMIT)

    @cached_property
    def memory(self) -> MemoryProfile:
        return MemoryProfile(self._model, self._facts)

    def _peak_bytes(self, sizes: Sizes) -> int:
        """A size that inference cannot follow is taken to be the longest of the inputs'."""
        return self.memory.peak_bytes(sizes, unknown=max(sizes.values(), default=1))

    def _within_budget(self, sizes: Sizes, fixed: set[Atom]) -> Sizes:
        """The sizes with their lengths halved for as long as that saves memory. A batch keeps its rows."""
        while lengths := [
            symbol
            for symbol, size in sizes.items()
            if size >= 2 * _SHORTEST_CUT and symbol not in fixed and not self._is_batch(symbol)
        ]:
            if (peak := self._peak_bytes(sizes)) <= _MEMORY_BUDGET:
                break
            halved = self._repaired(sizes | {symbol: sizes[symbol] // 2 for symbol in lengths}, fixed)
            if self._peak_bytes(halved) > 0.75 * peak or len(self._broken(halved)) > len(self._broken(sizes)):
                break
            sizes = halved
        return sizes

    def is_affordable(self, fixed: Sizes) -> bool:
        """Attention over a long sequence would take gigabytes."""
        if (sizes := next(self.candidates(0, fixed), None)) is None:
            return False
        grown = _GROWTH * max(fixed.values())

        def count(shape: dims.Shape) -> int:
            unknown = {atom: grown for size in shape for atom in symbols(size)}
            return math.prod(abs(dims.evaluate(size, unknown | sizes)) for size in shape)

        shapes = (self._facts[value].shape or () for node in walk.nodes(self._facts.root) for value in node.outputs)
        try:
            counts = [count(shape) for shape in shapes if dims.static(shape) is None]
        except ZeroDivisionError:
            return False
        is_small = max(counts, default=0) <= _LARGEST_TENSOR and sum(counts) <= _MOST_WORK
        return is_small and self._peak_bytes(sizes) <= _MEMORY_LIMIT

    def small_settings(self) -> list[dict[str, int]]:
        """Two settings that differ in every free size, with batches of one and three. The keys are the symbols'."""
        batches = [symbol for symbol in self.symbols if self._is_batch(symbol)]
        settings = []
        for feed, rows in enumerate((1, 3)):
            guess = self._guess(feed, 0, is_plain=False) | dict.fromkeys(batches, rows)
            sizes = self._within_budget(self._repaired(guess, set()), set())
            settings.append({symbol.key: size for symbol, size in sizes.items()})
        return settings

    def _is_batch(self, symbol: Atom) -> bool:
        value, axis = self._facts.origins[symbol]
        return axis == 0 and len(self._facts[value].shape or ()) > 1

    def _is_side_of_image(self, symbol: Atom) -> bool:
        value, axis = self._facts.origins[symbol]
        free_sides = [size for size in (self._facts[value].shape or ())[2:] if not isinstance(size, int)]
        return (axis or 0) >= 2 and len(free_sides) >= 2

    def _guess(self, feed: int, row: int, is_plain: bool) -> Sizes:
        """A plain guess has a batch of one and equal lengths, which a traced model may need."""
        sizes: Sizes = {}
        for symbol in self.symbols:
            own_row = row + _FIRST_IMAGE_ROW if self._is_side_of_image(symbol) else row
            length = _LENGTHS[min(own_row, len(_LENGTHS) - 1)][feed % 3]
            if self._is_batch(symbol):
                sizes[symbol] = 1 if is_plain else _BATCHES[feed % 3]
            elif is_plain or length == 1:
                sizes[symbol] = length
            else:  # different, so that a mix-up of two axes shows
                sizes[symbol] = length + (len(sizes) % 2 * 32 if length >= 32 else len(sizes) % 4)
        return sizes

    def _element_count(self, sizes: Sizes) -> int:
        return sum(math.prod(dims.evaluate(size, sizes) for size in shape) for shape in self._shapes)

    def _input_demands(self) -> list[Demand]:
        own = set(self.symbols)
        distinct = {(demand.left, demand.relation, demand.right): demand for demand in self._facts.demands}
        return [demand for demand in distinct.values() if symbols(demand.left) | symbols(demand.right) <= own]

    def _grown_caches(self) -> list[tuple[Atom, Dim]]:
        """A cache is an input that a Concat or a fused attention op makes longer. Its length, before and after."""
        facts, own, found = self._facts, set(self.symbols), dict[Atom, Dim]()
        for value in (value for value in facts.root.inputs if len(facts[value].shape or ()) >= 3):
            shape = facts[value].shape or ()
            for node in edges.readers(value):
                if node.op_type == "GroupQueryAttention" and value in node.inputs[3:5] and node.inputs[0] is not None:
                    pairs = [(shape[2], shape[2] + new) for new in (facts[node.inputs[0]].shape or ())[1:2]]
                else:
                    pairs = [*zip(shape, facts[node.outputs[-1]].shape or (), strict=False)]
                for before, after in pairs:
                    if (atom := lone_atom(before)) and len(terms_of(after)) > 1 and atom in symbols(after) <= own:
                        found.setdefault(atom, after)
        return list(found.items())

    def _is_only_extended(self, length: Atom) -> bool:
        """Whether nothing is computed from the inputs of this length alone, so that it may be 0."""
        inputs = [value for value in self._facts.root.inputs if length.as_dim() in (self._facts[value].shape or ())]
        return all(_only_extends(node, value) for value in inputs for node in edges.readers(value))

    def _cache_totals(self) -> dict[Atom, Dim]:
        """Lengths that are a cache's plus the new tokens', by their name or because a mask must cover both."""
        facts = self._facts
        sums = [total for _, total in self._grown]
        totals: dict[Atom, Dim] = {}
        by_label = {label: symbol for symbol, label in facts.labels.items()}
        for symbol in self.symbols:
            value, axis = facts.origins[symbol]
            terms = re.split(r"\s*\+\s*", facts.labels.get(symbol, ""))
            if len(terms) > 1 and all(term in by_label or term.isdecimal() for term in terms):
                totals[symbol] = sum(by_label[term].as_dim() if term in by_label else int(term) for term in terms)
            elif sums and axis == len(facts[value].shape or ()) - 1 > 0 and symbol not in symbols(sums[0]):
                is_alone = sum(symbol.as_dim() in shape for shape in self._shapes) == 1
                if is_alone and "mask" in (value.name or "").lower():
                    totals[symbol] = sums[0]
        return totals

    def _repaired(self, sizes: Sizes, fixed: set[Atom]) -> Sizes:
        """Change the fewest sizes until the graph's demands hold, or no change helps."""
        for symbol, total in self._totals.items():
            if symbol not in fixed:
                sizes[symbol] = dims.evaluate(total, sizes)
        hopeless: list[Demand] = []
        for _ in range(_MOST_REPAIRS):
            broken = self._broken(sizes)
            if (demand := next((demand for demand in broken if demand not in hopeless), None)) is None:
                break
            best = min(self._repairs(demand, sizes, fixed), key=lambda option: len(self._broken(option)), default=None)
            if best is None or len(self._broken(best)) > len(broken):
                hopeless.append(demand)
            else:
                sizes = best
        return sizes

    def _broken(self, sizes: Sizes) -> list[Demand]:
        return [demand for demand in self._demands if not _holds(demand, sizes)]

    def _repairs(self, demand: Demand, sizes: Sizes, fixed: set[Atom]) -> Iterator[Sizes]:
        involved = symbols(demand.left) | symbols(demand.right)
        free = [symbol for symbol in reversed(self.symbols) if symbol in involved and symbol not in fixed]
        lengths = [symbol for symbol in free if self._facts.origins[symbol][1]]
        groups = [[symbol] for symbol in free]
        if len(lengths) > 1 and isinstance(demand.right, int):  # such as both sides of an image, before a classifier
            groups.insert(0, lengths)
        for group in groups:
            now = sizes[group[0]]
            sides = [dims.evaluate(side, sizes) for side in (demand.left, demand.right)]
            # Upwards first, so that the feeds stay different. A size of 1 would satisfy any broadcast, so it is last.
            searched = sorted({*_SEARCHED, *sides} - {0}, key=lambda size: (size == 1, size < now, abs(size - now)))
            options = ({**sizes, **dict.fromkeys(group, size)} for size in searched if size > 0)
            if (found := next((option for option in options if _holds(demand, option)), None)) is not None:
                yield found


def _only_extends(node: ir.Node, cache: ir.Value) -> bool:
    """Whether the node only measures the cache, or appends to it."""
    if "Attention" in node.op_type:
        return cache in node.inputs[3:]
    return node.op_type == "Shape" or (node.op_type == "Concat" and cache is node.inputs[0])


def _holds(demand: Demand, sizes: Sizes) -> bool:
    return demand.holds(dims.evaluate(demand.left, sizes), dims.evaluate(demand.right, sizes))
