"""Finds the cheapest selection whose measured error meets a budget. Each trial corrects the frontier's prediction."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic

from onnxkit.compress.search.frontier import Choice, Frontier, Part, Selection
from onnxkit.metrics.scoring import Score

_MOST_TRIALS = 12
_CLOSE_ENOUGH = 0.92
"""Of the budget's variance."""
_WORTH_A_TRIAL = 0.06
"""Divided by the count of trials, the share of the cost that another must save."""
_HOPELESS = 9
"""A selection that is predicted at so many times the budget's variance is not tried."""
_CLIFF = 4
"""An error that is so many times its prediction has some other cause than the sum of small ones."""


def trials_for(work: float) -> int:
    """From the multiply-adds on the data. A count that went by the clock would tie the result to the machine."""
    return _MOST_TRIALS if work < 5e9 else 6 if work < 5e10 else 4


@dataclass
class Search(Generic[Part, Choice]):
    measure: Callable[[Selection[Part, Choice]], Score]
    budget: float
    power: int
    """Errors add up when they are raised to this."""
    trials: int
    """It takes more only while nothing has met the budget."""
    floor: float = 0.0
    """The error with nothing changed."""
    is_cautious: bool = False
    """With no fresh data to measure on, a prediction is never corrected downwards."""
    tried: list[tuple[Selection[Part, Choice], float]] = field(default_factory=list)
    best: Selection[Part, Choice] | None = None
    _correction: float = 1.0

    def predicted(self, selection: Selection[Part, Choice]) -> float:
        return float((self.floor**self.power + selection.variance) ** (1 / self.power))

    def start_from(self, selection: Selection[Part, Choice]) -> bool:
        """For one that has an error of its own, which all others share. Returns whether it leaves any budget."""
        score = self.measure(selection)
        self.tried.append((selection, score.upper_bound))
        self.floor, self.best = min(score.upper_bound, self.budget), selection if score.error <= self.budget else None
        return score.upper_bound < self.budget

    def climb(self, frontier: Frontier[Part, Choice]) -> None:
        bad: Selection[Part, Choice] | None = None
        end = len(self.tried) + self.trials
        while (selection := self._next(frontier, bad)) is not None and (len(self.tried) < end or self.best is None):
            share = self._try(selection)
            if _CLOSE_ENOUGH <= share <= 1:
                return
            bad = selection if share > 1 else bad
            if bad is not None and len(parts := bad.differences(self.best or frontier.start)) == 1:
                if self.best is not None and self._share(bad) < _CLIFF * self._share(self.best):
                    return
                frontier, bad = frontier.without(parts[0], bad.options[parts[0]].choice), None

    def rival(self, selections: Iterable[Selection[Part, Choice]]) -> None:
        """Try others that are cheaper than the best so far, and might meet the budget all the same."""
        is_cheap = self.trials == _MOST_TRIALS
        reach = self._room * (_HOPELESS if is_cheap else 1.5) / min(self._correction, 1)
        reach = min(reach, self._room) if self.is_cautious else reach
        hopeful = sorted((it for it in selections if 0 < it.variance <= reach), key=lambda it: it.variance)
        for selection in islice(filter(self._is_promising, hopeful), None if is_cheap else self.trials // 2):
            self._try(selection, with_doubt=False)

    @property
    def _room(self) -> float:
        return max(self.budget**self.power - self.floor**self.power, 1e-300)

    def _is_promising(self, selection: Selection[Part, Choice]) -> bool:
        is_new = all(selection.differences(other) for other, _ in self.tried)
        return is_new and (self.best is None or selection.cost < (1 - _WORTH_A_TRIAL / self.trials) * self.best.cost)

    def _next(
        self, frontier: Frontier[Part, Choice], bad: Selection[Part, Choice] | None
    ) -> Selection[Part, Choice] | None:
        aim = self._room * (1 + _CLOSE_ENOUGH) / 2 / max(self._correction, 1.0 if self.is_cautious else 1e-12)
        low, high = self.best.variance if self.best else 0.0, math.inf if bad is None else bad.variance
        aims = [aim] if low < aim < high else []
        aims += [] if bad is None else [math.sqrt(max(low, high / 64) * high), (low + high) / 2]
        for selection in map(frontier.within, aims):
            if selection.differences(frontier.start) and self._is_promising(selection):
                return selection
        if self.best is not None or (mildest := frontier.mildest()) is None:
            return None
        is_hopeless = self.tried and mildest.variance * min(self._correction, 1) > _HOPELESS * self._room
        return mildest if self._is_promising(mildest) and not is_hopeless else None

    def _try(self, selection: Selection[Part, Choice], with_doubt: bool = True) -> float:
        """The share of the budget that it takes."""
        score = self.measure(selection)
        self.tried.append((selection, error := score.upper_bound if with_doubt else score.error))
        share = self._share(selection)
        if error <= self.budget:
            self.best = selection
        if selection.variance and math.isfinite(share):
            self._correction = max(share * self._room / selection.variance, self._correction / 1000)
        return min(share, 1.0) if error <= self.budget else max(share, 1.001)

    def _share(self, selection: Selection[Part, Choice]) -> float:
        error = next(error for other, error in self.tried if other is selection)
        return max(error**self.power - self.floor**self.power, 0.0) / self._room
