"""Estimates the squared error that a scheme causes in a layer's own output, without running the layer."""

from __future__ import annotations

from functools import cache, cached_property

import numpy as np

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import Weight
from onnxkit.compress.quantize.compensation import Curvature
from onnxkit.compress.quantize.grids import Format, activation_grid, in_blocks
from onnxkit.compress.quantize.rounding import Rounder
from onnxkit.compress.quantize.schemes import Scheme, format_of, is_fused_on_loading, is_symmetric
from onnxkit.compress.statistics.moments import row_weights
from onnxkit.compress.statistics.observation import input_port
from onnxkit.graph.tensors import Array
from onnxkit.targets.target import Target

_PROBE_LEVELS = 40
"""On each side of 0. The error is then far above float32's own, and still small enough to add up."""
_FEWEST_CHANNELS, _SAMPLED_WEIGHTS = 32, 1 << 14
_MOST_ROWS = 256


class LocalErrors:
    """For those layers of a weight that are of one kind. It works on channels of all lengths, and scales up."""

    def __init__(self, weight: Weight, kind: str, rounder: Rounder, target: Target) -> None:
        self._weight, self._rounder, self._findings, self._target = weight, rounder, rounder.findings, target
        self._layers = [layer for layer in weight.layers if layer.kind == kind]
        self.columns = columns = weight.columns()
        lengths, count = (
            np.einsum("kc,kc->c", columns, columns),
            max(_FEWEST_CHANNELS, _SAMPLED_WEIGHTS // len(columns)),
        )
        self._picks = np.arange(len(lengths))
        if len(lengths) > count and weight.lead.groups == 1:
            order = np.argsort(lengths, kind="stable")  # a long channel is picked more often, and then counts less
            marks = (np.arange(count) + 0.5) / count * lengths.sum(dtype=np.float64)
            self._picks = order[np.searchsorted(np.cumsum(lengths[order], dtype=np.float64), marks)]
            self._counts = np.sqrt(lengths.sum() / count / np.maximum(lengths[self._picks], 1e-30))
        else:
            self._counts = np.ones(len(lengths), np.float32)
        known = None if kind == "embedding" else rounder.curvature(weight)
        self._curvature = known or Curvature(np.ones((1, len(columns)), np.float32))
        self._sample = np.ascontiguousarray(columns[:, self._picks])
        self._of_weights, self._of_inputs = cache(self._weight_error), cache(self._input_error)

    def probe(self) -> tuple[Array, float]:
        """Weights with an error like that of rounding, and what it causes."""
        columns = self.columns
        steps = np.maximum(np.maximum(columns.max(0), -columns.min(0)), np.float32(1e-30)) / np.float32(_PROBE_LEVELS)
        errors = np.random.default_rng(0).random(columns.shape, np.float32)
        errors -= np.float32(0.5)
        errors *= steps
        if self._curvature.factor is not None and (moments := self._rounder.moments(self._weight)) is not None:
            # Compensation leaves next to no error in the mean, which travels differently from the rest.
            units = moments.mean / np.maximum(np.linalg.norm(moments.mean, axis=1, keepdims=True), 1e-30)
            grouped = errors.reshape(len(errors), len(units), -1)
            grouped -= units.T[:, :, None] * np.einsum("gk,kgc->gc", units, grouped) * (len(errors) > 1)
        cost = self._curvature.cost(errors[:, self._picks] * self._counts)
        return np.add(errors, columns, out=errors), cost

    def signal(self) -> float:
        return self._curvature.cost(self._sample * self._counts)

    def of_weights(self, scheme: Scheme) -> float:
        is_smoothed = self._findings.smoothing(self._weight.lead, scheme) is not None
        return self._of_weights(format_of([scheme], self._target), is_smoothed)

    def of_inputs(self, scheme: Scheme) -> float:
        def is_rounded(layer: Layer) -> bool:
            return scheme.activations != "float" or is_fused_on_loading(self._weight, layer, scheme, self._target)

        rounded = (it for it in self._layers if it.kind != "embedding" and is_rounded(it))
        seen = [it for it in rounded if self._findings.seen(input_port(it))]
        return float(np.mean([self._of_inputs(it, Scheme(8, scheme.block, scheme.activations)) for it in seen] or [0]))

    def _weight_error(self, form: Format, is_smoothed: bool) -> float:
        smoothings = self._findings.equalized.smoothings
        smoothing = smoothings[input_port(self._weight.lead)] if is_smoothed else None
        stretch = None if smoothing is None else smoothing.for_weights[:, None]
        grid = self._rounder.grid(self._weight, self._sample, form, stretch)
        missed = grid.residuals(in_blocks(self._sample if stretch is None else self._sample * stretch, form.block))
        missed = missed.reshape(-1, len(self._picks))[: len(self._sample)] * self._counts
        missed = missed if smoothing is None else missed * smoothing.for_input[:, None]
        return float((np.square(missed) * self._curvature.importance(len(self._picks))).sum())

    def _input_error(self, layer: Layer, scheme: Scheme) -> float:
        smoothing, port = self._findings.smoothing(layer, scheme), input_port(layer)
        rows = self._findings.observed[port].sample
        rows = rows[:: -(-len(rows) // _MOST_ROWS)]
        counts = np.square(row_weights(rows)) if layer.kind == "matmul" else np.ones(len(rows))
        rows = (rows if smoothing is None else rows * smoothing.for_input).T
        if scheme.has_one_range:
            scale, zero = activation_grid(*self._findings.span(port, scheme, smoothing), is_symmetric(self._target))
            lowest = np.iinfo(zero.dtype).min - int(zero)
            missed = rows - np.clip(np.rint(rows / scale), lowest, lowest + 255) * scale
        else:
            blocks = in_blocks(rows, scheme.block)
            levels = 127 if scheme.block else 255 / (1 - rows.min() / max(np.abs(rows).max(), 1e-30))
            steps = np.abs(blocks).max(1, keepdims=True) / levels + 1e-30
            missed = (blocks - np.rint(blocks / steps) * steps).reshape(-1, rows.shape[1])[: len(rows)]
        reach = self._reach if smoothing is None else self._reach * smoothing.for_weights**2
        return float(reach @ np.square(missed) @ counts / counts.sum())

    @cached_property
    def _reach(self) -> Array:
        """The sum of the squares of the weights that each input channel meets."""
        lead = self._weight.lead
        grouped = self.columns.reshape(lead.shape[1], -1, lead.groups, lead.shape[0] // lead.groups)
        return np.asarray(np.einsum("itgc,itgc->gi", grouped, grouped).ravel())
