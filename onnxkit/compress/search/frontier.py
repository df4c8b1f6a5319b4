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
class PartOption(Generic[Choice]):
    """One choice for one part, with what it costs and what it loses."""

    choice: Choice
    cost: float
    """The part's cost under this choice, as a share of the whole model's."""
    variance: float
    """The error that the choice causes, in the form that adds up."""


@dataclass(frozen=True)
class FrontierStep(Generic[Part, Choice]):
    threshold: float
    """The root of the variance that the step would add if it saved the model's whole cost."""
    part: Part
    option: PartOption[Choice]


@dataclass(frozen=True)
class Selection(Generic[Part, Choice]):
    """An option for every part."""

    options: Mapping[Part, PartOption[Choice]]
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
        """The parts for which the other selection has another choice."""
        return [part for part, option in self.options.items() if option.choice != other.options[part].choice]


class Frontier(Generic[Part, Choice]):
    def __init__(self, options: Mapping[Part, Sequence[PartOption[Choice]]]) -> None:
        """The first option of each part is its mildest."""
        self.options = options
        self.start = Selection({part: own[0] for part, own in options.items()})
        steps = (step for part, own in options.items() for step in _convex_steps(part, own))
        self.steps = sorted(steps, key=lambda step: step.threshold)

    @property
    def end(self) -> Selection[Part, Choice]:
        """The cheapest selection."""
        return self._taking(self.steps)

    def after(self, count: int) -> Selection[Part, Choice]:
        return self._taking(self.steps[:count])

    def within(self, variance: float) -> Selection[Part, Choice]:
        """A cheap selection of at most this variance.

        A step that does not fit is passed over, in favour of any milder choice of its part that does.
        """
        current = dict(self.start.options)
        taken: list[FrontierStep[Part, Choice]] = []
        savings: list[float] = []
        room = variance
        for step in self.steps:
            now = current[step.part]
            fitting = [
                option
                for option in self.options[step.part]
                if step.option.cost <= option.cost < now.cost and option.variance - now.variance <= room
            ]
            if fitting:
                best = min(fitting, key=lambda option: (option.cost, option.variance))
                current[step.part] = best
                taken.append(FrontierStep(step.threshold, step.part, best))
                savings.append(now.cost - best.cost)
                room -= best.variance - now.variance

        negligible = _WORTH_AN_ERROR * Selection(current).cost
        while len(taken) > 1 and savings[-1] < negligible:
            negligible -= savings.pop()
            taken.pop()
        return self._taking(taken)

    def mildest_change(self) -> Selection[Part, Choice] | None:
        """The selection that makes one part cheaper, with the least error."""
        changes = [(part, option) for part, own in self.options.items() for option in _cheaper(own[0], own)]
        if not changes:
            return None
        part, option = min(changes, key=lambda change: change[1].variance)
        return self.choosing({part: option})

    def choosing(self, options: Mapping[Part, PartOption[Choice]]) -> Selection[Part, Choice]:
        """The selection with these options, and the mildest for all other parts."""
        steps = []
        for part, option in options.items():
            saved = self.options[part][0].cost - option.cost
            steps.append(FrontierStep(math.sqrt(option.variance / saved) if saved > 0 else 0, part, option))
        return self._taking(steps)

    def without(self, part: Part, choice: Choice) -> Frontier[Part, Choice]:
        first, *others = self.options[part]
        remaining = [option for option in others if option.choice != choice]
        return Frontier({**self.options, part: [first, *remaining]})

    def _taking(self, steps: Sequence[FrontierStep[Part, Choice]]) -> Selection[Part, Choice]:
        threshold = max((step.threshold for step in steps), default=0.0)
        return Selection({**self.start.options, **{step.part: step.option for step in steps}}, threshold)


def _cheaper(current: PartOption[Choice], options: Sequence[PartOption[Choice]]) -> list[PartOption[Choice]]:
    return [option for option in options if option.cost < current.cost and math.isfinite(option.variance)]


def _convex_steps(part: Part, options: Sequence[PartOption[Choice]]) -> Iterator[FrontierStep[Part, Choice]]:
    """The steps of one part along the lower convex hull of error against cost."""
    current, threshold = options[0], 0.0
    while cheaper := _cheaper(current, options):
        slopes = [(option.variance - current.variance) / (current.cost - option.cost) for option in cheaper]
        gentlest = min(slopes)
        current = cheaper[slopes.index(gentlest)]
        threshold = max(threshold, math.sqrt(max(gentlest, 0.0)))
        yield FrontierStep(threshold, part, current)
