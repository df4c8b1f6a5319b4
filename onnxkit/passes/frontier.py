"""Orders the assignments of schemes from float to coarsest, and finds the last that meets the budget.

Errors of different layers are close to independent, so their squares add. Each step gives one layer a cheaper
scheme, and steps come in the order of the squared error that they add for the cost that they save. Every count is
therefore the most accurate assignment at its cost.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

from onnxkit.passes.quantize import costs
from onnxkit.passes.quantize.layers import Layer, by_shared_weight
from onnxkit.passes.quantize.lowering import Context
from onnxkit.passes.quantize.schemes import FLOAT, Scheme
from onnxkit.passes.quantize.sensitivity import Sensitivities

Assignment: TypeAlias = dict[Layer, Scheme]

SIZE_WEIGHTS = {None: 0.3, "speed": 0.02, "size": 0.98}
"""By preference, how much a share of the size counts. A share of the time counts for the rest."""
_MOST_TRIALS = 6
_CLOSE_ENOUGH = 0.96
_WORTH_AN_ERROR = 1.01
"""The rest of a budget is not spent on the last hundredth of the cost."""


@dataclass(frozen=True)
class _Option:
    scheme: Scheme
    cost: float
    variance: float


@dataclass(frozen=True)
class Step:
    threshold: float
    """The error that the step would add if it saved the model's whole cost."""
    layers: Sequence[Layer]
    """They share a weight, and so a scheme."""
    scheme: Scheme
    variance: float
    """The squared error that it adds."""
    saving: float


class Frontier:
    """Count 0 is the float model, and count n has taken the first n steps."""

    def __init__(self, sensitivities: Sensitivities, context: Context, prefer: str | None) -> None:
        self._layers, self._context = list(sensitivities), context
        groups = by_shared_weight(self._layers)
        all_bytes = sum(group[0].weight.nbytes for group in groups)
        all_time = sum(costs.time_of(layer, FLOAT, context) for layer in self._layers) or 1.0

        def option(group: list[Layer], scheme: Scheme) -> _Option:
            size = costs.size_of(group[0], scheme, context) / all_bytes
            time = sum(costs.time_of(layer, scheme, context) for layer in group) / all_time
            errors = [0.0 if scheme == FLOAT else sensitivities[layer].get(scheme, math.inf) for layer in group]
            cost = SIZE_WEIGHTS[prefer] * size + (1 - SIZE_WEIGHTS[prefer]) * time
            return _Option(scheme, cost, sum(error * error for error in errors))

        steps = (
            step
            for group in groups
            for step in _steps(group, option(group, FLOAT), [option(group, it) for it in sensitivities[group[0]]])
        )
        self.steps = sorted(steps, key=lambda step: step.threshold)
        self.predicted = [math.sqrt(total) for total in accumulate((it.variance for it in self.steps), initial=0.0)]
        """The error at each count."""
        self._costs = list(accumulate((-step.saving for step in self.steps), initial=1.0))

    def assignment(self, count: int) -> Assignment:
        taken = {layer: step.scheme for step in self.steps[:count] for layer in step.layers}
        return dict.fromkeys(self._layers, FLOAT) | taken

    def weight_bytes(self, count: int) -> int:
        """A float weight is stored once, even where a table and a product both read it."""
        stored = {
            layer.weight_name if scheme == FLOAT else layer.sharing: costs.size_of(layer, scheme, self._context)
            for layer, scheme in self.assignment(count).items()
        }
        return sum(stored.values())

    def climb(self, budget: float, measure: Callable[[int], float], is_cautious: bool) -> int:
        """The highest count found whose measured error is within the budget. Each trial corrects the prediction.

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


def _steps(layers: Sequence[Layer], current: _Option, options: Sequence[_Option]) -> Iterator[Step]:
    """Along the lower convex hull of error against cost."""
    threshold = 0.0
    while cheaper := [it for it in options if it.cost < current.cost and math.isfinite(it.variance)]:
        slopes = [(it.variance - current.variance) / (current.cost - it.cost) for it in cheaper]
        best = cheaper[slopes.index(min(slopes))]
        threshold = max(threshold, math.sqrt(max(min(slopes), 0.0)))
        yield Step(threshold, layers, best.scheme, max(best.variance - current.variance, 0.0), current.cost - best.cost)
        current = best
