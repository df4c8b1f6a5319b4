"""Rounds each weight to a format, once for all the models that a search tries."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxkit.analysis.weights import Weight
from onnxkit.compress.quantize.compensation import Curvature
from onnxkit.compress.quantize.grids import Grid, WeightFormat, fitted_grid, from_blocks, in_blocks, unsaturated
from onnxkit.compress.quantize.layer_statistics import LayerStatistics
from onnxkit.compress.quantize.smoothing import Smoothing
from onnxkit.compress.statistics.moments import Moments
from onnxkit.compress.statistics.observation import moments_of
from onnxkit.compress.statistics.spool import Spool, Spooled
from onnxkit.graph.tensors import Array

_MANY_SCALES = 1024


@dataclass(frozen=True, eq=False)
class Rounded:
    weight: Weight
    form: WeightFormat
    grid: Grid
    integers: Spooled
    """The signed levels, as [depth, channels]."""
    shift: Array | None
    """What to add to the bias, so that the layer's mean output stays as it was."""


class Rounder:
    def __init__(self, statistics: LayerStatistics) -> None:
        self.statistics, self.spool = statistics, Spool()
        self._curvatures: dict[Weight, Curvature | None] = {}
        self._rounded: dict[tuple[Weight, WeightFormat, bool], Rounded] = {}

    def rounded(self, weight: Weight, form: WeightFormat, smoothing: Smoothing | None = None) -> Rounded:
        key = weight, form, smoothing is None
        if key not in self._rounded:
            self._rounded[key] = self._round(weight, form, smoothing)
        return self._rounded[key]

    def moments(self, weight: Weight) -> Moments | None:
        return moments_of(weight, self.statistics.observed)

    def curvature(self, weight: Weight) -> Curvature | None:
        """None if nothing is known of what the weight multiplies."""
        if weight not in self._curvatures:
            self._curvatures[weight] = self._curvature(weight)
        return self._curvatures[weight]

    def grid(self, weight: Weight, columns: Array, form: WeightFormat, stretch: Array | None) -> Grid:
        """The grid for all of the weight's columns, or for some of them if it has no groups."""
        curvature = self.curvature(weight)
        importance = None if curvature is None else curvature.importance(columns.shape[1])
        if stretch is not None:
            columns = columns * stretch
            importance = None if importance is None else importance / np.where(stretch, stretch, 1) ** 2
        grid = fitted_grid(columns, form, importance, _taps(weight))
        return grid.in_half() if has_many_scales(weight, form.block) else grid

    def _curvature(self, weight: Weight) -> Curvature | None:
        moments = self.moments(weight)
        if moments is None:
            return None
        if not self.statistics.can_be_fitted:
            return Curvature.alone(moments)
        return Curvature.of(moments, self._corrects_bias(weight), weight.is_tied, self.spool)

    def _corrects_bias(self, weight: Weight) -> bool:
        return self.statistics.can_be_fitted and weight.bias_slot is not None

    def _round(self, weight: Weight, form: WeightFormat, smoothing: Smoothing | None) -> Rounded:
        columns, curvature = weight.columns(), self.curvature(weight)
        depth = len(columns)
        stretch = None if smoothing is None else smoothing.for_weights[:, None]
        stretched = columns if stretch is None else columns * stretch
        grid = self.grid(weight, columns, form, stretch)
        if curvature is not None and curvature.factor is not None:
            factors = np.ones((depth, 1), np.float32) if stretch is None else stretch
            levels = curvature.levels(columns, grid, form.block, factors)
        else:
            levels = from_blocks(grid.levels(in_blocks(stretched, form.block)), depth).astype(np.int8)
        if form.is_unsaturating and form.bits == 8:
            levels = unsaturated(levels, _taps(weight))

        blocks, shift = in_blocks(levels, form.block), None
        if self._corrects_bias(weight) and (moments := self.moments(weight)) is not None:
            errors = stretched - from_blocks(blocks * grid.scales, depth)
            if smoothing is not None:
                errors = errors * smoothing.for_input[:, None]
            shift = np.einsum("gk,kgc->gc", moments.mean, errors.reshape(depth, len(moments.mean), -1)).ravel()
        integers = blocks if grid.zeros is None else blocks + grid.zeros.astype(np.int8)
        return Rounded(weight, form, grid, self.spool.put(from_blocks(integers, depth)), shift)


def has_many_scales(weight: Weight, block: int | None) -> bool:
    """Whether they are worth storing in float16. Those of a product's channels stay as integer kernels take them."""
    channels, depth = weight.lead.matrix_shape
    count = channels * math.ceil(depth / (block or depth))
    return count >= _MANY_SCALES and (block is not None or weight.lead.kind == "embedding")


def _taps(weight: Weight) -> int:
    return math.prod(weight.lead.shape[2:]) if weight.lead.kind == "conv" else 1
