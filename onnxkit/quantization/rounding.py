"""Rounds weights and activations to integers. Weights are symmetric, so they need no zero point."""

from __future__ import annotations

import numpy as np

from onnxkit.graph.tensors import Array

_SHRINKS = (1.0, 0.92, 0.84, 0.76)
"""With 16 levels, clipping a few weights pays for finer steps."""
_TINY = np.float32(1e-30)


def in_blocks(weights: Array, block: int | None) -> Array:
    """[channels, blocks, block], padded with zeros."""
    rows = weights.reshape(len(weights), -1)
    if block and rows.shape[1] % block:
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block)))
    return rows.reshape(len(rows), -1, block or rows.shape[1])


def weight_scales(weights: Array, bits: int, block: int | None) -> Array:
    """[channels, blocks, 1]."""
    blocks = in_blocks(weights, block)
    highest, lowest = blocks.max(-1, keepdims=True), blocks.min(-1, keepdims=True)
    if bits == 8:
        return _positive(np.maximum(highest, -lowest) / 127)
    widest = _positive(np.maximum(highest / 7, lowest / -8))
    tried = np.stack([widest * np.float32(shrink) for shrink in _SHRINKS])
    errors = [np.square(levels(blocks, scales, bits) * scales - blocks).sum(-1, keepdims=True) for scales in tried]
    return np.take_along_axis(tried, np.argmin(errors, 0)[None], 0)[0]  # type: ignore[no-any-return]


def unsaturating_scales(weights: Array) -> Array:
    """8-bit scales per channel at which no two neighbouring weights add up to more than 128.

    x86 processors without VNNI add two products of a byte and a weight in 16 bits, which saturate past
    255 * 128. The usual cure is 7-bit weights; bounding the pairs themselves loses half a bit at most on normal
    weights, and nothing where one outlier sets the scale. Kernels read a convolution's channels innermost.
    """
    pairs = in_blocks(np.moveaxis(weights, 1, -1), 2)
    largest = np.maximum(np.abs(pairs[..., 0] + pairs[..., 1]).max(1), np.abs(pairs).max((1, 2)))
    return _positive(largest / 127).reshape(-1, 1, 1)


def levels(blocks: Array, scales: Array, bits: int) -> Array:
    """The integers, still as floats."""
    ratios: Array = blocks / scales
    return np.clip(np.rint(ratios, out=ratios), -(1 << bits - 1), (1 << bits - 1) - 1, out=ratios)


def packed(integers: Array, bits: int) -> Array:
    """Unsigned bytes along the last axis, offset by half the range, with the first of two nibbles low."""
    unsigned = (integers.astype(np.int16) + (1 << bits - 1)).astype(np.uint8)
    return unsigned if bits == 8 else unsigned[..., ::2] | unsigned[..., 1::2] << 4


def activation_grid(low: float, high: float, symmetric: bool) -> tuple[Array, Array]:
    """The scale and zero point that cover the range and hold 0 exactly."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = _positive(np.array(max(high, -low) / 127 if symmetric else (high - low) / 255, np.float32))
    return scale, np.array(0, np.int8) if symmetric else np.array(np.rint(-low / scale), np.uint8)


def _positive(scales: Array) -> Array:
    """Any scale suits a run of zeros. One of its neighbours' size keeps a bias that is rounded with it in range."""
    usable = scales > _TINY
    return np.where(usable, scales, scales.max() if usable.any() else 1).astype(np.float32)
