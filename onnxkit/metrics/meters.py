"""The built-in metrics, each for one output over all feeds."""

from __future__ import annotations

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from onnxkit.graph.tensors import Array
from onnxkit.metrics.distances import cosine_distances, divergences, softmax

_MASK_VALUE = 1e30
_LEAST_MASK = 1e4
"""What stands for infinity in half precision."""
_LEAST_NORM = 0.5
"""Of a part's typical one. The scores of an image that shows nothing are no measure of anything."""
_NEAR_TIES = 0.25
"""The share of rows from which the density of margins is estimated."""
_FLIPS = 1 / math.sqrt(2 * math.pi)
"""The mean of a standard normal number's positive part."""
_PRECISE_ENOUGH = 1 / 3
"""A count is taken as it is once its standard deviation is no more than this share of it."""
_FEWEST_FOR_A_SPREAD, _SPREADS = 6, 2.5
_LIKELIEST = 1024
_TINY = 1e-30


class Meter(ABC):
    """It reads each feed as an amount and a weight. The error is their ratio: pooled, or for the worst feed."""

    is_pooled = False

    def __init__(self, expected: Sequence[Array]) -> None:
        self.expected = expected

    @abstractmethod
    def read(self, index: int, actual: Array) -> tuple[float, float]: ...

    def foresee(self, index: int, actual: Array) -> tuple[float, float]:
        """Like `read`, but smooth in a change that is too small to be read reliably."""
        return self.read(index, actual)

    def error(self, readings: Sequence[tuple[float, float]]) -> float:
        if self.is_pooled:
            return sum(amount for amount, _ in readings) / (sum(weight for _, weight in readings) or 1)
        return max((amount / (weight or 1) for amount, weight in readings), default=0.0)

    def foreseen(self, readings: Sequence[tuple[float, float]]) -> float:
        return self.error(readings)

    def doubt(self, readings: Sequence[tuple[float, float]]) -> float:
        """How much larger the error may well be on other data of the same kind."""
        return 0.0

    def chance(self, readings: Sequence[tuple[float, float]]) -> float:
        """How much of the error may be no more than the bad luck of a small sample."""
        return 0.0


class L2(Meter):
    def __init__(self, expected: Sequence[Array], parts: Sequence[Array] | None = None) -> None:
        """`parts` numbers the elements that are judged together."""
        super().__init__(expected)
        self._parts = parts
        self._counted = [None if (it := np.abs(want) < np.float64(_MASK_VALUE)).all() else it for want in expected]
        self._energies = [self._sums(index, want) for index, want in enumerate(expected)]
        if parts is not None and len({len(it) for it in self._energies}) == 1:
            sizes = [np.maximum(np.bincount(it.ravel(), minlength=1), 1) for it in parts]
            typical = np.median(np.divide(self._energies, sizes), 0) * _LEAST_NORM**2
            self._energies = [np.maximum(it, typical * size) for it, size in zip(self._energies, sizes, strict=True)]

    def read(self, index: int, actual: Array) -> tuple[float, float]:
        want, counted = self.expected[index], self._counted[index]
        if counted is not None:  # minus infinity must stay, and anything may replace NaN
            masked = ~counted & ~np.isnan(want)
            if not (actual[masked] * np.sign(want[masked]) >= _LEAST_MASK).all():
                return math.inf, 1
        squares = self._sums(index, np.subtract(actual, want, dtype=np.result_type(want, actual, np.float32)))
        ratios = np.where(squares == 0, 0, squares / self._energies[index])
        return math.sqrt(np.nan_to_num(ratios, nan=np.inf, posinf=np.inf).max()), 1

    def doubt(self, readings: Sequence[tuple[float, float]]) -> float:
        """Where the feeds' errors lie far apart, others will be worse still. Their logarithms are about normal."""
        logarithms = [math.log(amount) for amount, _ in readings if 0 < amount < math.inf]
        if len(logarithms) < _FEWEST_FOR_A_SPREAD:
            return 0.0
        worst, middle = max(logarithms), statistics.median(logarithms)
        spread = math.sqrt(statistics.fmean((it - middle) ** 2 for it in logarithms if it >= middle))
        return math.exp(worst) * (min(max(math.exp(middle + _SPREADS * spread - worst), 1), 2) - 1)

    def _sums(self, index: int, array: Array) -> Array:
        counted = self._counted[index]
        squares = np.square(np.abs(array if counted is None else np.where(counted, array, 0)), dtype=np.float64)
        if self._parts is None:
            return np.array([squares.sum()])
        return np.bincount(self._parts[index].ravel(), squares.ravel(), minlength=1)


class Changes(Meter):
    """The share of labels or indices that are others."""

    def __init__(self, expected: Sequence[Array], is_pooled: bool) -> None:
        super().__init__(expected)
        self.is_pooled = is_pooled

    def read(self, index: int, actual: Array) -> tuple[float, float]:
        return int(np.count_nonzero(actual != self.expected[index])), actual.size


class _ByRow(Meter):
    """Rows that are NaN in the original do not count."""

    def __init__(self, expected: Sequence[Array], are_lone: bool) -> None:
        """`are_lone` makes each element a row."""
        super().__init__(expected)
        self._are_lone = are_lone
        self._defined = [~np.isnan(self._shaped(want)).any(-1) for want in expected]
        self.wanted = [self.rows(index, want) for index, want in enumerate(expected)]

    def rows(self, index: int, array: Array) -> Array:
        rows, defined = self._shaped(array), self._defined[index]
        return rows if defined.all() else rows[defined]

    def _shaped(self, array: Array) -> Array:
        width = max(1, array.shape[-1]) if array.ndim and not self._are_lone else 1
        return array.reshape(-1, width).astype(np.float32, copy=False)


class Cosine(_ByRow):
    def read(self, index: int, actual: Array) -> tuple[float, float]:
        return cosine_distances(self.wanted[index], self.rows(index, actual)).sum(), len(self.wanted[index])


class _OfScores(_ByRow):
    """Its rows are logits. Scores between 0 and 1 are probabilities, and a lone score decides between two classes."""

    is_pooled = True

    def __init__(self, expected: Sequence[Array], are_lone: bool) -> None:
        self._are_probabilities = not any((want < 0).any() or (want > 1 + 1e-3).any() for want in expected)
        super().__init__(expected, are_lone)

    def _shaped(self, array: Array) -> Array:
        rows = super()._shaped(array)
        if rows.shape[1] == 1:
            rows = np.concatenate([1 - rows if self._are_probabilities else np.zeros_like(rows), rows], 1)
        return np.log(np.maximum(rows, _TINY)) if self._are_probabilities else rows


class Divergence(_OfScores):
    def __init__(self, expected: Sequence[Array], are_lone: bool) -> None:
        sums = (np.sum(want, -1, np.float64) for want in expected if want.ndim and want.size)
        self._is_one_choice = not any((np.abs(it - 1) > 0.01).any() for it in sums)
        super().__init__(expected, are_lone)

    def _shaped(self, array: Array) -> Array:
        """Probabilities that do not add up to 1, as after a Sigmoid, are each a choice of their own."""
        return super()._shaped(array[..., None] if self._are_probabilities and not self._is_one_choice else array)

    def read(self, index: int, actual: Array) -> tuple[float, float]:
        found = divergences(self.wanted[index], got := self.rows(index, actual))
        if self._are_probabilities:  # the result's need not add up to 1
            sums = np.exp(got, dtype=np.float64).sum(-1) / np.exp(self.wanted[index], dtype=np.float64).sum(-1)
            found = found + sums - 1 - np.log(sums)
        return np.nan_to_num(found, nan=np.inf, posinf=np.inf).sum(), len(got)

    def doubt(self, readings: Sequence[tuple[float, float]]) -> float:
        """Some standard errors of the mean. A few rows give most of it, and a search keeps its luckiest trial."""
        mean, (amounts, weights) = self.error(readings), np.reshape(readings, (-1, 2)).T
        if len(readings) < _FEWEST_FOR_A_SPREAD or not 0 < mean < math.inf:
            return 0.0
        spread = float(np.std(amounts - mean * weights, ddof=1) / weights.mean())
        return min(_SPREADS * spread / math.sqrt(len(readings)), mean / 2)

    def foresee(self, index: int, actual: Array) -> tuple[float, float]:
        """To second order it is half the variance of the logits' change, which rounding does not drown."""
        classes, scores, weights = self._likeliest[index]
        change = np.take_along_axis(self.rows(index, actual), classes, -1) - scores
        if not np.isfinite(change).all():
            return self.read(index, actual)
        change -= np.einsum("rc,rc->r", weights, change)[:, None]
        return float(np.einsum("rc,rc->r", weights, change * change).sum()) / 2, len(weights)

    @cached_property
    def _likeliest(self) -> list[tuple[Array, Array, Array]]:
        """The classes that hold nearly all of each row's probability, with their scores and their shares of it."""
        found = []
        for want in self.wanted:
            classes = np.argpartition(want, -(count := min(_LIKELIEST, want.shape[1])), -1)[:, -count:].copy()
            found.append((classes, scores := np.take_along_axis(want, classes, -1), softmax(scores)))
        return found


class Decisions(_OfScores):
    def read(self, index: int, actual: Array) -> tuple[float, float]:
        want, got = self.wanted[index], self.rows(index, actual)
        is_kept = np.take_along_axis(want, got.argmax(-1)[:, None], -1)[:, 0] == want.max(-1)
        return int(np.count_nonzero(~is_kept | np.isnan(got).any(-1))), len(want)

    def foresee(self, index: int, actual: Array) -> tuple[float, float]:
        """The squared change of the lead that the best score has. The wider that lead, the less its row counts."""
        leads = self.leads(index)
        weights = np.nan_to_num(1 / (1 + np.square(leads / self._narrow_lead)))
        changes = np.square(self._leads(index, self.rows(index, actual)) - leads)[weights > 0]
        return float(np.nan_to_num(weights[weights > 0] @ changes, nan=np.inf)), weights.sum()

    def foreseen(self, readings: Sequence[tuple[float, float]]) -> float:
        return _FLIPS * _NEAR_TIES / self._narrow_lead * math.sqrt(self.error(readings))

    def doubt(self, readings: Sequence[tuple[float, float]]) -> float:
        return max(self._deviation(readings) - _PRECISE_ENOUGH * self.error(readings), 0.0)

    def chance(self, readings: Sequence[tuple[float, float]]) -> float:
        return 2 * self._deviation(readings)

    def _deviation(self, readings: Sequence[tuple[float, float]]) -> float:
        """The standard deviation of a count, as a share."""
        return math.sqrt(self.error(readings) / (sum(weight for _, weight in readings) or 1))

    def leads(self, index: int) -> Array:
        """Of each row's best score over its second, in the original."""
        return self._leads(index, self.wanted[index])

    def _leads(self, index: int, rows: Array) -> Array:
        second, best = np.take_along_axis(rows, self._rivals[index], -1).T
        return np.asarray(best - second)

    @cached_property
    def _rivals(self) -> list[Array]:
        return [np.argpartition(want, -2, -1)[:, -2:] for want in self.wanted]

    @cached_property
    def _narrow_lead(self) -> float:
        leads = np.concatenate([self.leads(index) for index in range(len(self.wanted))])
        return max(float(np.quantile(leads, _NEAR_TIES, method="higher")), 1e-6) if leads.size else 1.0
