"""Orders the ways to make a model cheaper, from the mildest to the harshest.

Errors of different parts are close to independent, so their variances add. Each step gives one part a cheaper choice,
and steps come in the order of the variance that they add for the cost that they save. Any count of steps is therefore
the most accurate selection at its cost.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Part = TypeVar("Part")
Choice = TypeVar("Choice")

_WORTH_AN_ERROR = 0.01
"""The rest of a budget is not spent on the last hundredth of the cost."""


@dataclass(frozen=True)
class Option(Generic[Choice]):
    choice: Choice
    cost: float
    """As a share of the whole model's."""
    variance: float
    """The error that it causes, in the form that adds up."""


@dataclass(frozen=True)
class Step(Generic[Part, Choice]):
    threshold: float
    """The root of the variance that the step would add if it saved the model's whole cost."""
    part: Part
    option: Option[Choice]


@dataclass(frozen=True)
class Selection(Generic[Part, Choice]):
    options: Mapping[Part, Option[Choice]]
    threshold: float = 0.0

    @property
    def choices(self) -> dict[Part, Choice]:
        return {part: option.choice for part, option in self.options.items()}

    @property
    def cost(self) -> float:
        return sum(option.cost for option in self.options.values())

    @property
    def variance(self) -> float:
        return sum(option.variance for option in self.options.values())

    def differences(self, other: Selection[Part, Choice]) -> list[Part]:
        return [part for part, option in self.options.items() if option.choice != other.options[part].choice]


class Frontier(Generic[Part, Choice]):
    def __init__(self, options: Mapping[Part, Sequence[Option[Choice]]]) -> None:
        """The first option of each part leaves it as it is."""
        self.options = options
        self.start = Selection({part: each[0] for part, each in options.items()})
        steps = (step for part, each in options.items() for step in _steps(part, each[0], each[1:]))
        self.steps = sorted(steps, key=lambda step: step.threshold)

    def after(self, count: int) -> Selection[Part, Choice]:
        return self._taking(self.steps[:count])

    def within(self, variance: float) -> Selection[Part, Choice]:
        """The cheapest found. A step that does not fit is passed over, for any milder choice of its part that does."""
        current, taken, room = dict(self.start.options), [], variance
        for step in self.steps:
            now = current[step.part]
            fitting = (it for it in self.options[step.part] if step.option.cost <= it.cost < now.cost)
            if fits := [it for it in fitting if it.variance - now.variance <= room]:
                current[step.part] = best = min(fits, key=lambda it: (it.cost, it.variance))
                taken.append((Step(step.threshold, step.part, best), now.cost - best.cost))
                room -= best.variance - now.variance
        spare = _WORTH_AN_ERROR * Selection(current).cost
        while len(taken) > 1 and taken[-1][1] < spare:
            spare -= taken.pop()[1]
        return self._taking([step for step, _ in taken])

    def mildest(self) -> Selection[Part, Choice] | None:
        """With one part made cheaper."""
        cheaper = [(part, it) for part, each in self.options.items() for it in _cheaper(each[0], each[1:])]
        if not cheaper:
            return None
        part, option = min(cheaper, key=lambda pair: pair[1].variance)
        return self.choosing({part: option})

    def choosing(self, options: Mapping[Part, Option[Choice]]) -> Selection[Part, Choice]:
        savings = ((part, it, self.options[part][0].cost - it.cost) for part, it in options.items())
        return self._taking(
            [Step(math.sqrt(it.variance / saved) if saved > 0 else 0, part, it) for part, it, saved in savings]
        )

    def without(self, part: Part, choice: Choice) -> Frontier[Part, Choice]:
        first, *rest = self.options[part]
        return Frontier({**self.options, part: [first, *(it for it in rest if it.choice != choice)]})

    def _taking(self, steps: Sequence[Step[Part, Choice]]) -> Selection[Part, Choice]:
        threshold = max((step.threshold for step in steps), default=0.0)
        return Selection({**self.start.options, **{step.part: step.option for step in steps}}, threshold)


def _cheaper(current: Option[Choice], options: Sequence[Option[Choice]]) -> list[Option[Choice]]:
    return [it for it in options if it.cost < current.cost and math.isfinite(it.variance)]


def _steps(part: Part, current: Option[Choice], options: Sequence[Option[Choice]]) -> Iterator[Step[Part, Choice]]:
    """Along the lower convex hull of error against cost."""
    threshold = 0.0
    while cheaper := _cheaper(current, options):
        slopes = [(it.variance - current.variance) / (current.cost - it.cost) for it in cheaper]
        current = cheaper[slopes.index(min(slopes))]
        threshold = max(threshold, math.sqrt(max(min(slopes), 0.0)))
        yield Step(threshold, part, current)
