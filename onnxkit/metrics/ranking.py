"""The metric for rerankers: the share of pairs within a batch whose order changes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.classes import LeadMetric
from onnxkit.metrics.distances import RelativeL2
from onnxkit.metrics.layout import OutputLayout, OutputView
from onnxkit.metrics.metric import BudgetMetric, Sample

_MOST_PAIRS = 1 << 20


class ChangedOrder(LeadMetric):
    """Pairs that tie in the original have no order."""

    description = "share of pairs in another order"

    def __init__(self, view: OutputView) -> None:
        super().__init__(view)
        self._pairs = [_ordered_pairs(_scores(output)) for output in view.outputs]

    @classmethod
    def for_output(cls, layout: OutputLayout) -> Sequence[BudgetMetric]:
        """Beside an output with a score for each sample, a wider one is held to its relative L2 error."""
        has_lone_scores = any(
            _count_of_scores(output) <= 2 for output in layout.runs[0].values() if output.dtype.kind == "f"
        )
        if has_lone_scores and _count_of_scores(layout.outputs[0]) > 2:
            return RelativeL2.for_output(layout)
        return [cls(OutputView(layout.name, lambda _, output: output, layout.outputs))]

    def measure(self, index: int, actual: Array) -> Sample:
        if not self.total_weight():
            raise OptionError("the metric ranking needs batches of two or more samples whose scores differ")
        leads = self._leads_in(index, actual)
        return Sample(int(np.count_nonzero(~(leads > 0))), len(leads))

    def total_weight(self) -> float:
        return sum(len(higher) for higher, _ in self._pairs)

    def _leads_in(self, index: int, output: Array) -> Array:
        (higher, lower), scores = self._pairs[index], _scores(output).ravel()
        return np.asarray(scores[higher] - scores[lower])


def _count_of_scores(output: Array) -> int:
    return math.prod(output.shape[1:])


def _scores(output: Array) -> Array:
    """A row for each list that is ranked: the batch, or each sample's scores if it has more than two."""
    rows = output.reshape(len(output) if output.ndim else 1, _count_of_scores(output)).astype(np.float64)
    if rows.shape[1] > 2 or not rows.size:
        return rows
    return np.atleast_2d(rows[:, -1] - rows[:, :-1].sum(1))  # of two classes, the second is the relevant one


def _ordered_pairs(lists: Array) -> tuple[Array, Array]:
    """The flat indices of each pair's higher score, and of its lower. Long lists have only their best ranked."""
    count = min(lists.shape[1], max(2, int((2 * _MOST_PAIRS / max(len(lists), 1)) ** 0.5)))
    order = np.argsort(-lists, 1, kind="stable")[:, :count] + lists.shape[1] * np.arange(len(lists))[:, None]
    higher, lower = (order[:, places].ravel() for places in np.triu_indices(count, 1))
    is_ordered = lists.ravel()[higher] > lists.ravel()[lower]
    return higher[is_ordered], lower[is_ordered]
