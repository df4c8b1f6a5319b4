"""Finds the cheapest selection of a frontier whose measured error meets a budget.

The frontier predicts each selection's error, and each trial corrects that prediction for the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic

from onnxkit.compress.search.frontier import Choice, Frontier, Part, Selection
from onnxkit.metrics.scoring import Score

MANY_TRIALS = 12
_CLOSE_ENOUGH = 0.92
"""A selection that takes this share of the budget's variance ends the climb."""
_WORTH_A_TRIAL = 0.18
"""A further trial must save this share of the cost, divided by the count of trials."""
_HOPELESS, _UNLIKELY = 9, 1.5
"""Multiples of the budget's variance. Nothing is tried beyond the first, and only cheap trials beyond the second."""
_RETREAT = 0.85
"""Measured errors scatter, so after each further failure before the first success, the aim is so much lower."""
_UNIFORM_MARGIN = 1.05
"""A selection that the feeds did not choose needs less margin, but further data is still worse than the held-out."""
_MOST_UNIFORM_FAILURES = 2
_MISLED = 9
"""After a variance of so many times its prediction, dear trials are better spent on a uniform selection."""
_CLIFF = 4
"""An error that is so many times its prediction has some other cause than the sum of small ones."""


def trials_for(work: float) -> int:
    """How many trials are affordable at these multiply-adds each. A clock would tie the result to the machine."""
    if work < 5e9:
        return MANY_TRIALS
    return 6 if work < 5e10 else 4


@dataclass(frozen=True)
class Budget:
    """The error that one search may spend, and how it is counted."""

    limit: float
    power: int = 2
    """Errors add up when they are raised to this."""
    is_cautious: bool = False
    """Whether a prediction is never corrected downwards, because no held-out data could show that to be right."""
    has_margin: bool = True
    """Whether a selection that was fitted to the feeds counts by its upper bound."""
    counts_decisions: bool = False
    """Whether every selection does, because a count of changed decisions is uncertain however it was chosen."""
    has_floor: bool = False
    """Whether earlier passes, or other models of a chain, have an error already."""

    @property
    def variance(self) -> float:
        return self.limit**self.power

    def error_in(self, score: Score, is_fitted: bool = True) -> float:
        """The figure that must be within the limit."""
        if self.counts_decisions or (self.has_margin and is_fitted):
            return score.upper_bound
        return max(score.error, _UNIFORM_MARGIN * (score.held_out or 0)) if self.has_margin else score.error


@dataclass
class Climb(Generic[Part, Choice]):
    measure: Callable[[Selection[Part, Choice]], Score]
    budget: Budget
    most_trials: int
    """The climb takes more only while nothing has met the budget."""
    floor: float = 0.0
    """The error of the frontier's start."""
    best: Selection[Part, Choice] | None = None
    """The cheapest selection that has met the budget."""
    tried: list[tuple[Selection[Part, Choice], float]] = field(default_factory=list)
    """Each selection that was run, with its error."""
    _correction: float = 1.0
    """The ratio of the last measured variance to its prediction."""
    _has_tried_uniform: bool = False

    @property
    def nearest(self) -> Selection[Part, Choice]:
        """The selection that was run with the least error."""
        return min(self.tried, key=lambda trial: trial[1])[0]

    def predicted_error(self, selection: Selection[Part, Choice]) -> float:
        power = self.budget.power
        return float((self.floor**power + selection.variance) ** (1 / power))

    def ascend(self, frontier: Frontier[Part, Choice], uniform: Sequence[Selection[Part, Choice]] = ()) -> None:
        """`uniform` has selections that treat all parts alike, which need no good prediction."""
        failed: Selection[Part, Choice] | None = None
        last_trial = len(self.tried) + self.most_trials
        while len(self.tried) < last_trial or self.best is None:
            selection = self._next(frontier, failed)
            if selection is None:
                return
            if not self._try(selection):
                failed = selection
                if self.best is None and self._are_trials_dear and self._correction > _MISLED:
                    self.try_uniform(uniform)
            elif self._share(selection) >= _CLOSE_ENOUGH:
                return
            suspects = [] if failed is None else failed.differences(self.best or frontier.start)
            if failed is not None and len(suspects) == 1:
                if self.best is not None and self._share(failed) < _CLIFF * self._share(self.best):
                    return
                # One choice has an error far above its prediction, so the climb goes on without it.
                frontier = frontier.without(suspects[0], failed.options[suspects[0]].choice)
                failed = None

    def try_uniform(self, selections: Iterable[Selection[Part, Choice]]) -> None:
        """Try those of the selections that are cheaper than the best so far, and might meet the budget."""
        failures = 0
        for selection in filter(self._is_promising, self._hopeful(selections)):
            self._has_tried_uniform = True
            failures += not self._try(selection, is_fitted=False)
            if failures == _MOST_UNIFORM_FAILURES:
                return

    def _hopeful(self, selections: Iterable[Selection[Part, Choice]]) -> list[Selection[Part, Choice]]:
        """In the order in which to try them: from the mildest, or if trials are dear from the cheapest likely one."""
        reach = self._room * (_UNLIKELY if self._are_trials_dear else _HOPELESS) / min(self._correction, 1)
        if self.budget.is_cautious:
            reach = min(reach, self._room)
        within_reach = [it for it in selections if 0 < it.variance <= reach and self._is_promising(it)]
        within_reach.sort(key=lambda selection: selection.variance)
        if not self._are_trials_dear:
            return within_reach
        likely = [it for it in within_reach if it.variance * self._correction <= _UNLIKELY * self._room]
        likely.sort(key=lambda selection: selection.cost)
        # The mildest may lack whatever made the fitted selections worse than predicted.
        return likely if self._has_tried_uniform else [*likely, *within_reach[:1]]

    @property
    def _are_trials_dear(self) -> bool:
        return self.most_trials < MANY_TRIALS

    @property
    def _room(self) -> float:
        """The variance that the budget leaves above the floor."""
        power = self.budget.power
        return max(self.budget.limit**power - self.floor**power, 1e-300)

    def _is_promising(self, selection: Selection[Part, Choice]) -> bool:
        if not all(selection.differences(other) for other, _ in self.tried):
            return False
        return self.best is None or selection.cost < (1 - _WORTH_A_TRIAL / self.most_trials) * self.best.cost

    def _next(
        self, frontier: Frontier[Part, Choice], failed: Selection[Part, Choice] | None
    ) -> Selection[Part, Choice] | None:
        for selection in map(frontier.within, self._aims(failed)):
            if selection.differences(frontier.start) and self._is_promising(selection):
                return selection
        mildest = frontier.mildest_change() if self.best is None else None
        if mildest is None or not self._is_promising(mildest):
            return None
        is_hopeless = mildest.variance * min(self._correction, 1) > _HOPELESS * self._room
        return None if self.tried and is_hopeless else mildest

    def _aims(self, failed: Selection[Part, Choice] | None) -> list[float]:
        """The predicted variances to try next: the corrected budget, and then points between success and failure."""
        correction = max(self._correction, 1.0 if self.budget.is_cautious else 1e-12)
        repeated_failures = 0 if self.best else max(len(self.tried) - 1, 0)
        corrected = self._room * (1 + _CLOSE_ENOUGH) / 2 / correction * _RETREAT**repeated_failures
        low = self.best.variance if self.best else 0.0
        high = math.inf if failed is None else failed.variance
        aims = [corrected] if low < corrected < high else []
        if failed is not None:
            aims += [math.sqrt(max(low, high / 64) * high), (low + high) / 2]
        return aims

    def _try(self, selection: Selection[Part, Choice], is_fitted: bool = True) -> bool:
        """Run the selection, and return whether it meets the budget."""
        error = self.budget.error_in(self.measure(selection), is_fitted)
        self.tried.append((selection, error))
        share = self._share(selection)
        if selection.variance and math.isfinite(share):
            self._correction = max(share * self._room / selection.variance, self._correction / 1000)
        if error <= self.budget.limit:
            self.best = selection
        return error <= self.budget.limit

    def _share(self, selection: Selection[Part, Choice]) -> float:
        """The share of the room that a selection was measured to take."""
        error = next((error for other, error in self.tried if other is selection), self.floor)
        power = self.budget.power
        return max(error**power - self.floor**power, 0.0) / self._room
