"""The levels that numbers are rounded to, and how they are chosen.

Weights come as [depth, channels], since numpy is slow to reduce a short last axis.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxkit.graph.tensors import Array

_SHRINKS = (1.0, 0.94, 0.87, 0.78)
"""With 16 levels, clipping a few weights pays for finer steps."""
_TINY = np.float32(1e-30)
_HALF_RANGE = 2.0**-19, 6e4
"""The range of scales that float16 holds to within 3%."""
_CACHED_ELEMENTS = 1 << 16
_LARGEST_PAIR = 128


@dataclass(frozen=True)
class WeightFormat:
    bits: int
    block: int | None = None
    has_zero_points: bool = False
    has_positive_scales: bool = False
    is_unsaturating: bool = False
    """x86 processors without VNNI add two products of a byte and a weight in 16 bits, which saturate past 255 * 128."""
    is_per_tensor: bool = False


@dataclass(frozen=True)
class Grid:
    bits: int
    scales: Array
    """The scales, as [blocks, 1, channels]."""
    zeros: Array | None = None

    def levels(self, blocks: Array) -> Array:
        """The nearest levels, counted from the zero point, and still as floats."""
        ratios: Array = blocks / self.scales
        lowest = np.float32(-(1 << self.bits - 1)) - (0 if self.zeros is None else self.zeros)
        np.maximum(np.rint(ratios, out=ratios), lowest, out=ratios)
        return np.minimum(ratios, lowest + ((1 << self.bits) - 1), out=ratios)

    def residuals(self, blocks: Array) -> Array:
        values = self.levels(blocks)
        values *= self.scales
        return np.subtract(blocks, values, out=values)

    @property
    def fits_half(self) -> bool:
        sizes = np.abs(self.scales)
        return bool(_HALF_RANGE[0] <= sizes.min() and sizes.max() <= _HALF_RANGE[1])

    def in_half(self) -> Grid:
        """The nearest grid whose scales float16 holds exactly, if it holds them at all."""
        return replace(self, scales=self.scales.astype(np.float16).astype(np.float32)) if self.fits_half else self


def in_blocks(columns: Array, block: int | None) -> Array:
    """The columns as [blocks, block, channels], padded with zeros."""
    if block and len(columns) % block:
        columns = np.pad(columns, ((0, -len(columns) % block), (0, 0)))
    return columns.reshape(-1, block or len(columns), columns.shape[1])


def from_blocks(blocks: Array, depth: int) -> Array:
    """The columns that `in_blocks` was given, without its padding."""
    return blocks.reshape(-1, blocks.shape[2])[:depth]


def fitted_grid(columns: Array, form: WeightFormat, importance: Array | None = None, taps: int = 1) -> Grid:
    """`importance` weighs each squared error, and broadcasts against the columns."""
    blocks = in_blocks(columns, form.block)
    if form.bits == 4:
        return _searched(blocks, form, None if importance is None else in_blocks(importance, form.block))
    largest = np.maximum(blocks.max(1, keepdims=True), -blocks.min(1, keepdims=True))
    if form.is_unsaturating:  # the usual cure is 7-bit weights; this loses half a bit at most
        largest = np.maximum(largest, np.abs(_pairs(columns, taps).sum(1)).max(0))
    if form.is_per_tensor:
        largest = np.full_like(largest, largest.max())
    return Grid(8, _usable(largest / 127))


def _searched(blocks: Array, form: WeightFormat, importance: Array | None) -> Grid:
    """The 4-bit grid with the least error, among a few that clip more and more."""
    low, high = np.minimum(blocks.min(1, keepdims=True), 0), np.maximum(blocks.max(1, keepdims=True), 0)
    if form.has_zero_points:
        widest = _usable((high - low) / 15)
    else:  # the levels run from -8 to 7, so a negative scale gives the longer side to a positive extreme
        is_flipped = (high > -low) & (not form.has_positive_scales)
        short, long = np.where(is_flipped, -low, high), np.where(is_flipped, high, -low)
        widest = _usable(np.maximum(short / 7, long / 8)) * np.where(is_flipped, np.float32(-1), np.float32(1))
    scales = np.stack([widest * np.float32(shrink) for shrink in _SHRINKS])
    zeros = np.clip(np.rint(-0.5 - (low + high) / 2 / scales), -8, 7) if form.has_zero_points else None
    errors = np.empty_like(scales)
    weights = None if importance is None else np.broadcast_to(importance, blocks.shape)
    for part in _tiles(blocks.shape):
        tile = np.ascontiguousarray(blocks[part])
        for index in range(len(scales)):
            residuals = Grid(4, scales[index][part], None if zeros is None else zeros[index][part]).residuals(tile)
            weighted = residuals if weights is None else residuals * weights[part]
            errors[index][part] = np.einsum("bkc,bkc->bc", residuals, weighted)[:, None]
    best = errors.argmin(0)[None]
    best_zeros = None if zeros is None else np.take_along_axis(zeros, best, 0)[0]
    return Grid(4, np.take_along_axis(scales, best, 0)[0], best_zeros)


def _tiles(shape: tuple[int, ...]) -> Iterator[tuple[slice, slice, slice]]:
    """Parts of the blocks, each of which stays in the processor's cache while every scale is tried on it."""
    width = min(shape[2], max(64, _CACHED_ELEMENTS // shape[1]))
    count = max(1, _CACHED_ELEMENTS // (shape[1] * width))
    for start in range(0, shape[0], count):
        yield from (np.s_[start : start + count, :, left : left + width] for left in range(0, shape[2], width))


def _pairs(columns: Array, taps: int) -> Array:
    """The pairs of weights that a kernel multiplies at once. It reads a convolution's channels innermost."""
    return in_blocks(columns.reshape(-1, taps, columns.shape[1]).swapaxes(0, 1).reshape(columns.shape), 2)


def unsaturated(integers: Array, taps: int) -> Array:
    """The integers with each pair's sum clipped: compensation can push it past what its scale was chosen for."""
    pairs = _pairs(integers, taps).astype(np.int16)
    sums = pairs.sum(1, dtype=np.int16)
    pairs[:, 0] -= sums - np.clip(sums, -_LARGEST_PAIR, _LARGEST_PAIR)
    by_tap = from_blocks(pairs, len(integers)).reshape(taps, -1, integers.shape[1])
    return by_tap.swapaxes(0, 1).reshape(integers.shape).astype(np.int8)


def packed(integers: Array, bits: int) -> Array:
    """Unsigned bytes along the first axis, offset by half the range, with the first of two nibbles low."""
    unsigned = integers.astype(np.int8, copy=False).view(np.uint8) + np.uint8(1 << bits - 1)
    if bits == 8:
        return unsigned
    pairs = in_blocks(unsigned, 2)
    return np.asarray(pairs[:, 0] | pairs[:, 1] << 4)


def activation_grid(low: float, high: float, symmetric: bool = False, bits: int = 8) -> tuple[Array, Array]:
    """The scale and zero point that cover the range and hold 0 exactly."""
    low, high, steps = min(low, 0.0), max(high, 0.0), (1 << bits) - 1
    if symmetric:
        return _usable(np.array(max(high, -low) / (steps // 2), np.float32)), np.array(0, f"int{bits}")
    scale = _usable(np.array((high - low) / steps, np.float32))
    return scale, np.array(np.rint(-low / scale), f"uint{bits}")


def _usable(scales: Array) -> Array:
    """Any scale suits a run of zeros. One of its neighbours' size keeps a bias that is rounded with it in range."""
    usable = scales > _TINY
    return np.where(usable, scales, scales.max() if usable.any() else 1).astype(np.float32)
