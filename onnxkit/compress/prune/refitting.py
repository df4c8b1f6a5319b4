"""Lets a layer do without some of its input channels, by least squares from the Gram matrix of its input."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxkit.analysis.weights import Weight
from onnxkit.compress.statistics.moments import Moments
from onnxkit.graph import tensors
from onnxkit.graph.tensors import Array, Tensor

_RIDGE = 0.3
"""The ridge is this, times the columns for each row that was seen. Few rows show correlations that are not there."""
_LEAST_RIDGE = 1e-4
_ROUNDING = 1e-5
"""How far sums in float32 may be off, as a share of a column's mean square."""


@dataclass(frozen=True)
class Refit:
    matrix: Array
    """The layer's new weights, with zeros for the channels that go."""
    shift: Array | None
    """What to add to the bias."""


@dataclass(frozen=True, eq=False)
class Refitter:
    weight: Weight
    moments: Moments
    """The moments of the layer's input, which must have a Gram matrix."""

    def gram(self) -> Array:
        """The Gram matrix: positive definite, and around the mean if a bias can make up for that."""
        return self._damped(self._damping)

    @cached_property
    def _damping(self) -> float:
        """The roundings of columns that hardly vary add up, and can outweigh their variances."""
        damping = _ROUNDING
        while damping < 1 and not _is_positive_definite(self._damped(damping / 2)):
            damping *= 4
        return damping

    def _damped(self, damping: float) -> Array:
        assert self.moments.gram is not None
        gram, mean = self.moments.gram()[0].astype(np.float64), self.moments.mean[0].astype(np.float64)
        energy = self.moments.energy[0].astype(np.float64)
        if self.weight.bias_slot is not None:
            gram -= np.outer(mean, mean)
        diagonal = np.maximum(gram.diagonal(), 0)
        ridge = max(_RIDGE * len(gram) / self.moments.rows, _LEAST_RIDGE)
        is_constant = diagonal <= _ROUNDING * energy
        gram[is_constant], gram[:, is_constant] = 0, 0
        np.fill_diagonal(gram, diagonal + ridge * (diagonal + np.median(diagonal)) + damping * energy + 1e-30)
        return np.asarray(gram)

    def columns(self, channels: Array) -> Array:
        """The columns of the layer's matrix that read these channels, on the last axis."""
        taps = self.weight.lead.depth // self.weight.lead.input_channels
        return np.reshape(channels[..., None] * taps + np.arange(taps), (*channels.shape[:-1], -1))

    def without(self, channels: Array) -> Refit:
        """Each column that goes is predicted from those that stay, which take over its weights."""
        old, gram, gone = self.weight.lead.matrix(), self.gram(), self.columns(channels)
        kept = np.setdiff1d(np.arange(len(gram)), gone)
        among_kept, coupling = gram[np.ix_(kept, kept)], gram[np.ix_(kept, gone)]
        if len(old) < len(gone):  # the same product, in the order that leaves the solver fewer columns
            taken_over = np.linalg.solve(among_kept, coupling @ old[:, gone].T).T.astype(np.float32)
        else:
            taken_over = old[:, gone] @ np.linalg.solve(among_kept, coupling).T.astype(np.float32)
        new = np.zeros_like(old)
        new[:, kept] = old[:, kept] + taken_over
        return Refit(new, None if self.weight.bias_slot is None else (old - new) @ self.moments.mean[0])

    def stored(self, refit: Refit) -> Tensor:
        """The new weights in the layout and the type of the model's own."""
        lead = self.weight.lead
        array = (refit.matrix.T if lead.transposed else refit.matrix).reshape(tensors.shape_of(lead.tensor))
        return tensors.from_array(array.astype(lead.tensor.dtype.numpy(), copy=False))


def _is_positive_definite(matrix: Array) -> bool:
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True
