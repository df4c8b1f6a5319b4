"""What is known of a tensor that is seen as rows of channels, and how that is gathered a feed at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxkit.analysis.layers import Layer
from onnxkit.compress.statistics.spool import Spool, Spooled
from onnxkit.graph.tensors import Array

_PERCENTILE = 99.99
_SAMPLED_ELEMENTS, _FEWEST_SAMPLED_ROWS = 1 << 17, 256
_GRAM_ROWS = 4096, 16384
"""A Gram matrix gets eight rows for each column, within these bounds."""
_ROWS_OF_A_SHALLOW_GRAM, _SHALLOW = 1024, 32
_WIDEST_OF_ALL = 16384
_BUFFERED_ROWS = 2048
_LONGEST_ROW = 4
"""Rows count as at most so many typical ones. A language model's first token can be a thousand times the others."""


@dataclass(frozen=True)
class ReceptiveField:
    """What one output position of a layer reads: a row of a product's input, or a patch of a convolution's."""

    kernel: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    groups: int = 1

    @classmethod
    def of(cls, layer: Layer) -> ReceptiveField:
        kernel = layer.shape[2:]
        ones = (1,) * len(kernel)
        strides, dilations = tuple(layer.setting("strides", ones)), tuple(layer.setting("dilations", ones))
        margins = [0] * len(kernel)
        if layer.setting("auto_pad", "").startswith("SAME"):
            margins = [math.ceil((size - 1) * step / 2) for size, step in zip(kernel, dilations, strict=True)]
        return cls(kernel, strides, dilations, tuple(layer.setting("pads", [*margins, *margins])), layer.groups)

    def patches(self, array: Array, most: int, rng: np.random.Generator) -> Array:
        """Some patches of an array of [batch, channels, ...], as [positions, channels x taps]."""
        rank = len(self.kernel)
        if any(self.pads):
            array = np.pad(array, [(0, 0), (0, 0), *zip(self.pads[:rank], self.pads[rank:], strict=True)])
        if rank:
            spans = [(size - 1) * step + 1 for size, step in zip(self.kernel, self.dilations, strict=True)]
            views = sliding_window_view(array, spans, range(2, 2 + rank))  # type: ignore[call-overload]
            steps = (slice(None, None, step) for step in (*self.strides, *self.dilations))
            array = np.moveaxis(views[:, :, *steps], 1, 1 + rank)
        positions = array.shape[: 1 + rank]
        picks = _picks(math.prod(positions), most, rng)
        return array[np.unravel_index(picks, positions)].reshape(len(picks), -1)


@dataclass(frozen=True)
class Moments:
    """The moments of the patches that a layer reads, for each of its groups."""

    rows: float
    mean: Array
    """The mean, as [groups, depth]."""
    energy: Array
    """The mean square, in the same shape."""
    gram: Spooled | None
    """The blocks on the diagonal of the mean of `x xᵀ`, as [groups x panels, width, width], if they were wanted."""
    panels: int = 1
    """Into how many equal runs the depth is cut. What correlates across two of them is not known."""

    def times(self, factors: Array) -> Moments:
        """The moments once each channel is multiplied by its factor."""
        taps = self.mean.size // len(factors)
        spread = np.repeat(factors, taps).reshape(self.mean.shape).astype(np.float32)
        gram, by_panel = self.gram, self.in_panels(spread)
        scaled_gram = None if gram is None else lambda: gram() * by_panel[:, :, None] * by_panel[:, None]
        return Moments(self.rows, self.mean * spread, self.energy * spread**2, scaled_gram, self.panels)

    def in_panels(self, figures: Array) -> Array:
        """Figures of [groups, depth], with a row for each matrix of `gram`."""
        return figures.reshape(len(figures) * self.panels, -1)

    @staticmethod
    def pooled(parts: Sequence[Moments]) -> Moments:
        if len(parts) == 1:
            return parts[0]
        rows = sum(part.rows for part in parts)
        shares = [np.float32(part.rows / rows) for part in parts]

        def mean(arrays: Iterable[Array]) -> Array:
            return np.asarray(sum(array * share for array, share in zip(arrays, shares, strict=True)))

        grams = [part.gram for part in parts if part.gram is not None]
        gram = (lambda: mean(read() for read in grams)) if len(grams) == len(parts) else None
        means, energies = [part.mean for part in parts], [part.energy for part in parts]
        return Moments(rows, mean(means), mean(energies), gram, parts[0].panels)


@dataclass(frozen=True)
class Observed:
    """A tensor's statistics over all feeds, without the rows that are not finite.

    Padded rows count only for the range, which they share with the others.
    """

    low: Array
    high: Array
    energy: Array
    """The mean square of each channel."""
    sample: Array
    """Some of the rows."""
    rows: Array
    """How many rows each feed has."""
    is_finite: bool = True
    """Whether all rows were finite, padded ones too."""
    moments: Mapping[ReceptiveField, Moments] = field(default_factory=dict)

    @property
    def is_usable(self) -> bool:
        return bool(self.rows.any() and np.isfinite(self.energy).all())

    def times(self, factors: Array) -> Observed:
        """The statistics once each channel is multiplied by its factor."""
        return replace(
            self,
            low=self.low * factors,
            high=self.high * factors,
            energy=self.energy * factors**2,
            sample=self.sample * factors,
            moments={reads: moments.times(factors) for reads, moments in self.moments.items()},
        )

    def range(self, by_percentile: bool) -> tuple[float, float]:
        if by_percentile:
            low, high = np.percentile(self.sample, [100 - _PERCENTILE, _PERCENTILE])
            return float(low), float(high)
        return float(self.low.min()), float(self.high.max())


class Observer:
    """Gathers the statistics of one tensor."""

    def __init__(self, channels: int, fields: Collection[ReceptiveField], feeds: int, widest_gram: int) -> None:
        self._low = np.full(channels, np.inf, np.float32)
        self._high = np.full(channels, -np.inf, np.float32)
        self._squares = np.zeros(channels)
        self._rows = np.zeros(feeds, np.int64)
        self._is_finite = True
        self._sample = [np.zeros((0, channels), np.float32)]
        self._rng = np.random.default_rng(0)
        self._sums = {reads: _MomentSums(reads, channels, feeds, widest_gram) for reads in fields}

    def see(self, feed: int, array: Array, real: Array | None = None) -> None:
        """The array is [batch, channels, ...]. `real` says which rows of a matrix are no padding."""
        array, real = self._finite_part(array.astype(np.float32, copy=False), real)
        if not array.size or (real is not None and not real.any()):
            return
        other_axes = (0, *range(2, array.ndim))
        self._low = np.minimum(self._low, array.min(other_axes))
        self._high = np.maximum(self._high, array.max(other_axes))
        if real is not None:
            array = array[real]

        flat = array.reshape(*array.shape[:2], -1)
        batch, channels, positions = flat.shape
        self._squares += np.einsum("nc,nc->c", array, array) if array.ndim == 2 else np.einsum("ncp,ncp->c", flat, flat)
        self._rows[feed] += batch * positions
        most = math.ceil(max(_FEWEST_SAMPLED_ROWS, _SAMPLED_ELEMENTS // channels) / len(self._rows))
        picked_samples, picked_positions = np.divmod(_picks(batch * positions, most, self._rng), positions)
        self._sample.append(flat[picked_samples, :, picked_positions])
        for sums in self._sums.values():
            sums.see(array, self._rng)

    def result(self, spool: Spool) -> Observed:
        energy = self._squares / max(self._rows.sum(), 1)
        moments = {reads: sums.result(spool) for reads, sums in self._sums.items() if self._rows.any()}
        sample = np.concatenate(self._sample)
        return Observed(self._low, self._high, energy, sample, self._rows, self._is_finite, moments)

    def _finite_part(self, array: Array, real: Array | None) -> tuple[Array, Array | None]:
        """A matrix loses its rows that are not finite. In a feature map such elements become 0."""
        if np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
            return array, real
        self._is_finite = False
        if array.ndim != 2:
            return np.where(np.isfinite(array), array, 0), real
        is_kept = np.isfinite(array).all(1)
        return array[is_kept], None if real is None else real[is_kept]


def row_weights(rows: Array) -> Array:
    """Factors that shorten the rows which are far longer than most."""
    lengths = np.sqrt(np.einsum("rc,rc->r", rows, rows))
    longest = _LONGEST_ROW * (np.median(lengths[lengths > 0]) if lengths.any() else 1)
    return np.asarray(longest / np.maximum(lengths, longest), np.float32)


class _MomentSums:
    def __init__(self, reads: ReceptiveField, channels: int, feeds: int, widest_gram: int) -> None:
        depth = channels // reads.groups * math.prod(reads.kernel)
        self._reads, self._shape = reads, (reads.groups, depth)
        self._has_gram = widest_gram > 0
        self._width = width = _panel_width(depth, widest_gram or depth)
        rows = _ROWS_OF_A_SHALLOW_GRAM if width <= _SHALLOW else int(np.clip(8 * width, *_GRAM_ROWS))
        rows_of_a_feed = math.ceil(rows / feeds)
        self._most_rows = rows_of_a_feed if reads.kernel else 4 * rows_of_a_feed
        self._buffer: list[Array] = []
        self._rows = 0.0
        self._sums, self._squares = np.zeros(self._shape), np.zeros(self._shape)
        self._products: Array | None = None

    def see(self, array: Array, rng: np.random.Generator) -> None:
        self._buffer.append(self._reads.patches(array, self._most_rows, rng))
        if sum(map(len, self._buffer)) >= _BUFFERED_ROWS:
            self._flush()

    def result(self, spool: Spool) -> Moments:
        if self._buffer:
            self._flush()
        gram = None if self._products is None else spool.put(self._products / np.float32(self._rows))
        mean = (self._sums / self._rows).astype(np.float32)
        energy = (self._squares / self._rows).astype(np.float32)
        return Moments(self._rows, mean, energy, gram, self._shape[1] // self._width)

    def _flush(self) -> None:
        """One product of many rows is far quicker than many of a few."""
        rows = np.concatenate(self._buffer)
        self._buffer = []
        weights = np.ones(len(rows), np.float32) if self._reads.kernel else row_weights(rows)
        rows *= weights[:, None]
        self._rows += float(weights @ weights)
        self._sums += (weights @ rows).reshape(self._shape)
        self._squares += np.einsum("rc,rc->c", rows, rows).reshape(self._shape)
        if self._has_gram:
            panels = rows.reshape(len(rows), -1, self._width).swapaxes(0, 1)
            if self._width <= _SHALLOW:
                panels = np.ascontiguousarray(panels)
            products = panels.swapaxes(1, 2) @ panels
            self._products = products if self._products is None else self._products + products


def _panel_width(depth: int, widest: int) -> int:
    """Panels are equal. A depth that divides only into far narrower ones, such as a prime, gets wider ones instead."""
    widths = [width for width in range(1, min(depth, _WIDEST_OF_ALL) + 1) if depth % width == 0]
    fitting = max(width for width in widths if width <= widest)
    return fitting if 4 * fitting > widest else next((width for width in widths if width > widest), fitting)


def _picks(count: int, most: int, rng: np.random.Generator) -> Array:
    return np.arange(count) if count <= most else np.sort(rng.choice(count, most, replace=False))
