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
    """The indices of the channels that stay in float."""
    remaining: float
    """The share of the squared error that is predicted to be left."""

    @property
    def for_input(self) -> Array:
        return _without(1 / self.factors, self.outliers)

    @property
    def for_weights(self) -> Array:
        return _without(self.factors, self.outliers)


class SmoothingErrors:
    """Predicts the squared error of the layers that read one input, under each smoothing of it."""

    def __init__(self, layers: Sequence[Layer], seen: Observed) -> None:
        magnitudes = [np.abs(_by_input_channel(layer)) for layer in layers]
        self._peaks_and_taps = [(array.max(3), array.shape[3]) for array in magnitudes]
        self._weight_energy = sum(np.square(array).sum((1, 3)).ravel() for array in magnitudes)
        self._input_energy = seen.energy
        # A channel that was quiet during calibration may not stay so, and must not be amplified.
        self._input_peaks = _at_least_typical(np.maximum(seen.high, -seen.low))
        self._weight_peaks = _at_least_typical(np.max([peaks.max(1).ravel() for peaks, _ in self._peaks_and_taps], 0))

    def best(self, with_outliers: bool) -> Smoothing:
        """A channel that is large in both the input and the weights has nowhere to move to: it is an outlier."""
        count = min(_MOST_OUTLIERS, len(self._input_peaks) // _CHANNELS_PER_OUTLIER) if with_outliers else 0
        outliers = np.sort(np.argsort(-self._input_peaks * self._weight_peaks, kind="stable")[:count])
        candidates = [self._factors(strength) for strength in _STRENGTHS]
        errors = [self._error(_without(1 / factors, outliers), _without(factors, outliers)) for factors in candidates]
        ones = np.ones_like(candidates[0])
        unsmoothed = self._error(ones, ones)
        return Smoothing(candidates[int(np.argmin(errors))], outliers, min(errors) / unsmoothed if unsmoothed else 1.0)

    def _factors(self, strength: float) -> Array:
        factors = self._input_peaks**strength / self._weight_peaks ** (1 - strength)
        return np.asarray(np.clip(factors / np.median(factors), 1 / _WIDEST_FACTOR, _WIDEST_FACTOR), np.float32)

    def _error(self, for_input: Array, for_weights: Array) -> float:
        """Each side's rounding step, squared, times the other side's energy."""
        input_step = (self._input_peaks * for_input).max() / 127
        total = input_step**2 * (self._weight_energy * for_weights**2).sum()
        for peaks, taps in self._peaks_and_taps:
            by_group = len(peaks), 1, -1
            weight_steps = (peaks * for_weights.reshape(by_group)).max(2, keepdims=True) / 100
            input_energy = (self._input_energy * for_input**2).reshape(by_group).sum(2, keepdims=True)
            total += taps * (weight_steps**2 * input_energy).sum()
        return float(total)


def _without(factors: Array, outliers: Array) -> Array:
    kept = factors.copy()
    kept[outliers] = 0
    return kept


def _at_least_typical(sizes: Array) -> Array:
    return np.maximum(sizes, np.median(sizes) or sizes.max() or 1, dtype=np.float64)


def _by_input_channel(layer: Layer) -> Array:
    """The layer's weights as [groups, some output channels, input channels, taps]."""
    outputs = layer.shape[0] // layer.groups
    grouped = layer.weights().reshape(layer.groups, outputs, layer.shape[1], -1)
    return grouped[:, np.linspace(0, outputs - 1, min(outputs, _MOST_CHANNELS)).astype(int)]
