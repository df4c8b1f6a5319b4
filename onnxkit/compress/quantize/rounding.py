"""Rounds each weight to a format, once for all the models that a search tries."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxkit.analysis.weights import Weight
from onnxkit.compress.quantize.compensation import Curvature
from onnxkit.compress.quantize.findings import Findings
from onnxkit.compress.quantize.grids import Format, Grid, fitted_grid, in_blocks, unsaturated
from onnxkit.compress.quantize.smoothing import Smoothing
from onnxkit.compress.statistics.moments import Moments
from onnxkit.compress.statistics.observation import moments_of
from onnxkit.compress.statistics.spool import Spool, Spooled
from onnxkit.graph.tensors import Array


@dataclass(frozen=True, eq=False)
class Rounded:
    weight: Weight
    form: Format
    grid: Grid
    integers: Spooled
    """Signed, as [depth, channels]."""
    shift: Array | None
    """For the bias, so that the layer's mean output stays as it was."""


class Rounder:
    def __init__(self, findings: Findings) -> None:
        self.findings, self.spool = findings, Spool()
        self._curvatures: dict[Weight, Curvature | None] = {}
        self._rounded: dict[tuple[Weight, Format, bool], Rounded] = {}

    def rounded(self, weight: Weight, form: Format, smoothing: Smoothing | None = None) -> Rounded:
        if (key := (weight, form, smoothing is None)) not in self._rounded:
            self._rounded[key] = self._round(weight, form, smoothing)
        return self._rounded[key]

    def moments(self, weight: Weight) -> Moments | None:
        return moments_of(weight, self.findings.observed)

    def curvature(self, weight: Weight) -> Curvature | None:
        """None if nothing is known of what it multiplies."""
        if weight not in self._curvatures:
            if (moments := self.moments(weight)) is None or not self.findings.can_be_fitted:
                self._curvatures[weight] = None if moments is None else Curvature.alone(moments)
            else:
                self._curvatures[weight] = Curvature.of(
                    moments, self._corrects_bias(weight), weight.is_tied, self.spool
                )
        return self._curvatures[weight]

    def grid(self, weight: Weight, columns: Array, form: Format, stretch: Array | None) -> Grid:
        """For all of the weight's columns, or for some if it has no groups."""
        importance = None if (curvature := self.curvature(weight)) is None else curvature.importance(columns.shape[1])
        if stretch is not None:
            columns = columns * stretch
            importance = None if importance is None else importance / np.where(stretch, stretch, 1) ** 2
        return fitted_grid(columns, form, importance, _taps(weight))

    def _corrects_bias(self, weight: Weight) -> bool:
        return self.findings.can_be_fitted and weight.bias_slot is not None

    def _round(self, weight: Weight, form: Format, smoothing: Smoothing | None) -> Rounded:
        columns, curvature = weight.columns(), self.curvature(weight)
        stretch = None if smoothing is None else smoothing.for_weights[:, None]
        grid = self.grid(weight, columns, form, stretch)
        if curvature is not None and curvature.factor is not None:
            stretches = np.ones((len(columns), 1), np.float32) if stretch is None else stretch
            levels = curvature.levels(columns, grid, form.block, stretches)
        else:
            levels = grid.levels(in_blocks(columns if stretch is None else columns * stretch, form.block))
            levels = levels.reshape(-1, columns.shape[1])[: len(columns)].astype(np.int8)
        levels = unsaturated(levels, _taps(weight)) if form.is_unsaturating and form.bits == 8 else levels
        blocks, shift = in_blocks(levels, form.block), None
        if self._corrects_bias(weight) and (moments := self.moments(weight)) is not None:
            values = (blocks * grid.scales).reshape(-1, columns.shape[1])[: len(columns)]
            errors = (
                columns - values if smoothing is None else (columns * stretch - values) * smoothing.for_input[:, None]
            )
            shift = np.einsum("gk,kgc->gc", moments.mean, errors.reshape(len(errors), len(moments.mean), -1)).ravel()
        integers = blocks if grid.zeros is None else blocks + grid.zeros.astype(np.int8)
        return Rounded(
            weight, form, grid, self.spool.put(integers.reshape(-1, columns.shape[1])[: len(columns)]), shift
        )


def _taps(weight: Weight) -> int:
    return math.prod(weight.lead.shape[2:]) if weight.lead.kind == "conv" else 1
