"""What is known of a tensor that is seen as rows of channels, and how that is gathered a feed at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxkit.analysis.layers import Layer
from onnxkit.compress.statistics.spool import Spool, Spooled
from onnxkit.graph.tensors import Array

_PERCENTILE = 99.99
_SAMPLED_ELEMENTS, _FEWEST_SAMPLED_ROWS = 1 << 17, 256
_GRAM_ROWS = 4096, 16384
"""Within these bounds, eight for each column."""
_WIDEST_GRAM = 16384
_BUFFERED_ROWS = 2048
_LONGEST_ROW = 4
"""In typical rows. A language model's first token can be a thousand times the others, and is no more important."""


@dataclass(frozen=True)
class Window:
    """What one output position of a layer reads: a row of a product's input, or a patch of a convolution's."""

    kernel: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    groups: int = 1

    @classmethod
    def of(cls, layer: Layer) -> Window:
        ones = (1,) * len(kernel := layer.shape[2:])
        strides, dilations = (tuple(layer.setting(name, ones)) for name in ("strides", "dilations"))
        is_same = layer.setting("auto_pad", "").startswith("SAME")
        halves = [-(-(size - 1) * step // 2) * is_same for size, step in zip(kernel, dilations, strict=True)]
        return cls(kernel, strides, dilations, tuple(layer.setting("pads", halves * 2)), layer.groups)

    def patches(self, array: Array, most: int, rng: np.random.Generator) -> Array:
        """From [batch, channels, ...], as [positions, channels x taps]."""
        rank = len(self.kernel)
        if any(self.pads):
            array = np.pad(array, [(0, 0), (0, 0), *zip(self.pads[:rank], self.pads[rank:], strict=True)])
        if rank:
            spans = [(size - 1) * step + 1 for size, step in zip(self.kernel, self.dilations, strict=True)]
            views = sliding_window_view(array, spans, range(2, 2 + rank))  # type: ignore[call-overload]
            steps = (slice(None, None, step) for step in (*self.strides, *self.dilations))
            array = np.moveaxis(views[:, :, *steps], 1, 1 + rank)
        picks = _picks(math.prod(array.shape[: 1 + rank]), most, rng)
        return array[np.unravel_index(picks, array.shape[: 1 + rank])].reshape(len(picks), -1)


@dataclass(frozen=True)
class Moments:
    """Of the windows that a layer reads, for each of its groups."""

    rows: float
    mean: Array
    """[groups, depth]."""
    energy: Array
    """The mean square."""
    gram: Spooled | None
    """The mean of `x xᵀ`, as [groups, depth, depth]. None for a layer that is too deep."""

    def times(self, factors: Array) -> Moments:
        """With one factor for each channel."""
        each = np.repeat(factors, self.mean.size // len(factors)).reshape(self.mean.shape).astype(np.float32)
        gram = self.gram
        scaled = None if gram is None else lambda: gram() * each[:, :, None] * each[:, None]
        return Moments(self.rows, self.mean * each, self.energy * each**2, scaled)

    @staticmethod
    def pooled(parts: Sequence[Moments]) -> Moments:
        if len(parts) == 1:
            return parts[0]
        rows, grams = sum(it.rows for it in parts), [it.gram for it in parts if it.gram is not None]

        def mean(arrays: Any) -> Array:
            return np.asarray(sum(array * np.float32(it.rows / rows) for array, it in zip(arrays, parts, strict=True)))

        gram = (lambda: mean(read() for read in grams)) if len(grams) == len(parts) else None
        return Moments(rows, mean(it.mean for it in parts), mean(it.energy for it in parts), gram)


@dataclass(frozen=True)
class Observed:
    """Over all feeds, without the rows that are not finite. Padded rows count only for the range, which they share."""

    low: Array
    high: Array
    energy: Array
    """The mean square of each channel."""
    sample: Array
    """Some of the rows."""
    rows: Array
    """How many each feed has."""
    is_finite: bool = True
    """Whether all rows were, padded ones too."""
    moments: Mapping[Window, Moments] = field(default_factory=dict)

    @property
    def is_usable(self) -> bool:
        return bool(self.rows.any() and np.isfinite(self.energy).all())

    def times(self, factors: Array) -> Observed:
        scaled = replace(self, low=self.low * factors, high=self.high * factors, sample=self.sample * factors)
        moments = {window: it.times(factors) for window, it in self.moments.items()}
        return replace(scaled, energy=self.energy * factors**2, moments=moments)

    def range(self, by_percentile: bool) -> tuple[float, float]:
        if by_percentile:
            low, high = np.percentile(self.sample, [100 - _PERCENTILE, _PERCENTILE])
            return float(low), float(high)
        return float(self.low.min()), float(self.high.max())


class Observer:
    def __init__(self, channels: int, windows: Collection[Window], feeds: int) -> None:
        self._low, self._high = (np.full(channels, it, np.float32) for it in (np.inf, -np.inf))
        self._squares, self._rows, self._is_finite = np.zeros(channels), np.zeros(feeds, np.int64), True
        self._sample, self._rng = [np.zeros((0, channels), np.float32)], np.random.default_rng(0)
        self._grams = {window: _Gram(window, channels, feeds) for window in windows}

    def see(self, feed: int, array: Array, real: Array | None = None) -> None:
        """The array is [batch, channels, ...]. `real` says which rows of a matrix are no padding."""
        array = array.astype(np.float32, copy=False)
        is_finite = bool(np.isfinite([array.min(initial=0), array.max(initial=0)]).all())
        self._is_finite &= is_finite
        if not is_finite and array.ndim == 2:
            array, real = array[kept := np.isfinite(array).all(1)], None if real is None else real[kept]
        elif not is_finite:
            array = np.where(np.isfinite(array), array, 0)
        if not array.size or not (real is None or real.any()):
            return
        others = (0, *range(2, array.ndim))
        self._low, self._high = np.minimum(self._low, array.min(others)), np.maximum(self._high, array.max(others))
        array = array if real is None else array[real]
        flat = array.reshape(*array.shape[:2], -1)
        self._squares += np.einsum("nc,nc->c", array, array) if array.ndim == 2 else np.einsum("ncp,ncp->c", flat, flat)
        self._rows[feed] += (count := len(flat) * flat.shape[2])
        most = -(-max(_FEWEST_SAMPLED_ROWS, _SAMPLED_ELEMENTS // flat.shape[1]) // len(self._rows))
        samples, positions = np.divmod(_picks(count, most, self._rng), flat.shape[2])
        self._sample.append(flat[samples, :, positions])
        for gram in self._grams.values():
            gram.see(array, self._rng)

    def result(self, spool: Spool) -> Observed:
        energy, sample = self._squares / max(self._rows.sum(), 1), np.concatenate(self._sample)
        moments = {window: gram.result(spool) for window, gram in self._grams.items() if self._rows.any()}
        return Observed(self._low, self._high, energy, sample, self._rows, self._is_finite, moments)


def row_weights(rows: Array) -> Array:
    """Factors that shorten the rows which are far longer than most."""
    lengths = np.sqrt(np.einsum("rc,rc->r", rows, rows))
    longest = _LONGEST_ROW * (np.median(lengths[lengths > 0]) if lengths.any() else 1)
    return np.asarray(longest / np.maximum(lengths, longest), np.float32)


class _Gram:
    def __init__(self, window: Window, channels: int, feeds: int) -> None:
        self._window, self._shape = window, (window.groups, channels // window.groups * math.prod(window.kernel))
        self._most = -(-int(np.clip(8 * self._shape[1], *_GRAM_ROWS)) // feeds) * (1 if window.kernel else 4)
        self._rows, self._buffer = 0.0, list[Array]()
        self._sums, self._squares = np.zeros(self._shape), np.zeros(self._shape)
        self._products: Array | None = None

    def see(self, array: Array, rng: np.random.Generator) -> None:
        self._buffer.append(self._window.patches(array, self._most, rng))
        if sum(map(len, self._buffer)) >= _BUFFERED_ROWS:
            self._flush()

    def _flush(self) -> None:
        """One product of many rows is far quicker than many of a few."""
        rows, self._buffer = np.concatenate(self._buffer), []
        weights = np.ones(len(rows), np.float32) if self._window.kernel else row_weights(rows)
        rows *= weights[:, None]
        self._rows += float(weights @ weights)
        self._sums += (weights @ rows).reshape(self._shape)
        self._squares += np.einsum("rc,rc->c", rows, rows).reshape(self._shape)
        if self._shape[1] <= _WIDEST_GRAM:
            grouped = np.ascontiguousarray(rows.reshape(len(rows), *self._shape).swapaxes(0, 1))
            products = grouped.swapaxes(1, 2) @ grouped
            self._products = products if self._products is None else self._products + products

    def result(self, spool: Spool) -> Moments:
        if self._buffer:
            self._flush()
        gram = None if self._products is None else spool.put(self._products / np.float32(self._rows))
        mean, energy = ((it / self._rows).astype(np.float32) for it in (self._sums, self._squares))
        return Moments(self._rows, mean, energy, gram)


def _picks(count: int, most: int, rng: np.random.Generator) -> Array:
    return np.arange(count) if count <= most else np.sort(rng.choice(count, most, replace=False))
