"""The grid of each group of tensors, at each precision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from onnxkit.compress.quantize.grids import activation_grid
from onnxkit.compress.quantize.npu.network import Network, RangeSource, ScaleGroup
from onnxkit.compress.quantize.npu.ops import Span, overlap, span_of
from onnxkit.compress.quantize.plan import NARROW_PERCENTILE, WIDE
from onnxkit.compress.statistics.moments import Observed
from onnxkit.compress.statistics.observation import Port, Watch
from onnxkit.graph.tensors import Array

_HEADROOM = 2
"""At 16 bits, one of them goes to data that is larger than any that calibration saw."""
_LEAST_MASK = 1000
_UNDERFLOW = 16
"""A score that is so far below another has no weight beside it."""


@dataclass(frozen=True)
class Levels:
    scale: float
    zero: int
    bits: int

    @classmethod
    def covering(cls, span: Span, bits: int) -> Levels:
        scale, zero = activation_grid(*span, bits=bits)
        return cls(float(scale), int(zero), bits)

    @property
    def operands(self) -> tuple[Array, Array]:
        return np.array(self.scale, np.float32), np.array(self.zero, f"uint{self.bits}")

    @property
    def span(self) -> Span:
        return -self.zero * self.scale, ((1 << self.bits) - 1 - self.zero) * self.scale

    def of(self, array: Array) -> Array:
        """The integers that stand for these numbers."""
        levels = np.rint(np.clip(array, *self.span) / np.float64(self.scale)) + self.zero
        return np.asarray(levels, f"uint{self.bits}")

    def confines_to(self, bounds: Span) -> bool:
        return bounds[0] <= self.span[0] + self.scale / 2 and self.span[1] - self.scale / 2 <= bounds[1]


def watches_for(network: Network) -> dict[Port, Watch]:
    sources = [source.name for group in network.groups for source in group.sources]
    names = (*sources, *network.masked.values())
    return {(name, None): Watch(wants_padding=name in network.masked) for name in names}


class GroupRanges:
    def __init__(self, network: Network, observed: Mapping[Port, Observed]) -> None:
        self._network, self._observed = network, observed
        self.levels = cache(self._levels)

    def elements(self, group: ScaleGroup) -> Array:
        """How many elements the group's first source has on each feed."""
        return self._observed[group.sources[0].name, None].rows

    def is_seen(self, group: ScaleGroup) -> bool:
        return all(self._observed[source.name, None].rows.any() for source in group.sources)

    def lowest(self, name: str, is_operand: bool = False) -> float:
        """For a tensor that may hold a mask, or an operand of it, what masks as well as any lower number."""
        if (scores := self._network.masked.get(name)) is None:
            return -np.inf
        seen = self._observed[scores, None]
        if not seen.rows.any() or (seen.is_finite and seen.low.min() > -_LEAST_MASK):
            return -np.inf
        low, _ = span_of(seen.sample[seen.sample > -_LEAST_MASK])
        high = max(float(seen.high.max()), 0)
        margin = _UNDERFLOW if scores in self._network.scores else 0
        return low - margin - (high if is_operand or name != scores else 0)

    def _levels(self, group: ScaleGroup, precision: str) -> Levels:
        lows, highs = zip(*(self._span(source, precision) for source in group.sources), strict=True)
        if precision == WIDE and group.is_fixed:
            return Levels(2.0**-16, 0, 16) if min(lows) == 0 else Levels(2.0**-15, 1 << 15, 16)
        return Levels.covering((min(lows), max(highs)), 16 if precision == WIDE else 8)

    def _span(self, source: RangeSource, precision: str) -> Span:
        if source.known is not None:
            return source.known
        seen, lowest = self._observed[source.name, None], self.lowest(source.name)
        low, high = seen.range(by_percentile=precision == NARROW_PERCENTILE)
        low = max(low, lowest) if seen.is_finite or lowest == -np.inf else lowest
        stretch = _HEADROOM if precision == WIDE else 1
        return overlap((low * stretch, high * stretch), source.limits)
