"""What a metric is. A new one is a subclass of `BudgetMetric`, and a line in `choice.METRICS`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from onnxkit.engines.session import Outputs
from onnxkit.graph.tensors import Array
from onnxkit.metrics.layout import OutputLayout, OutputView

Figure = TypeVar("Figure")

MASK_VALUE = 1e30
"""Larger numbers stand for minus infinity in masks, and would drown the rest of a tensor if they set its scale."""
FEWEST_FOR_A_SPREAD = 6
"""The spread between fewer feeds says nothing about further ones."""
SPREADS = 2.5
"""How many standard deviations a margin has, where it comes from the spread between feeds."""
_HOPELESS, _FEWEST_CHANGES = 2, 8
"""A mean of so many times its limit will not come back under it, unless it counts fewer changes than that."""


class Metric(ABC, Generic[Figure]):
    """Holds one view of an output against the original's, a feed at a time."""

    def __init__(self, view: OutputView) -> None:
        self.view = view

    @abstractmethod
    def measure(self, index: int, actual: Array) -> Figure:
        """`actual` is the view of a candidate's output on the feed of this index."""


class Sample(NamedTuple):
    """What one feed adds to an error."""

    amount: float
    weight: float = 1.0


class BudgetMetric(Metric[Sample]):
    """A metric whose error is one number: the ratio of amounts to weights, over all feeds or on the worst."""

    description: str
    """What messages call the error."""
    default_budget: ClassVar[float] = 0.01
    power: ClassVar[int] = 2
    """The errors of independent causes add up when they are raised to this."""
    is_pooled: ClassVar[bool] = False
    """Whether the error is a mean over all feeds, and not that of the worst."""
    counts_decisions: ClassVar[bool] = False
    """Whether the error is a count, which a small sample knows only roughly."""
    reads_any_type: ClassVar[bool] = False
    """Whether it also takes outputs that hold labels. Otherwise their changed elements are counted."""
    settings: ClassVar[Mapping[str, type]] = {}
    """The keywords that `for_output` takes from the user, with their types."""

    @classmethod
    def for_output(cls, layout: OutputLayout, /) -> Sequence[BudgetMetric]:
        """An instance for each view that is judged. The worst of them gives the output's error."""
        return [cls(view) for view in layout.element_views()]

    @property
    def outputs(self) -> Sequence[str]:
        """The outputs that `sample` reads."""
        return [self.view.name]

    def sample(self, index: int, run: Outputs, is_estimate: bool = False) -> Sample:
        """What a candidate's outputs on one feed add to the error.

        A metric that reads several outputs, or allows another shape than the original's, overrides this.
        """
        output = as_array(run[self.view.name]) if self.view.name in run else None
        if output is None or output.shape != self.view.outputs[index].shape:
            return self.unlike(index)
        actual = self.view.take(index, output)
        return self.estimate(index, actual) if is_estimate else self.measure(index, actual)

    def unlike(self, index: int) -> Sample:
        """The sample for an output that is missing or has another shape."""
        return Sample(math.inf)

    def error(self, samples: Sequence[Sample]) -> float:
        if self.is_pooled:
            return sum(sample.amount for sample in samples) / (sum(sample.weight for sample in samples) or 1)
        return max((sample.amount / (sample.weight or 1) for sample in samples), default=0.0)

    def is_past(self, first: Sequence[Sample], limit: float) -> bool:
        """Whether the first feeds show that the error on all is past the limit, or leave no real hope."""
        if not self.is_pooled:
            return self.error(first) > limit
        amount = sum(sample.amount for sample in first)
        is_telling = len(first) > 1 and (amount >= _FEWEST_CHANGES or not self.counts_decisions)
        is_hopeless = is_telling and self.error(first) > _HOPELESS * limit
        return is_hopeless or amount == math.inf or amount > limit * self.total_weight()

    def total_weight(self) -> float:
        """For a pooled metric, the weight of all feeds together, if the original's outputs say that."""
        return math.inf

    def upper_bound(self, samples: Sequence[Sample], held_out: Sequence[Sample]) -> float:
        """What the error may well be on other data of the same kind. `samples` includes those that are held out."""
        return self.error(samples)

    def estimate(self, index: int, actual: Array) -> Sample:
        """Like `measure`, but smooth in a change that is too small to be measured reliably."""
        return self.measure(index, actual)

    def estimated_error(self, samples: Sequence[Sample]) -> float:
        """The error that the samples of `estimate` predict."""
        return self.error(samples)


class CountingMetric(BudgetMetric):
    """The share of decisions that change, over all feeds."""

    is_pooled = True
    counts_decisions = True

    def upper_bound(self, samples: Sequence[Sample], held_out: Sequence[Sample]) -> float:
        """Adds the standard deviation of the count. Only held-out data shows fitted weights as they are."""

        def with_deviation(own: Sequence[Sample]) -> float:
            changed, weight = sum(sample.amount for sample in own), sum(sample.weight for sample in own)
            return (changed + math.sqrt(changed)) / (weight or 1)

        return max(with_deviation(samples), with_deviation(held_out))


def as_array(output: Any) -> Array:
    """A tensor, a sequence, a map or an optional as one array, with half floats widened."""
    if isinstance(output, Mapping):
        return np.array([[output[key] for key in sorted(output)]])
    if isinstance(output, list):
        members = [np.atleast_1d(as_array(member)) for member in output] or [np.zeros(0)]
        is_regular = len({member.shape[1:] for member in members}) == 1
        return np.concatenate(members if is_regular else [member.ravel() for member in members])
    array = np.zeros(0) if output is None else np.asarray(output)
    return array.astype(np.float32) if "float" in array.dtype.name and array.itemsize < 4 else array
