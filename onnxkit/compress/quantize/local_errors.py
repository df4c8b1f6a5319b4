"""Estimates the squared error that a scheme causes in a layer's own output, without running the layer."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import Weight
from onnxkit.compress.quantize.compensation import Curvature
from onnxkit.compress.quantize.grids import WeightFormat, activation_grid, from_blocks, in_blocks
from onnxkit.compress.quantize.rounding import Rounder
from onnxkit.compress.quantize.schemes import Scheme, format_of, is_fused_on_loading, is_symmetric
from onnxkit.compress.statistics.moments import row_weights
from onnxkit.compress.statistics.observation import input_port
from onnxkit.graph.tensors import Array
from onnxkit.targets.target import Target

_PROBE_LEVELS = 40
"""The levels on each side of 0. Their error is far above float32's own, and still small enough to add up."""
_FEWEST_CHANNELS, _SAMPLED_WEIGHTS = 32, 1 << 14
_MOST_ROWS = 256


class LocalErrors:
    """The errors of those layers of a weight that are of one kind, scaled up from a sample of the output channels."""

    def __init__(self, weight: Weight, kind: str, rounder: Rounder, target: Target) -> None:
        self._weight, self._rounder, self._statistics, self._target = weight, rounder, rounder.statistics, target
        self._layers = [layer for layer in weight.layers if layer.kind == kind]
        self._columns = weight.columns()
        self._picks, self._pick_weights = _sampled_channels(self._columns, can_sample=weight.lead.groups == 1)
        self._sample = np.ascontiguousarray(self._columns[:, self._picks])
        curvature = None if kind == "embedding" else rounder.curvature(weight)
        self._curvature = curvature or Curvature(np.ones((1, len(self._columns)), np.float32))
        # functools.cache would make a cycle, and so keep the weight in memory while the collector is paused.
        self._weight_errors: dict[tuple[WeightFormat, bool], float] = {}
        self._input_errors: dict[tuple[Layer, Scheme], float] = {}

    def perturbed(self) -> tuple[Array, float]:
        """The weight's columns with an error like that of rounding, and the squared error that this causes."""
        columns = self._columns
        steps = np.maximum(np.maximum(columns.max(0), -columns.min(0)), np.float32(1e-30)) / np.float32(_PROBE_LEVELS)
        errors = np.random.default_rng(0).random(columns.shape, np.float32)
        errors -= np.float32(0.5)
        errors *= steps
        moments = None if self._curvature.factor is None else self._rounder.moments(self._weight)
        if moments is not None and len(errors) > 1:
            # Compensation leaves next to no error in the mean, which travels differently from the rest.
            directions = moments.mean / np.maximum(np.linalg.norm(moments.mean, axis=1, keepdims=True), 1e-30)
            grouped = errors.reshape(len(errors), len(directions), -1)
            grouped -= directions.T[:, :, None] * np.einsum("gk,kgc->gc", directions, grouped)
        cost = self._curvature.cost(errors[:, self._picks] * self._pick_weights)
        return np.add(errors, columns, out=errors), cost

    def signal(self) -> float:
        """The mean square of the layer's output."""
        return self._curvature.cost(self._sample * self._pick_weights)

    def of_weights(self, scheme: Scheme) -> float:
        is_smoothed = self._statistics.smoothing(self._weight.lead, scheme) is not None
        if (key := (format_of([scheme], self._target), is_smoothed)) not in self._weight_errors:
            self._weight_errors[key] = self._weight_error(*key)
        return self._weight_errors[key]

    def of_inputs(self, scheme: Scheme) -> float:
        def rounds_input(layer: Layer) -> bool:
            if layer.kind == "embedding" or self._statistics.seen(input_port(layer)) is None:
                return False
            return scheme.activations != "float" or is_fused_on_loading(self._weight, layer, scheme, self._target)

        input_scheme = replace(scheme, bits=8, has_zero_points=False)
        errors = []
        for layer in filter(rounds_input, self._layers):
            if (layer, input_scheme) not in self._input_errors:
                self._input_errors[layer, input_scheme] = self._input_error(layer, input_scheme)
            errors.append(self._input_errors[layer, input_scheme])
        return float(np.mean(errors)) if errors else 0.0

    def _weight_error(self, form: WeightFormat, is_smoothed: bool) -> float:
        smoothing = self._statistics.equalized.smoothings[input_port(self._weight.lead)] if is_smoothed else None
        stretch = None if smoothing is None else smoothing.for_weights[:, None]
        grid = self._rounder.grid(self._weight, self._sample, form, stretch)
        stretched = self._sample if stretch is None else self._sample * stretch
        residuals = from_blocks(grid.residuals(in_blocks(stretched, form.block)), len(stretched)) * self._pick_weights
        if smoothing is not None:
            residuals = residuals * smoothing.for_input[:, None]
        return float((np.square(residuals) * self._curvature.importance(len(self._picks))).sum())

    def _input_error(self, layer: Layer, scheme: Scheme) -> float:
        smoothing, port = self._statistics.smoothing(layer, scheme), input_port(layer)
        rows = self._statistics.observed[port].sample
        rows = rows[:: math.ceil(len(rows) / _MOST_ROWS)]
        counts = np.square(row_weights(rows)) if layer.kind == "matmul" else np.ones(len(rows))
        columns = (rows if smoothing is None else rows * smoothing.for_input).T
        if scheme.has_one_range:
            scale, zero = activation_grid(*self._statistics.span(port, scheme, smoothing), is_symmetric(self._target))
            lowest = np.iinfo(zero.dtype).min - int(zero)
            residuals = columns - np.clip(np.rint(columns / scale), lowest, lowest + 255) * scale
        else:
            blocks = in_blocks(columns, scheme.block)
            levels = 127 if scheme.block else 255 / (1 - columns.min() / max(np.abs(columns).max(), 1e-30))
            steps = np.abs(blocks).max(1, keepdims=True) / levels + 1e-30
            residuals = from_blocks(blocks - np.rint(blocks / steps) * steps, len(columns))
        gains = self._input_gains if smoothing is None else self._input_gains * smoothing.for_weights**2
        return float(gains @ np.square(residuals) @ counts / counts.sum())

    @cached_property
    def _input_gains(self) -> Array:
        """The sum of the squares of the weights that each input channel meets."""
        lead = self._weight.lead
        grouped = self._columns.reshape(lead.shape[1], -1, lead.groups, lead.shape[0] // lead.groups)
        return np.asarray(np.einsum("itgc,itgc->gi", grouped, grouped).ravel())


def _sampled_channels(columns: Array, can_sample: bool) -> tuple[Array, Array]:
    """The indices of some output channels, and a factor for each. A long one is picked more often, and counts less."""
    lengths = np.einsum("kc,kc->c", columns, columns)
    count = max(_FEWEST_CHANNELS, _SAMPLED_WEIGHTS // len(columns))
    if len(lengths) <= count or not can_sample:
        return np.arange(len(lengths)), np.ones(len(lengths), np.float32)
    order = np.argsort(lengths, kind="stable")
    marks = (np.arange(count) + 0.5) / count * lengths.sum(dtype=np.float64)
    picks = order[np.searchsorted(np.cumsum(lengths[order], dtype=np.float64), marks)]
    return picks, np.sqrt(lengths.sum() / count / np.maximum(lengths[picks], 1e-30))
