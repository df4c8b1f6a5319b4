"""The metrics for outputs that choose among classes: changed decisions and the KL divergence."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from onnxkit.graph.tensors import Array
from onnxkit.metrics.layout import OutputLayout, OutputView
from onnxkit.metrics.metric import FEWEST_FOR_A_SPREAD, SPREADS, BudgetMetric, CountingMetric, Sample

RARE_ALLOWANCE = 4
"""Counted against only the decisions other than the commonest, the changes may be so many times the budget."""
_NEAR_TIES = 0.25
"""The share of rows from which the density of leads is estimated."""
_FLIPS = 1 / math.sqrt(2 * math.pi)
"""The mean of a standard normal number's positive part."""
_LIKELIEST = 1024
"""So many classes hold nearly all of a row's probability."""
_BLOCK = 1 << 21
"""The count of logits that are worked on at once."""
_TINY = 1e-30


class _OfScores(BudgetMetric):
    """Reads rows as logits. Scores between 0 and 1 are probabilities, and a lone score decides between two classes.

    Rows that are NaN in the original do not count.
    """

    is_pooled = True

    def __init__(self, view: OutputView) -> None:
        super().__init__(view)
        self._are_probabilities = _are_probabilities(view.expected)
        self._defined = [~np.isnan(self._choices(want)).any(-1) for want in view.expected]
        self._logits = [self._as_logits(index, want) for index, want in enumerate(view.expected)]

    @classmethod
    def for_output(cls, layout: OutputLayout) -> Sequence[BudgetMetric]:
        whole, *parts = layout.row_views(layout.class_axis())
        # A lone logit that is joined to others is one class among them, and decides nothing alone.
        deciding = [part for part in parts if part.expected[0].shape[1] > 1 or _are_probabilities(part.expected)]
        return [cls(view) for view in (whole, *deciding)]

    def _choices(self, rows: Array) -> Array:
        """The scores with a row for each choice."""
        return rows

    def _as_logits(self, index: int, scores: Array) -> Array:
        rows, defined = self._choices(scores).astype(np.float32, copy=False), self._defined[index]
        if not defined.all():
            rows = rows[defined]
        if rows.shape[1] == 1:
            rows = np.concatenate([1 - rows if self._are_probabilities else np.zeros_like(rows), rows], 1)
        return np.log(np.maximum(rows, _TINY)) if self._are_probabilities else rows


def _are_probabilities(scores: Sequence[Array]) -> bool:
    return not any((own < 0).any() or (own > 1 + 1e-3).any() for own in scores)


class KLDivergence(_OfScores):
    description = "mean KL divergence"
    power = 1

    def measure(self, index: int, actual: Array) -> Sample:
        want, got = self._logits[index], self._as_logits(index, actual)
        found = divergences(want, got)
        if self._are_probabilities:  # the result's need not add up to 1
            sums = np.exp(got, dtype=np.float64).sum(-1) / np.exp(want, dtype=np.float64).sum(-1)
            found = found + sums - 1 - np.log(sums)
        return Sample(np.nan_to_num(found, nan=np.inf, posinf=np.inf).sum(), len(got))

    def total_weight(self) -> float:
        return sum(map(len, self._logits))

    def upper_bound(self, samples: Sequence[Sample], held_out: Sequence[Sample]) -> float:
        """Adds some standard errors: a few rows give most of the mean, and a search keeps its luckiest trial."""
        mean = self.error(samples)
        if len(samples) < FEWEST_FOR_A_SPREAD or not 0 < mean < math.inf:
            return mean
        amounts, weights = np.array(samples).T
        spread = float(np.std(amounts - mean * weights, ddof=1) / weights.mean())
        return mean + min(SPREADS * spread / math.sqrt(len(samples)), mean / 2)

    def estimate(self, index: int, actual: Array) -> Sample:
        """To second order the divergence is half the variance of the logits' change, which rounding does not drown."""
        classes, scores, weights = self._likeliest[index]
        change = np.take_along_axis(self._as_logits(index, actual), classes, -1) - scores
        if not np.isfinite(change).all():
            return self.measure(index, actual)
        change -= np.einsum("rc,rc->r", weights, change)[:, None]
        return Sample(float(np.einsum("rc,rc->r", weights, change * change).sum()) / 2, len(weights))

    def _choices(self, rows: Array) -> Array:
        return rows.reshape(-1, 1) if self._are_independent else rows

    @cached_property
    def _are_independent(self) -> bool:
        """Probabilities that do not add up to 1, as after a Sigmoid, are each a choice of their own."""
        sums = (np.sum(want, -1, np.float64) for want in self.view.expected)
        return self._are_probabilities and any((np.abs(own - 1) > 0.01).any() for own in sums)

    @cached_property
    def _likeliest(self) -> list[tuple[Array, Array, Array]]:
        """For each feed, the likeliest classes of each row, with their logits and their shares of the probability."""
        found = []
        for want in self._logits:
            count = min(_LIKELIEST, want.shape[1])
            classes = np.argpartition(want, -count, -1)[:, -count:].copy()
            scores = np.take_along_axis(want, classes, -1)
            found.append((classes, scores, np.nan_to_num(np.exp(_log_softmax(scores)))))
        return found


class _OfDecisions(CountingMetric):
    """The share of decisions that change, over all feeds.

    Where nearly all are of one class, as the tokens that are no entity, that share would stay small if every other
    class were lost. So the changes are also counted against the other decisions alone.
    """

    description = "share of changed decisions"
    weight = 1.0
    """What one decision adds to the count that the changes are divided by."""

    def _weigh_rare_classes(self, decisions: Sequence[Array]) -> None:
        every = np.concatenate([own.ravel() for own in decisions])
        rare = every.size - int(np.unique(every, return_counts=True)[1].max(initial=0))
        if 0 < RARE_ALLOWANCE * rare < every.size:
            self.weight = RARE_ALLOWANCE * rare / every.size
            self.description = "share of changed decisions, weighted for rare classes,"


class LeadMetric(CountingMetric):
    """Each decision is that one score is ahead of another, so a small change is estimated from how those leads move."""

    def leads(self, index: int) -> Array:
        """The original's, on one feed."""
        return self._leads_in(index, self.view.expected[index])

    def estimate(self, index: int, actual: Array) -> Sample:
        """The squared change of each lead. The wider it is, the less it counts."""
        leads = self.leads(index)
        weights = np.nan_to_num(1 / (1 + np.square(leads / self._narrow_lead)))
        changes = np.square(self._leads_in(index, actual) - leads)
        counted = weights > 0
        return Sample(float(np.nan_to_num(weights[counted] @ changes[counted], nan=np.inf)), weights.sum())

    def estimated_error(self, samples: Sequence[Sample]) -> float:
        return _FLIPS * _NEAR_TIES / self._narrow_lead * math.sqrt(self.error(samples))

    @abstractmethod
    def _leads_in(self, index: int, view: Array) -> Array:
        """How far each score that was ahead in the original is so here."""

    @cached_property
    def _narrow_lead(self) -> float:
        leads = np.concatenate([self.leads(index) for index in range(len(self.view.outputs))])
        return max(float(np.quantile(leads, _NEAR_TIES, method="higher")), 1e-6) if leads.size else 1.0


class Top1(_OfScores, _OfDecisions, LeadMetric):
    def __init__(self, view: OutputView) -> None:
        super().__init__(view)
        self._weigh_rare_classes([want.argmax(-1) for want in self._logits])

    def measure(self, index: int, actual: Array) -> Sample:
        want, got = self._logits[index], self._as_logits(index, actual)
        is_kept = np.take_along_axis(want, got.argmax(-1)[:, None], -1)[:, 0] == want.max(-1)
        return Sample(int(np.count_nonzero(~is_kept | np.isnan(got).any(-1))), len(want) * self.weight)

    def total_weight(self) -> float:
        return sum(map(len, self._logits)) * self.weight

    def _leads_in(self, index: int, view: Array) -> Array:
        second, best = np.take_along_axis(self._as_logits(index, view), self._best_two[index], -1).T
        return np.asarray(best - second)

    @cached_property
    def _best_two(self) -> list[Array]:
        return [np.argpartition(want, -2, -1)[:, -2:] for want in self._logits]


class ChangedElements(BudgetMetric):
    """Stands in for a metric of the worst feed where an output holds labels or indices."""

    description = "share of changed elements"

    @classmethod
    def for_output(cls, layout: OutputLayout) -> Sequence[BudgetMetric]:
        """A feed could lose all of a rare class within its share, so those are also counted over all feeds."""
        (labels,) = ChangedLabels.for_output(layout)
        return [cls(layout.elements()), labels] if labels.weight < 1 else [cls(layout.elements())]

    def measure(self, index: int, actual: Array) -> Sample:
        return Sample(int(np.count_nonzero(actual != self.view.expected[index])), actual.size)

    def unlike(self, index: int) -> Sample:
        size = max(self.view.outputs[index].size, 1)
        return Sample(size, size)


class ChangedLabels(_OfDecisions, ChangedElements):
    """Stands in for a pooled metric where an output holds labels or indices. Of TopK's, only the first counts."""

    def __init__(self, view: OutputView) -> None:
        super().__init__(view)
        self._weigh_rare_classes(view.expected)

    @classmethod
    def for_output(cls, layout: OutputLayout) -> Sequence[ChangedLabels]:
        if layout.ranked_axis is None:
            return [cls(layout.elements())]
        rows = layout.row_views(layout.ranked_axis)[0]
        return [cls(rows.narrowed(lambda index, labels: labels[:, 0]))]

    def measure(self, index: int, actual: Array) -> Sample:
        changed, count = super().measure(index, actual)
        return Sample(changed, count * self.weight)


def divergences(expected: Array, actual: Array) -> Array:
    """The KL divergence of each row of logits, in nats. It is infinite where `actual` is not a number."""
    want, got = expected.reshape(-1, expected.shape[-1]), actual.reshape(-1, actual.shape[-1])
    rows, found = max(1, _BLOCK // max(1, want.shape[1])), [np.zeros(0)]
    for start in range(0, len(want), rows):
        with np.errstate(all="ignore"):
            ours, theirs = _log_softmax(want[start : start + rows]), _log_softmax(got[start : start + rows])
            weights = np.exp(ours)
            found.append(np.where(weights > 0, weights * (ours - theirs), 0).sum(-1, np.float64))
    return np.maximum(np.nan_to_num(np.concatenate(found), nan=np.inf, posinf=np.inf), 0)


def _log_softmax(logits: Array) -> Array:
    dtype = np.promote_types(logits.dtype, np.float32)
    shifted: Array = np.subtract(logits, logits.max(-1, keepdims=True), dtype=dtype)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted
