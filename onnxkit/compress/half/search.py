"""Finds few items that, kept in float32, bring the error under a limit."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterable, Sequence

Block = list[int]

MOST_TRIALS = 96
"""Each trial converts and runs the model."""


class Search:
    """`error_of` gives the error with some items kept. With all of them kept it must be within the limit."""

    def __init__(self, items: Iterable[int], error_of: Callable[[Collection[int]], float], limit: float) -> None:
        self._items, self._error_of, self._limit = list(items), error_of, limit
        self.errors: dict[frozenset[int], float] = {}
        """Of every trial."""

    def error(self, kept: Collection[int]) -> float:
        if (key := frozenset(kept)) not in self.errors:
            self.errors[key] = self._error_of(key)
        return self.errors[key]

    def fewest(self) -> set[int]:
        blocks = self._ranked_blocks()
        too_few, enough = 0, len(blocks)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if self.error(_union(blocks[:middle])) <= self._limit:
                enough = middle
            else:
                too_few = middle
        return self._pruned(blocks[:enough])

    def _ranked_blocks(self) -> list[Block]:
        """Runs of items, those that do the most harm per item first. The run that does the most is split again."""
        everything = frozenset(self._items)
        floor = self.error(everything)
        open_blocks: list[tuple[float, Block]] = [(0.0, self._items)]
        harms: list[tuple[float, Block]] = []
        while open_blocks and len(self.errors) < MOST_TRIALS // 2:
            harm, block = heapq.heappop(open_blocks)
            if len(block) == 1:
                harms.append((harm, block))
            for part in _halves(block):
                # Independent errors add as squares.
                error = self.error(everything.difference(part))
                heapq.heappush(open_blocks, (floor * floor - error * error, part))
        return [block for _, block in sorted([*harms, *open_blocks], key=lambda it: it[0] / len(it[1]))]

    def _pruned(self, blocks: list[Block]) -> set[int]:
        """Release whatever is not needed after all, the least harmful first."""
        kept, pending = _union(blocks), list(reversed(blocks))
        for block in pending:
            if len(self.errors) >= MOST_TRIALS:
                break
            if self.error(fewer := kept.difference(block)) <= self._limit:
                kept = fewer
            else:
                pending += _halves(block)
        return kept


def _halves(block: Block) -> list[Block]:
    return [block[: len(block) // 2], block[len(block) // 2 :]] if len(block) > 1 else []


def _union(blocks: Sequence[Block]) -> set[int]:
    return {item for block in blocks for item in block}
