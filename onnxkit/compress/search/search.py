"""Finds the cheapest choices of a compressor that meet a budget, and measures no more than that takes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic

from onnxkit.compress.search.climb import Budget, Climb
from onnxkit.compress.search.compressor import Compressor
from onnxkit.compress.search.frontier import Choice, Frontier, Part, Selection
from onnxkit.compress.search.trials import Trials
from onnxkit.metrics.scoring import Score
from onnxkit.terminal import progress

_NOTABLE = 0.3
"""The share of the budget's variance from which a part is worth measuring alone."""


@dataclass(frozen=True)
class SearchResult(Generic[Part, Choice]):
    choices: Mapping[Part, Choice] | None
    """None if no choices met the budget."""
    frontier: Frontier[Part, Choice] | None = None
    climb: Climb[Part, Choice] | None = None
    """Both are None if the search ended before it needed a frontier."""


def search(
    compressor: Compressor[Part, Choice], trials: Trials[Part, Choice], budget: Budget
) -> SearchResult[Part, Choice]:
    """Every trial that meets the budget has run on all of the reference's feeds."""
    limit = budget.limit if compressor.stops_early else math.inf

    def measure(selection: Selection[Part, Choice]) -> Score:
        return trials.run(selection.choices, limit).score

    with progress("searching", None, "model") as bar:
        trials.on_trial = bar.update
        # Without held-out data, a measurement alone is no evidence: the prediction must meet the budget too.
        cheapest = None if budget.is_cautious else compressor.cheapest(budget.variance)
        if cheapest is not None and budget.error_in(trials.run(cheapest, limit).score) <= budget.limit:
            return SearchResult(cheapest)

        climb = Climb(measure, budget, compressor.most_trials())
        if compressor.always_loses or budget.has_floor:
            mildest = trials.run(compressor.mildest()).score
            climb.floor = min(budget.error_in(mildest), budget.limit)
            if compressor.always_loses and climb.floor >= budget.limit:
                return SearchResult(compressor.mildest() if mildest.error <= budget.limit else None)

        frontier = compressor.frontier(_NOTABLE * budget.variance)
        if compressor.always_loses:
            climb.best = frontier.start
        uniform = list(compressor.uniform_selections(frontier))
        climb.ascend(frontier, uniform)
        climb.try_uniform(uniform)
        if climb.best is None and (fallback := compressor.fallback_frontier()) is not None:
            frontier = fallback
            climb.ascend(frontier)
    return SearchResult(None if climb.best is None else climb.best.choices, frontier, climb)
