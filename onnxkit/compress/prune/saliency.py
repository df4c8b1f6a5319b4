"""Orders the members of a prunable group by how little their readers lose without them, once those are refitted.

This is Optimal Brain Surgeon (Hassibi and Stork, 1993) on a layer's squared error, for blocks of columns. With `H` the
inverse of the Gram matrix, doing without the columns `R` costs the trace of `W_R (H_RR)⁻¹ W_Rᵀ`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxkit.compress.prune.refitting import Refitter
from onnxkit.graph.tensors import Array

_ROUNDS = 8
_NARROWEST_HALF = 64


@dataclass(frozen=True)
class Ranking:
    order: Array
    """The indices of the members in the order in which they go. One is left out, since it must stay."""
    losses: Array
    """After each has gone, the readers' squared errors as shares of their results', added up."""


def ranked(readers: Sequence[tuple[Refitter, Array]]) -> Ranking:
    """Each reader comes with the input channels of each member."""
    size = len(readers[0][1])
    fits = [_ReaderFit.of(refitter, channels) for refitter, channels in readers]
    order, losses = zip(*_cheapest(fits, np.arange(size), size - 1), strict=True)
    return Ranking(np.array(order), np.cumsum(np.maximum(losses, 0)))


def _cheapest(fits: Sequence[_ReaderFit], members: Array, count: int) -> list[tuple[int, float]]:
    """So many of the members, each with its loss once those before it have gone.

    Each of two twins is cheap to lose, and both together are not, so the fits are updated after every member. To make
    that quick, each round updates them only for the cheapest few, by a call on those alone.
    """
    found: list[tuple[int, float]] = []
    most_in_a_round = math.ceil(count / _ROUNDS)
    while True:
        losses = np.sum([fit.losses() for fit in fits], 0)
        wanted = min(most_in_a_round, count - len(found), len(members) // 4)
        shortlist = np.argsort(losses, kind="stable")[: 2 * max(wanted, 1)]
        if wanted > 1:
            going = _cheapest([fit.among(shortlist) for fit in fits], members[shortlist], wanted)
        else:
            going = [(int(members[shortlist[0]]), float(losses[shortlist[0]]))]
        found += going
        if len(found) == count:
            return found
        is_gone = (members[:, None] == [member for member, _ in going]).any(1)
        fits = [fit.without(is_gone) for fit in fits]
        members = members[~is_gone]


@dataclass(frozen=True)
class _ReaderFit:
    """The fit of one reading layer, on the columns of the members that are left, a member after another."""

    inverse: Array
    """The inverse of the Gram matrix."""
    weights: Array
    """The weights as [columns, output channels], scaled so that the reader's result has a mean square of 1."""
    width: int
    """How many columns a member has."""

    @classmethod
    def of(cls, refitter: Refitter, channels: Array) -> _ReaderFit:
        gram, weights = refitter.gram(), refitter.weight.lead.matrix().T
        signal = float(np.einsum("kc,kc->", gram.astype(np.float32) @ weights, weights))
        by_member = refitter.columns(channels)
        columns = by_member.ravel()
        scaled = weights[columns] / np.float32(signal**0.5 if signal > 0 else 1)
        return cls(_inverse(gram).take(columns, 0).take(columns, 1), scaled, by_member.shape[1])

    def losses(self) -> Array:
        count, width = len(self.weights) // self.width, self.width
        if width == 1:
            return np.asarray(np.einsum("kc,kc->k", self.weights, self.weights) / self.inverse.diagonal())
        blocks = np.einsum("uiuj->uij", self.inverse.reshape(count, width, count, width))
        weights = self.weights.reshape(count, width, -1)
        return np.asarray(np.einsum("uii->u", np.linalg.solve(blocks, weights @ weights.swapaxes(1, 2))))

    def among(self, members: Array) -> _ReaderFit:
        columns = np.ravel(members[:, None] * self.width + np.arange(self.width))
        return _ReaderFit(self.inverse[np.ix_(columns, columns)], self.weights[columns], self.width)

    def without(self, is_gone: Array) -> _ReaderFit:
        gone = is_gone.repeat(self.width)
        gone_rows = self.inverse[gone]
        coupling = gone_rows.compress(~gone, 1)
        shares = (_inverse(gone_rows[:, gone]) @ coupling).T
        inverse = self.inverse[~gone].compress(~gone, 1)
        inverse -= shares @ coupling
        weights = self.weights[~gone]
        weights -= shares.astype(np.float32) @ self.weights[gone]
        return _ReaderFit(inverse, weights, self.width)


def _inverse(matrix: Array) -> Array:
    """The inverse of a positive definite matrix. This is several times as quick as numpy's."""
    if len(matrix) == 1:
        return 1 / matrix
    factor = _inverse_factor(matrix)
    return np.asarray(factor.T @ factor)


def _inverse_factor(matrix: Array) -> Array:
    """The inverse of the matrix's Cholesky factor, a half at a time."""
    half = len(matrix) // 2
    if half < _NARROWEST_HALF:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    upper = _inverse_factor(matrix[:half, :half])
    corner = matrix[half:, :half] @ upper.T
    lower = _inverse_factor(matrix[half:, half:] - corner @ corner.T)
    factor = np.zeros_like(matrix)
    factor[:half, :half] = upper
    factor[half:, half:] = lower
    factor[half:, :half] = -lower @ (corner @ upper)
    return factor
