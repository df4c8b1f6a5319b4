"""Orders the units of a pool by how little their readers lose without them, once those are refitted.

This is Optimal Brain Surgeon (Hassibi and Stork, 1993) on a layer's squared error, for blocks of columns. With `H` the
inverse of the Gram matrix, doing without the columns `R` costs the trace of `W_R (H_RR)⁻¹ W_Rᵀ`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxkit.compress.prune.refitting import Reader
from onnxkit.graph.tensors import Array

_ROUNDS = 8
_NARROWEST_HALF = 64


@dataclass(frozen=True)
class Ranking:
    order: Array
    """The places of all units but the last to go."""
    losses: Array
    """After each has gone, the readers' squared errors as shares of their results', added up."""


def ranked(readers: Sequence[tuple[Reader, Array]]) -> Ranking:
    """Each reader comes with the channels of each unit."""
    size = len(readers[0][1])
    order, losses = zip(*_cheapest([_Fit.of(*it) for it in readers], np.arange(size), size - 1), strict=True)
    return Ranking(np.array(order), np.cumsum(np.maximum(losses, 0)))


def _cheapest(fits: Sequence[_Fit], units: Array, count: int) -> list[tuple[int, float]]:
    """So many units, each with its loss once those before it have gone.

    Each of two twins is cheap to lose, and both together are not, so the fits are updated after every unit. To make
    that quick, each round updates them only for the cheapest few, by a call on those alone.
    """
    found, batch = list[tuple[int, float]](), -(-count // _ROUNDS)
    while True:
        losses, size = np.sum([fit.losses() for fit in fits], 0), min(batch, count - len(found), len(units) // 4)
        cheapest = np.argsort(losses, kind="stable")[: 2 * max(size, 1)]
        if size > 1:
            more = _cheapest([fit.among(cheapest) for fit in fits], units[cheapest], size)
        else:
            more = [(int(units[cheapest[0]]), float(losses[cheapest[0]]))]
        if len(found := found + more) == count:
            return found
        is_gone = (units[:, None] == [unit for unit, _ in more]).any(1)
        fits, units = [fit.without(is_gone) for fit in fits], units[~is_gone]


@dataclass(frozen=True)
class _Fit:
    """One reader, on the columns of the units that are left, a unit after another."""

    inverse: Array
    weights: Array
    """As [columns, output channels]."""
    width: int
    """The columns of a unit."""

    @classmethod
    def of(cls, reader: Reader, channels: Array) -> _Fit:
        gram, weights, columns = reader.gram(), reader.weight.lead.matrix().T, reader.columns(channels)
        signal, own = float(np.einsum("kc,kc->", gram.astype(np.float32) @ weights, weights)), columns.ravel()
        weights = weights[own] / np.float32(signal**0.5 if signal > 0 else 1)
        return cls(_inverse(gram).take(own, 0).take(own, 1), weights, columns.shape[1])

    def losses(self) -> Array:
        count, width = len(self.weights) // self.width, self.width
        if width == 1:
            return np.asarray(np.einsum("kc,kc->k", self.weights, self.weights) / self.inverse.diagonal())
        blocks = np.einsum("uiuj->uij", self.inverse.reshape(count, width, count, width))
        weights = self.weights.reshape(count, width, -1)
        return np.asarray(np.einsum("uii->u", np.linalg.solve(blocks, weights @ weights.swapaxes(1, 2))))

    def among(self, units: Array) -> _Fit:
        columns = np.ravel(units[:, None] * self.width + np.arange(self.width))
        return _Fit(self.inverse[np.ix_(columns, columns)], self.weights[columns], self.width)

    def without(self, is_gone: Array) -> _Fit:
        gone = is_gone.repeat(self.width)
        rows = self.inverse[gone]
        shares = (_inverse(rows[:, gone]) @ (rows := rows.compress(~gone, 1))).T
        rest, weights = self.inverse[~gone].compress(~gone, 1), self.weights[~gone]
        rest -= shares @ rows
        weights -= shares.astype(np.float32) @ self.weights[gone]
        return _Fit(rest, weights, self.width)


def _inverse(matrix: Array) -> Array:
    """Of a positive definite one. It is several times as quick as numpy's."""
    if len(matrix) == 1:
        return 1 / matrix
    factor = _inverse_factor(matrix)
    return np.asarray(factor.T @ factor)


def _inverse_factor(matrix: Array) -> Array:
    """The inverse of its Cholesky factor, a half at a time."""
    if (half := len(matrix) // 2) < _NARROWEST_HALF:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    found = np.zeros_like(matrix)
    found[:half, :half] = upper = _inverse_factor(matrix[:half, :half])
    corner = matrix[half:, :half] @ upper.T
    found[half:, half:] = lower = _inverse_factor(matrix[half:, half:] - corner @ corner.T)
    found[half:, :half] = -lower @ (corner @ upper)
    return found
