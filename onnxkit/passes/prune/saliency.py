"""Orders the units of a pool by how little their readers lose without them, once those are refitted.

This is Optimal Brain Surgeon (Hassibi and Stork, 1993) on a layer's squared error, for blocks of columns. With `H` the
inverse of the Gram matrix, doing without the columns `R` costs the trace of `W_R (H_RR)⁻¹ W_Rᵀ`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxkit.graph.tensors import Array
from onnxkit.passes.prune.refitting import Reader

_ROUNDS = 16
"""The matrices are updated so many times. In between, only the likeliest units are looked at."""


@dataclass(frozen=True)
class Ranking:
    order: Array
    """The places of all units but the last to go."""
    losses: Array
    """After each has gone, the readers' squared errors as shares of their results', added up."""


def ranked(readers: Sequence[tuple[Reader, Array]]) -> Ranking:
    """Each reader comes with the channels of each unit."""
    fits = [_Fit.of(reader, channels) for reader, channels in readers]
    left, order, losses = np.arange(len(readers[0][1])), list[int](), list[float]()
    batch = -(-len(left) // _ROUNDS)
    while len(left) > 1:
        count = min(batch, -(-len(left) // 4))
        # Each of two twins is cheap to lose, and both together are not, so the cheapest go one by one.
        candidates = np.argsort(sum(fit.losses() for fit in fits), kind="stable")[: 2 * count]
        trials, gone = [fit.among(candidates) for fit in fits], []
        for _ in range(count):
            each = np.sum([trial.losses() for trial in trials], 0)
            gone.append(candidates[best := int(each.argmin())])
            losses.append(max(float(each[best]), 0.0))
            trials, candidates = [trial.without(np.array([best])) for trial in trials], np.delete(candidates, best)
        order += left[gone].tolist()
        fits, left = [fit.without(np.array(gone)) for fit in fits], np.delete(left, gone)
    return Ranking(np.array(order), np.cumsum(losses))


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
        signal = float(np.einsum("kc,kc->", gram.astype(np.float32) @ weights, weights)) or 1.0
        own = columns.ravel()
        return cls(np.linalg.inv(gram)[np.ix_(own, own)], weights[own] / np.sqrt(signal), columns.shape[1])

    def losses(self) -> Array:
        count, width = len(self.weights) // self.width, self.width
        if width == 1:
            return np.asarray(np.einsum("kc,kc->k", self.weights, self.weights) / self.inverse.diagonal())
        blocks = np.einsum("uiuj->uij", self.inverse.reshape(count, width, count, width))
        weights = self.weights.reshape(count, width, -1)
        return np.asarray(np.einsum("uii->u", np.linalg.solve(blocks, weights @ weights.swapaxes(1, 2))))

    def among(self, units: Array) -> _Fit:
        columns = self._columns(units)
        return _Fit(self.inverse[np.ix_(columns, columns)], self.weights[columns], self.width)

    def without(self, units: Array) -> _Fit:
        gone = self._columns(units)
        kept = np.delete(np.arange(len(self.weights)), gone)
        rows = self.inverse[gone][:, kept]
        shares = (np.linalg.inv(self.inverse[np.ix_(gone, gone)]) @ rows).T
        inverse, weights = self.inverse[kept][:, kept], self.weights[kept]
        inverse -= shares @ rows
        weights -= shares @ self.weights[gone]
        return _Fit(inverse, weights, self.width)

    def _columns(self, units: Array) -> Array:
        return np.ravel(units[:, None] * self.width + np.arange(self.width))
