"""The metrics for outputs that are quantities: the relative L2 error and the cosine distance."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import numpy as np

from onnxkit.graph.tensors import Array
from onnxkit.metrics.layout import OutputLayout, OutputView
from onnxkit.metrics.metric import FEWEST_FOR_A_SPREAD, MASK_VALUE, SPREADS, BudgetMetric, Sample

_LEAST_MASK = 1e4
"""What stands for infinity in half precision."""
_LEAST_NORM = 0.5
"""A part's norm counts as at least this share of its typical one: the scores of a blank image measure nothing."""
_LEAST_MARGIN = 1.08
"""The upper bound is at least so many times the typical error on held-out feeds."""
_LARGEST_MARGIN = 2
"""The upper bound is at most so many times the error."""


class RelativeL2(BudgetMetric):
    description = "relative L2 error"
    default_budget = 0.05

    def __init__(self, view: OutputView) -> None:
        super().__init__(view)
        self._ordinary = [_ordinary_elements(want) for want in view.expected]
        self._energies = np.array([self._energy(index, want) for index, want in enumerate(view.expected)])
        if view.part is not None:
            sizes = np.array([max(want.size, 1) for want in view.expected])
            typical = np.median(self._energies / sizes) * _LEAST_NORM**2
            self._energies = np.maximum(self._energies, typical * sizes)

    def measure(self, index: int, actual: Array) -> Sample:
        want, ordinary = self.view.expected[index], self._ordinary[index]
        if ordinary is not None:  # minus infinity must stay, and anything may replace NaN
            masked = ~ordinary & ~np.isnan(want)
            if not (actual[masked] * np.sign(want[masked]) >= _LEAST_MASK).all():
                return Sample(math.inf)
        energy = self._energy(index, np.subtract(actual, want, dtype=np.result_type(want, actual, np.float32)))
        ratio = energy / self._energies[index] if energy else 0.0
        return Sample(math.inf if math.isnan(ratio) else math.sqrt(ratio))

    def upper_bound(self, samples: Sequence[Sample], held_out: Sequence[Sample]) -> float:
        """Fitted weights do better on their own feeds, whose spread then hides that of the held-out ones."""
        unseen = statistics.fmean(sample.amount for sample in held_out) if held_out else 0.0
        return max(with_spread(self.error(samples), samples), _LEAST_MARGIN * unseen)

    def _energy(self, index: int, array: Array) -> float:
        ordinary = self._ordinary[index]
        counted = array if ordinary is None else np.where(ordinary, array, 0)
        return float(np.square(np.abs(counted), dtype=np.float64).sum())


def with_spread(error: float, samples: Sequence[Sample]) -> float:
    """Where the feeds' errors lie far apart, others will be worse still. Their logarithms are about normal."""
    logarithms = [math.log(sample.amount) for sample in samples if 0 < sample.amount < math.inf]
    if len(logarithms) < FEWEST_FOR_A_SPREAD:
        return error
    middle = statistics.median(logarithms)
    spread = math.sqrt(statistics.fmean((own - middle) ** 2 for own in logarithms if own >= middle))
    return min(max(math.exp(middle + SPREADS * spread), error), _LARGEST_MARGIN * error)


def _ordinary_elements(array: Array) -> Array | None:
    """Which elements are neither NaN nor mask values. None if that is all of them."""
    ordinary = np.abs(array) < np.float64(MASK_VALUE)
    return None if ordinary.all() else ordinary


class CosineDistance(BudgetMetric):
    """One minus the cosine, as a mean over the rows of a feed. Rows that are NaN in the original do not count."""

    description = "cosine distance"
    power = 1

    @classmethod
    def for_output(cls, layout: OutputLayout) -> Sequence[BudgetMetric]:
        ends_in_ones = all(output.ndim > 2 and output.shape[-1] == 1 for output in layout.outputs)
        whole, *parts = layout.row_views(layout.class_axis() if ends_in_ones else -1)
        with_direction = [part for part in parts if part.expected[0].shape[1] > 1]
        return [cls(view) for view in (whole, *with_direction)]

    def measure(self, index: int, actual: Array) -> Sample:
        want = self.view.expected[index]
        defined = ~np.isnan(want).any(-1)
        distances = np.square(_directions(want[defined]) - _directions(actual[defined])).sum(-1) / 2
        return Sample(np.nan_to_num(distances, nan=np.inf, posinf=np.inf).sum(), len(distances))


def _directions(rows: Array) -> Array:
    """The rows at length 1. One of zeros stays as it is, so that two of them are equal."""
    wide = rows.astype(np.float64)
    return np.asarray(wide / np.maximum(np.linalg.norm(wide, axis=-1, keepdims=True), 1e-300))
