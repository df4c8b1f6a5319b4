"""Rounds weights and activations to integers. Weights are symmetric, so they need no zero point."""

from __future__ import annotations

import numpy as np

from onnxkit.graph.tensors import Array

_SHRINKS = (1.0, 0.94, 0.86, 0.76)
"""With 16 levels, clipping a few weights pays for finer steps."""
_TINY = np.float32(1e-30)


def in_blocks(weights: Array, block: int | None) -> Array:
    """[channels, blocks, block], padded with zeros."""
    rows = weights.reshape(len(weights), -1)
    if block and rows.shape[1] % block:
        rows = np.pad(rows, ((0, 0), (0, -rows.shape[1] % block)))
    return rows.reshape(len(rows), -1, block or rows.shape[1])


def byte_scales(weights: Array, block: int | None) -> Array:
    """[channels, blocks, 1]."""
    return _positive(np.abs(in_blocks(weights, block)).max(-1, keepdims=True) / 127)


def nibble_scales(weights: Array, block: int | None, energy: Array | None, may_be_negative: bool) -> Array:
    """The scales with the least squared error, where each weight counts by the `energy` of its input channel.

    The levels run from -8 to 7, so a negative scale gives the longer side to a block whose extreme is positive.
    """
    blocks = in_blocks(weights, block)
    highest, lowest = blocks.max(-1, keepdims=True), blocks.min(-1, keepdims=True)
    signs = np.where(may_be_negative & (highest > -lowest), np.float32(-1), np.float32(1))
    short, long = np.where(signs < 0, -lowest, highest), np.where(signs < 0, highest, -lowest)
    tried = np.stack([signs * _positive(np.maximum(short / 7, long / 8)) * np.float32(it) for it in _SHRINKS])
    counts = 1 if energy is None else in_blocks((energy + np.median(energy))[None], block)
    errors = [
        (np.square(levels(blocks, scales, 4) * scales - blocks) * counts).sum(-1, keepdims=True) for scales in tried
    ]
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
