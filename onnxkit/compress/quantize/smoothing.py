"""Chooses how to even out the channels of an input, from a model of the error that 8 bits would make."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxkit.analysis.layers import Layer
from onnxkit.compress.statistics.moments import Observed
from onnxkit.graph.tensors import Array

_STRENGTHS = (0.25, 0.5, 0.65, 0.8)
"""How much of an input's unevenness may move into the weights."""
_WIDEST_FACTOR = 256
_MOST_CHANNELS = 512
_MOST_OUTLIERS, _CHANNELS_PER_OUTLIER = 16, 48


@dataclass(frozen=True)
class Smoothing:
    """`x @ W` is `(x / factors) @ (factors * W)`, but for the outliers, whose part of the sum stays in float."""

    factors: Array
    outliers: Array
    """Indices of channels."""
    remaining: float
    """The share of the squared error that is predicted to be left."""

    @property
    def for_input(self) -> Array:
        return _without(1 / self.factors, self.outliers)

    @property
    def for_weights(self) -> Array:
        return _without(self.factors, self.outliers)


class InputModel:
    """One input, and the layers that read it."""

    def __init__(self, layers: Sequence[Layer], seen: Observed) -> None:
        weights = [np.abs(_by_input_channel(layer)) for layer in layers]
        self._peaks = [(array.max(3), array.shape[3]) for array in weights]
        self._weight_energy = sum(np.square(array).sum((1, 3)).ravel() for array in weights)
        self._input_energy = seen.energy
        # A channel that was quiet during calibration may not stay so, and must not be amplified.
        self._reach = _at_least_typical(np.maximum(seen.high, -seen.low))
        self._heft = _at_least_typical(np.max([peaks.max(1).ravel() for peaks, _ in self._peaks], 0))

    def best(self, with_outliers: bool) -> Smoothing:
        """A channel that is large in both the input and the weights has nowhere to move to: it is an outlier."""
        count = min(_MOST_OUTLIERS, len(self._reach) // _CHANNELS_PER_OUTLIER) * with_outliers
        outliers = np.sort(np.argsort(-self._reach * self._heft, kind="stable")[:count])
        tried = [self._reach**strength / self._heft ** (1 - strength) for strength in _STRENGTHS]
        tried = [np.clip(it / np.median(it), 1 / _WIDEST_FACTOR, _WIDEST_FACTOR).astype(np.float32) for it in tried]
        errors = [self._error(_without(1 / it, outliers), _without(it, outliers)) for it in tried]
        before = self._error(ones := np.ones_like(tried[0]), ones)
        return Smoothing(tried[int(np.argmin(errors))], outliers, min(errors) / before if before else 1.0)

    def _error(self, for_input: Array, for_weights: Array) -> float:
        """Each side's rounding step, squared, times the other side's energy."""
        input_step = (self._reach * for_input).max() / 127
        total = input_step**2 * (self._weight_energy * for_weights**2).sum()
        for peaks, taps in self._peaks:
            grouped = len(peaks), 1, -1
            steps = (peaks * for_weights.reshape(grouped)).max(2, keepdims=True) / 100
            total += (
                taps * (steps**2 * (self._input_energy * for_input**2).reshape(grouped).sum(2, keepdims=True)).sum()
            )
        return float(total)


def _without(factors: Array, outliers: Array) -> Array:
    kept = factors.copy()
    kept[outliers] = 0
    return kept


def _at_least_typical(sizes: Array) -> Array:
    return np.maximum(sizes, np.median(sizes) or sizes.max() or 1, dtype=np.float64)


def _by_input_channel(layer: Layer) -> Array:
    """[groups, some output channels, input channels, taps]."""
    grouped = layer.weights().reshape(layer.groups, layer.shape[0] // layer.groups, layer.shape[1], -1)
    return grouped[:, np.linspace(0, grouped.shape[1] - 1, min(grouped.shape[1], _MOST_CHANNELS)).astype(int)]
