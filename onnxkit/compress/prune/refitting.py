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
"""Times the columns for each row that was seen. Few rows show correlations that are not there."""
_LEAST_RIDGE = 1e-4
_ROUNDING = 1e-5
"""How far sums in float32 may be off, as a share of a column's mean square."""


@dataclass(frozen=True)
class Refit:
    matrix: Array
    """With zeros for the channels that go."""
    shift: Array | None
    """For the bias."""


@dataclass(frozen=True, eq=False)
class Reader:
    weight: Weight
    moments: Moments
    """With a Gram matrix."""

    def gram(self) -> Array:
        """Positive definite, and around the mean if a bias can make up for that."""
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
        diagonal, ridge = np.maximum(gram.diagonal(), 0), max(_RIDGE * len(gram) / self.moments.rows, _LEAST_RIDGE)
        is_constant = diagonal <= _ROUNDING * energy
        gram[is_constant], gram[:, is_constant] = 0, 0
        np.fill_diagonal(gram, diagonal + ridge * (diagonal + np.median(diagonal)) + damping * energy + 1e-30)
        return np.asarray(gram)

    def columns(self, channels: Array) -> Array:
        """Those of the layer's matrix that read these channels, on the last axis."""
        taps = self.weight.lead.depth // self.weight.lead.input_channels
        return np.reshape(channels[..., None] * taps + np.arange(taps), (*channels.shape[:-1], -1))

    def without(self, channels: Array) -> Refit:
        """Each column that goes is predicted from those that stay, which take over its weights."""
        old, gram, gone = self.weight.lead.matrix(), self.gram(), self.columns(channels)
        kept, new = np.setdiff1d(np.arange(len(gram)), gone), np.zeros_like(old)
        owed = gram[np.ix_(kept, gone)]
        if is_narrow := len(old) < len(gone):
            owed = owed @ old[:, gone].T
        shares = np.linalg.solve(gram[np.ix_(kept, kept)], owed).T.astype(np.float32)
        new[:, kept] = old[:, kept] + (shares if is_narrow else old[:, gone] @ shares)
        return Refit(new, None if self.weight.bias_slot is None else (old - new) @ self.moments.mean[0])

    def stored(self, refit: Refit) -> Tensor:
        """In the layout and the type of the model's weight."""
        lead = self.weight.lead
        array = (refit.matrix.T if lead.transposed else refit.matrix).reshape(tensors.shape_of(lead.tensor))
        return tensors.from_array(array.astype(lead.tensor.dtype.numpy(), copy=False))


def _is_positive_definite(matrix: Array) -> bool:
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return False
    return True
