"""Shares a budget between the pools: one of error, or one of FLOPs."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from onnxkit.analysis.units.structure import Pool
from onnxkit.compress.options import search_for
from onnxkit.compress.prune.costs import Costs
from onnxkit.compress.prune.saliency import Ranking
from onnxkit.compress.prune.summary import Point
from onnxkit.compress.search.frontier import Frontier, Option, Selection
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.scoring import Score
from onnxkit.passes import Context
from onnxkit.report.section import finite
from onnxkit.terminal import progress

Counts: TypeAlias = Selection[Pool, int]
"""How many units go from each pool."""
Removal: TypeAlias = Mapping[Pool, Array]
"""Their places."""

_POINTS = 10
_FEWEST_TRIALS = 6
"""Losses are too large to be independent, so the predictions need more correcting than those of roundings."""


@dataclass
class Chooser:
    rankings: Mapping[Pool, Ranking]
    variances: Mapping[Pool, Mapping[int, float]]
    costs: Costs
    try_out: Callable[[Removal], Score]
    power: int
    _tried: list[tuple[Counts, Score]] = field(default_factory=list)

    def __post_init__(self) -> None:
        options = {}
        for pool, variances in self.variances.items():
            each = 1 - self.costs.share({pool: self.rankings[pool].order[:1]})
            costs = {count: each * (len(pool.units) - count) for count in (0, *variances)}
            options[pool] = [Option(count, cost, variances.get(count, 0.0)) for count, cost in costs.items()]
        self._frontier = Frontier(options)

    def within_error(self, budget: float, work: float, is_cautious: bool, context: Context) -> Counts:
        with progress("confirming", None, "model") as bar:

            def measure(counts: Counts) -> Score:
                bar.update()
                return self.score(counts)

            search = search_for(measure, budget, work, self._frontier.start, context, is_cautious)
            search.trials = max(search.trials, _FEWEST_TRIALS)
            search.climb(self._frontier)
        return search.best or self._frontier.start

    def within_flops(self, share: float) -> Counts:
        """The last step is taken only as far as it must be."""
        frontier, steps = self._frontier, self._frontier.steps
        count = bisect_left(range(len(steps) + 1), True, key=lambda it: self._flops(frontier.after(it)) <= share)
        if count > len(steps):
            least = math.ceil(1000 * self._flops(frontier.after(len(steps)))) / 1000
            raise OptionError(f"pruning cannot leave less than {least:g} of this model's FLOPs")
        if not count:
            return frontier.start
        before, pool = frontier.after(count - 1).options, steps[count - 1].part
        each = (frontier.choosing({**before, pool: option}) for option in frontier.options[pool])
        return next(it for it in each if self._flops(it) <= share)

    def removal(self, counts: Counts) -> Removal:
        return {pool: self.rankings[pool].order[:count] for pool, count in counts.choices.items() if count}

    def score(self, counts: Counts) -> Score:
        if (found := next((score for it, score in self._tried if not it.differences(counts)), None)) is None:
            self._tried.append((counts, found := self.try_out(self.removal(counts))))
        return found

    def points(self, chosen: Counts) -> list[Point]:
        """Those that were run, and others at even steps of the FLOPs."""

        def point(counts: Counts, score: Score | None) -> Point:
            error, is_chosen = finite(score.error) if score else None, not counts.differences(chosen)
            return Point(self._flops(counts), counts.variance ** (1 / self.power), error, is_chosen)

        least = self._flops(self._frontier.after(len(self._frontier.steps)))
        others = (self.within_flops(at / _POINTS) for at in range(1, _POINTS) if at / _POINTS >= least)
        found = [*(point(it, None) for it in others), *(point(*pair) for pair in self._tried)]
        return sorted({it.flops: it for it in found}.values(), key=lambda it: -it.flops)

    def _flops(self, counts: Counts) -> float:
        return self.costs.share(self.removal(counts))
