"""Rounds a layer's weights one input channel after another, and lets the later ones make up for the earlier.

This is GPTQ (Frantar et al., 2022), in the form that needs no inverse (LDLQ: Chee et al., 2023). With the Gram matrix
of the input as `U D Uᵀ`, the layer's squared error is the sum of each channel's own rounding error times its `D`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxkit.compress.quantize.grids import Grid
from onnxkit.compress.statistics.moments import Moments
from onnxkit.compress.statistics.spool import Spool, Spooled
from onnxkit.graph.tensors import Array

_LEAST_SHRINKAGE = 0.01
_DRIFT = 0.01
"""The share of the mean's square that still counts after a bias has been corrected, since means move with the data."""
_ROWS_AT_ONCE, _CHANNELS_AT_ONCE, _CHOLESKY_BLOCK = 32, 4096, 128


@dataclass(frozen=True)
class Curvature:
    """How a layer's squared error grows with those of its weights."""

    pivots: Array
    """`D`, as [groups, depth], in the weights' own order."""
    order: Array | None = None
    """The rows of the depth in each panel of each group, the most important first."""
    factor: Spooled | None = None
    """`Uᵀ`, in that order. None if each weight is to be rounded alone."""

    @classmethod
    def alone(cls, moments: Moments) -> Curvature:
        """The curvature for rounding each weight without regard to the others."""
        return cls(moments.energy + _floor(moments.energy))

    @classmethod
    def of(cls, moments: Moments, is_centred: bool, is_table: bool, spool: Spool) -> Curvature:
        """Few rows show correlations that are not there, so these are shrunk.

        `is_centred` says that a bias makes up for the mean error, and `is_table` that the weight is also looked up.
        """
        shrinkage = max(moments.mean.shape[1] / moments.panels / 4 / moments.rows, _LEAST_SHRINKAGE)
        while moments.gram is not None and shrinkage < 1:
            try:
                return cls._shrunk_by(shrinkage, moments, is_centred, is_table, spool)
            except np.linalg.LinAlgError:  # the roundings of channels that hardly vary have added up
                shrinkage *= 4
        return cls.alone(moments)

    @classmethod
    def _shrunk_by(
        cls, shrinkage: float, moments: Moments, is_centred: bool, is_table: bool, spool: Spool
    ) -> Curvature:
        assert moments.gram is not None
        energy = moments.energy.astype(np.float64)
        if is_centred:
            energy -= (1 - _DRIFT) * moments.mean.astype(np.float64) ** 2
        diagonal = np.maximum(energy, 0)
        diagonal += _floor(diagonal) + (np.median(diagonal) if is_table else 0)
        diagonal = moments.in_panels(diagonal)
        reverse = np.argsort(diagonal, 1, kind="stable")
        # As correlations, in that order, the matrix is tame enough for float32.
        spread = np.sqrt(np.take_along_axis(diagonal, reverse, 1)).astype(np.float32)
        panels = zip(moments.gram(), reverse, strict=True)
        gram = np.stack([matrix.take(order, 0).take(order, 1) for matrix, order in panels])
        if is_centred:
            mean = np.take_along_axis(moments.in_panels(moments.mean), reverse, 1)
            gram -= np.float32(1 - _DRIFT) * mean[:, :, None] * mean[:, None]
        gram *= np.float32(1 - shrinkage) / spread[:, :, None]
        gram /= spread[:, None]
        np.einsum("gkk->gk", gram)[:] = 1
        factor = _cholesky_in_place(gram)
        factor *= spread[:, None]
        roots = np.einsum("gkk->gk", factor).copy()
        factor /= roots[:, :, None]
        pivots = np.empty(diagonal.shape, np.float32)
        np.put_along_axis(pivots, reverse, roots**2, 1)
        starts = np.arange(len(reverse))[:, None] % moments.panels * reverse.shape[1]
        return cls(pivots.reshape(energy.shape), starts + reverse[:, ::-1], spool.put(factor[:, ::-1, ::-1]))

    def importance(self, channels: int) -> Array:
        """The pivots, arranged to broadcast against [depth, channels]."""
        groups = len(self.pivots)
        return np.repeat(self.pivots.T, channels // groups if groups > 1 else 1, 1)

    def cost(self, errors: Array) -> float:
        """The layer's squared error under these errors in the weights, if nothing makes up for them."""
        if self.factor is None or self.order is None:
            return float((np.square(errors) * self.importance(errors.shape[1])).sum())
        residuals = self.factor() @ self._by_group(errors)[self.order, self._groups]
        return float((np.square(residuals).sum(2) * self.pivots[self._groups, self.order]).sum())

    def levels(self, columns: Array, grid: Grid, block: int | None, stretch: Array) -> Array:
        """The levels of `columns * stretch`, counted from the zero point. A stretch of 0 leaves its row out."""
        assert self.factor is not None and self.order is not None
        factor, found = self.factor(), np.empty(columns.shape, np.int8)
        shrink = np.divide(1, stretch, out=np.zeros_like(stretch), where=stretch != 0)
        lowest = np.float32(-(1 << grid.bits - 1)) - (np.zeros_like(grid.scales) if grid.zeros is None else grid.zeros)
        weights, levels, scales, lowest = map(self._by_group, (columns, found, grid.scales, lowest))
        for left in range(0, weights.shape[2], _CHANNELS_AT_ONCE):
            channels = np.s_[left : left + _CHANNELS_AT_ONCE]
            errors = weights[self.order, self._groups, channels] * (stretch != 0)[self.order]
            for start in range(0, errors.shape[1], _ROWS_AT_ONCE):
                rows = self.order[:, start : start + _ROWS_AT_ONCE]
                own_block = rows // (block or len(columns)), self._groups, channels
                steps = scales[own_block]
                inverses = stretch[rows] / steps
                steps *= shrink[rows]
                rounded = _one_by_one(factor, errors, start, inverses, steps, lowest[own_block], grid.bits)
                levels[rows, self._groups, channels] = rounded
        return found

    def _by_group(self, columns: Array) -> Array:
        """As [rows, groups, channels of a group]."""
        return columns.reshape(len(columns), len(self.pivots), -1)

    @cached_property
    def _groups(self) -> Array:
        """The group of each panel, arranged to broadcast against `order`."""
        assert self.order is not None
        return np.arange(len(self.order))[:, None] * len(self.pivots) // len(self.order)


def _cholesky_in_place(matrices: Array) -> Array:
    """The upper factors. numpy's own works in float64 on copies, and takes several times as long."""
    for start in range(0, matrices.shape[1], _CHOLESKY_BLOCK):
        end = start + _CHOLESKY_BLOCK
        rows, above = matrices[:, start:end], matrices[:, :start]
        rows[:, :, start:] -= above[:, :, start:end].swapaxes(1, 2) @ above[:, :, start:]
        lower = np.linalg.cholesky(rows[:, :, start:end])
        if end < matrices.shape[1]:
            rows[:, :, end:] = np.linalg.inv(lower) @ rows[:, :, end:]
        rows[:, :, :start], rows[:, :, start:end] = 0, lower.swapaxes(1, 2)
    return matrices


def _one_by_one(
    factor: Array, errors: Array, start: int, inverses: Array, steps: Array, lowest: Array, bits: int
) -> Array:
    """The levels of some rows from `start` on. `errors` holds a row's weights until it is rounded."""
    rows = np.s_[:, start : start + steps.shape[1]]
    own, among_them, highest = errors[rows], factor[rows][:, :, start:], lowest + ((1 << bits) - 1)
    levels: Array = own + factor[rows][:, :, :start] @ errors[:, :start]
    for row in range(levels.shape[1]):
        aim = levels[:, row]
        aim += (among_them[:, row, None, :row] @ own[:, :row])[:, 0]
        aim *= inverses[:, row]
        np.maximum(np.rint(aim, out=aim), lowest[:, row], out=aim)
        own[:, row] -= np.minimum(aim, highest[:, row], out=aim) * steps[:, row]
    return levels


def _floor(energy: Array) -> Array:
    """A channel that was quiet during calibration may not stay so."""
    return np.asarray(0.01 * np.median(energy) + 1e-5 * energy.mean(1, keepdims=True) + 1e-30, energy.dtype)
