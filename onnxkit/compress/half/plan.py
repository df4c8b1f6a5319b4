"""Which units stay float32, and why."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from onnxkit.compress.half.units import MOVES, Unit, Units

_SAVES_CASTS = "it would only add Casts"
_SMALLEST_WEIGHT = 1024
"""Halving fewer elements saves no more than a Cast costs."""


class HalfPlan:
    """Every unit that the plan does not keep becomes half."""

    def __init__(self, units: Units) -> None:
        self.units = units
        self.kept: dict[Unit, str] = {}
        for unit in units:
            if unit.obstacle is not None:
                self.keep([unit], unit.obstacle)

    def keep(self, units: Iterable[Unit], reason: str) -> None:
        pending = list(units)
        for unit in pending:
            if unit not in self.kept:
                self.kept[unit] = reason
                pending += unit.ties

    def protect(self, value: ir.Value, reason: str, at_interface: bool = False) -> None:
        """Keep a value from ever being rounded. The model's inputs and outputs give way only when told to."""
        source = self.units.source.get(value)
        touching = filter(None, [source, *self.units.readers.get(value, ())])
        self.keep((unit for unit in touching if at_interface or unit.node is not None), reason)

    def is_half(self, unit: Unit | None) -> bool:
        return unit is not None and unit not in self.kept

    def place_casts(self) -> None:
        """Give each region that only moves data the type that needs fewer Casts."""
        for region in self._regions(lambda unit: unit.op in MOVES):
            if self._casts(region, is_half=False) < self._casts(region, is_half=True):
                self.keep(region, _SAVES_CASTS)

    def close_gaps(self) -> None:
        """Keep the regions that lie wholly between float32 nodes, which would be a round trip."""
        for region in self._regions(lambda unit: True):
            border = [unit for unit in self._neighbours(region) if unit not in region]
            if border and all(unit.node is not None and unit in self.kept for unit in border):
                self.keep(region, _SAVES_CASTS)

    def _regions(self, belongs: Callable[[Unit], bool]) -> Iterator[dict[Unit, None]]:
        """Connected sets of half nodes that hold no weight."""
        left = {unit: None for unit in self.units if unit.node is not None and self.is_half(unit) and belongs(unit)}
        seen: set[ir.Value] = set()
        while left:
            members = [left.popitem()[0]]
            for member in members:
                fresh = [value for value in self._computed([member]) if value not in seen]
                seen.update(fresh)
                for unit in (unit for value in fresh for unit in self._touching(value) if unit in left):
                    del left[unit]
                    members.append(unit)
            if not any(unit.ties or self._holds_weight(unit) for unit in members):
                yield dict.fromkeys(members)

    def _holds_weight(self, unit: Unit) -> bool:
        tensors = map(self.units.constant, unit.operands)
        return any(tensor is not None and tensor.size >= _SMALLEST_WEIGHT for tensor in tensors)

    def _computed(self, region: Iterable[Unit]) -> list[ir.Value]:
        values = dict.fromkeys(value for unit in region for value in (*unit.operands, *unit.results))
        return [value for value in values if value in self.units.source]

    def _touching(self, value: ir.Value) -> list[Unit]:
        return [self.units.source[value], *self.units.readers.get(value, ())]

    def _neighbours(self, region: Iterable[Unit]) -> list[Unit]:
        return [unit for value in self._computed(region) for unit in self._touching(value)]

    def _casts(self, region: dict[Unit, None], is_half: bool) -> int:
        """A value needs one Cast if its source and its readers do not all agree, however many they are."""
        return sum(
            len({is_half if unit in region else self.is_half(unit) for unit in self._touching(value)}) > 1
            for value in self._computed(region)
        )
