"""Orders the ways to make a model cheaper from mildest to harshest, and finds the last that meets a budget.

Errors of different parts are close to independent, so their squares add. Each step gives one part a cheaper choice,
and steps come in the order of the squared error that they add for the cost that they save. Any count of steps is
therefore the most accurate assignment at its cost.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, TypeVar

Part = TypeVar("Part")
Choice = TypeVar("Choice")

_MOST_TRIALS = 6
_CLOSE_ENOUGH = 0.96
_WORTH_AN_ERROR = 1.01
"""The rest of a budget is not spent on the last hundredth of the cost."""


@dataclass(frozen=True)
class Option(Generic[Choice]):
    choice: Choice
    cost: float
    """As a share of the whole model's."""
    variance: float
    """The squared error that it causes."""


@dataclass(frozen=True)
class Step(Generic[Part, Choice]):
    threshold: float
    """The error that the step would add if it saved the model's whole cost."""
    part: Part
    choice: Choice
    variance: float
    saving: float


class Frontier(Generic[Part, Choice]):
    def __init__(self, options: Mapping[Part, Sequence[Option[Choice]]]) -> None:
        """The first option of each part leaves it as it is."""
        self._start = {part: each[0].choice for part, each in options.items()}
        steps = (step for part, each in options.items() for step in _steps(part, each[0], each[1:]))
        self.steps = sorted(steps, key=lambda step: step.threshold)
        self.predicted = [math.sqrt(total) for total in accumulate((it.variance for it in self.steps), initial=0.0)]
        """The error after each count of steps."""
        self._costs = list(accumulate((-step.saving for step in self.steps), initial=1.0))

    def choices(self, count: int) -> dict[Part, Choice]:
        return self._start | {step.part: step.choice for step in self.steps[:count]}

    def climb(self, budget: float, measure: Callable[[int], float], is_cautious: bool) -> int:
        """The most steps found whose measured error is within the budget. Each trial corrects the prediction.

        A cautious climb, which has no fresh data to measure on, never corrects it downwards.
        """
        good, bad, correction, trials = 0, len(self.steps) + 1, 1.0, 0
        while bad - good > 1 and (trials < _MOST_TRIALS or not good):
            aim = budget * (1 + _CLOSE_ENOUGH) / 2 / max(correction, 1.0 if is_cautious else 1e-3)
            count = min(max(bisect.bisect_right(self.predicted, aim) - 1, 1), bad - 1)
            if bad <= len(self.steps) and (trials >= _MOST_TRIALS // 2 or count <= good):  # the prediction is no help
                count = (good + bad) // 2
            count = next(it for it in range(1, count + 1) if self._costs[it] <= self._costs[count] * _WORTH_AN_ERROR)
            if count <= good:
                break
            error, trials = measure(count), trials + 1
            good, bad = (count, bad) if error <= budget else (good, count)
            if _CLOSE_ENOUGH * budget <= error <= budget:
                break
            correction = error / self.predicted[count] if self.predicted[count] else correction
        return good


def _steps(part: Part, current: Option[Choice], options: Sequence[Option[Choice]]) -> Iterator[Step[Part, Choice]]:
    """Along the lower convex hull of error against cost."""
    threshold = 0.0
    while cheaper := [it for it in options if it.cost < current.cost and math.isfinite(it.variance)]:
        slopes = [(it.variance - current.variance) / (current.cost - it.cost) for it in cheaper]
        best = cheaper[slopes.index(min(slopes))]
        threshold = max(threshold, math.sqrt(max(min(slopes), 0.0)))
        yield Step(threshold, part, best.choice, max(best.variance - current.variance, 0.0), current.cost - best.cost)
        current = best
