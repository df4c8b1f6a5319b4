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

    @classmethod
    def for_output(cls, layout: OutputLayout) -> Sequence[BudgetMetric]:
        """An instance for each view that is judged. The worst of them gives the output's error."""
        return [cls(view) for view in layout.element_views()]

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

    def upper_bound(self, samples: Sequence[Sample], held_out: Sequence[Sample]) -> float:
        """What the error may well be on other data of the same kind. `samples` includes those that are held out."""
        return self.error(samples)

    def estimate(self, index: int, actual: Array) -> Sample:
        """Like `measure`, but smooth in a change that is too small to be measured reliably."""
        return self.measure(index, actual)

    def estimated_error(self, samples: Sequence[Sample]) -> float:
        """The error that the samples of `estimate` predict."""
        return self.error(samples)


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
