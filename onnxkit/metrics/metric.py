"""What a metric is. A new one is a subclass of `BudgetMetric`, and a line in `choice.METRICS`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar

from onnxkit.graph.tensors import Array
from onnxkit.metrics.layout import Layout, View

Figure = TypeVar("Figure")

MASK_VALUE = 1e30
"""Larger numbers stand for minus infinity in masks, and would drown the rest of a tensor if they set its scale."""
FEWEST_FOR_A_SPREAD = 6
"""The spread between fewer feeds says nothing about further ones."""
SPREADS = 2.5
"""How many standard deviations a margin has, where it comes from the spread between feeds."""


class Metric(ABC, Generic[Figure]):
    """Holds one view of an output against the original's, a feed at a time."""

    def __init__(self, view: View) -> None:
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

    @classmethod
    def for_output(cls, layout: Layout) -> Sequence[BudgetMetric]:
        """An instance for each view that is judged. The worst of them gives the output's error."""
        return [cls(view) for view in layout.element_views()]

    def unlike(self, index: int) -> Sample:
        """The sample for an output that is missing or has another shape."""
        return Sample(math.inf)

    def error(self, samples: Sequence[Sample]) -> float:
        if self.is_pooled:
            return sum(sample.amount for sample in samples) / (sum(sample.weight for sample in samples) or 1)
        return max((sample.amount / (sample.weight or 1) for sample in samples), default=0.0)

    def upper_bound(self, samples: Sequence[Sample], held_out: Sequence[Sample]) -> float:
        """What the error may well be on other data of the same kind. `samples` includes those that are held out."""
        return self.error(samples)

    def estimate(self, index: int, actual: Array) -> Sample:
        """Like `measure`, but smooth in a change that is too small to be measured reliably."""
        return self.measure(index, actual)

    def estimated_error(self, samples: Sequence[Sample]) -> float:
        """The error that the samples of `estimate` predict."""
        return self.error(samples)
