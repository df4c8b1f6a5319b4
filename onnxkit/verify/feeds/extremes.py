"""Feeds of other kinds than noise at small sizes: images, an empty cache, and a long sequence."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed, Outputs, Session
from onnxkit.graph.tensors import Array
from onnxkit.shapes import dims
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Atom, symbols
from onnxkit.verify.feeds.maker import FeedMaker, if_it_runs

FeedRun = tuple[Feed, Outputs]

_PIXEL_RANGES = ((-2.0, 2.5), (0.0, 1.0), (0.0, 255.0))
_SMALLEST_IMAGE = 16
_NO_MOVEMENT, _ENOUGH_MOVEMENT, _BETTER_BY, _BLOWN_UP = 0.01, 0.25, 2, 10
_ACCUMULATING = ("CumSum", "ReduceSum", "RNN", "GRU", "LSTM", "Scan")
_LONG = (16384, 2048, 256)


def with_extremes(maker: FeedMaker, session: Session, on_noise: Sequence[FeedRun]) -> list[FeedRun]:
    """The runs on noise, and further ones on a picture and at extreme lengths where the model calls for those."""
    # Some outputs respond only to a picture, so that gets the batch with the most rows.
    with_most_rows = max(on_noise, key=lambda run: max(map(len, _images_in(run[0]).values()), default=0))
    return [*on_noise, *_on_a_picture(maker, session, with_most_rows), *_at_extreme_lengths(maker, session)]


def _at_extreme_lengths(maker: FeedMaker, session: Session) -> Iterator[FeedRun]:
    if maker.sizes.cache_lengths:
        empty = dict.fromkeys(maker.sizes.cache_lengths, 0)
        yield from if_it_runs(session, islice(maker.at_sizes(1, empty), 2))
    if accumulated := _accumulated_lengths(maker):
        affordable = filter(maker.sizes.is_affordable, (dict.fromkeys(accumulated, length) for length in _LONG))
        feeds = (feed for sizes in affordable for feed in islice(maker.at_sizes(0, sizes), 2))
        yield from if_it_runs(session, feeds)


def _on_a_picture(maker: FeedMaker, session: Session, on_noise: FeedRun) -> list[FeedRun]:
    """A run in the range that moves the outputs most. Any model responds to excess, so one that blows them up loses."""
    feed, noise_outputs = on_noise
    images = _images_in(feed)
    if not images or maker.sizes.cache_lengths:
        return []
    pictures = {name: _picture(image) for name, image in images.items()}
    best: list[FeedRun] = []
    most_moved = 0.0
    for low, high in _PIXEL_RANGES:
        pixels = {name: _in_range(pictures[name], low, high, image.dtype) for name, image in images.items()}
        for picture_feed, outputs in if_it_runs(session, iter([{**feed, **pixels}])):
            moved = max((_movement(noise_outputs[name], output) for name, output in outputs.items()), default=0.0)
            is_excess = most_moved > _NO_MOVEMENT and _peak(outputs) > _BLOWN_UP * _peak(noise_outputs)
            if moved > _BETTER_BY * most_moved and not is_excess:
                best, most_moved = [(picture_feed, outputs)], moved
        if most_moved >= _ENOUGH_MOVEMENT:
            break
    return best


def _images_in(feed: Feed) -> dict[str, Array]:
    return {name: data for name, data in feed.items() if _channel_axis(data) is not None}


def _channel_axis(data: object) -> int | None:
    """The axis of the colours, if the data looks like a batch of images."""
    if not isinstance(data, np.ndarray) or data.ndim != 4 or not (data.dtype.kind == "f" or data.dtype == np.uint8):
        return None
    for axis in (1, 3):
        if data.shape[axis] in (1, 3, 4) and min(np.delete(data.shape, [0, axis])) >= _SMALLEST_IMAGE:
            return axis
    return None


def _in_range(picture: Array, low: float, high: float, dtype: np.dtype[Any]) -> Array:
    scaled = picture * (high - low) + low if dtype.kind == "f" else picture * 255
    return scaled.astype(dtype)


def _picture(like: Array) -> Array:
    """Pixels from 0 to 1: soft shading, a few flat shapes, and rows of dark strokes on a light ground, as text has."""
    axis, rng = _channel_axis(like) or 1, np.random.default_rng(0)
    batch, channels, height, width = np.moveaxis(like, axis, 1).shape
    y, x = np.ogrid[:height, :width]
    waves = rng.uniform(1, 6, (3, batch, channels, 1, 1))
    picture = 0.5 + 0.3 * np.sin(waves[0] * y / height + waves[1] * x / width + waves[2])
    for _ in range(6):
        row, column = rng.uniform(0, height), rng.uniform(0, width)
        radius = rng.uniform(0.08, 0.25) * min(height, width)
        picture = np.where(np.hypot(y - row, x - column) < radius, rng.uniform(0, 1, (batch, channels, 1, 1)), picture)
    is_label = (y >= height // 2) & (y < height // 2 + 24)
    strokes = rng.random((height // 3 + 1, width // 2 + 1)) < 0.45
    is_ink = strokes[y // 3, x // 2] & (y >= height // 2 + 6) & (y < height // 2 + 18) & (x % 10 < 8)
    picture = np.where(is_label, np.where(is_ink, 0.05, 0.95), picture) + rng.normal(0, 0.01, picture.shape)
    return np.ascontiguousarray(np.moveaxis(picture.clip(0, 1), 1, axis))


def _peak(outputs: Outputs) -> float:
    floats = (output for output in outputs.values() if isinstance(output, np.ndarray) and output.dtype.kind == "f")
    return max((float(np.abs(array).max(initial=1)) for array in floats), default=1.0)


def _movement(before: object, after: object) -> float:
    """How far an output has moved, from 0 to 1."""
    if not isinstance(before, np.ndarray) or not isinstance(after, np.ndarray) or after.dtype.kind not in "biuf":
        return 0.0
    if before.shape != after.shape:
        return float(after.size > before.size)
    one, other = before.astype(np.float64), after.astype(np.float64)
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.linalg.norm(one - other) / (np.linalg.norm(one) + np.linalg.norm(other) + 1e-3)))


def _accumulated_lengths(maker: FeedMaker) -> list[Atom]:
    """The inputs' lengths along which floats are summed, or a state is carried."""
    facts, accumulated = maker.facts, set[Atom]()
    for node in facts.root:
        if node.op_type not in _ACCUMULATING or not node.inputs:
            continue
        data = node.inputs[-1 if node.op_type == "Scan" else 0]
        if data is None or (dtype := facts[data].dtype) is None or not dtype.is_floating_point():
            continue
        shape = facts[data].shape or ()
        for axis in _accumulated_axes(facts, node, len(shape)):
            accumulated.update(atom for size in shape[axis:][:1] for atom in symbols(size))
    own = maker.sizes.symbols
    if accumulated <= set(own):
        return [symbol for symbol in own if symbol in accumulated]
    # A length that depends on the data may follow any of the inputs' lengths.
    return [symbol for symbol in own if facts.origins[symbol][1] or symbol in accumulated]


def _accumulated_axes(facts: Facts, node: ir.Node, rank: int) -> list[int]:
    if node.op_type not in ("CumSum", "ReduceSum"):
        return [node.attributes.get_int("layout", 0)]
    name = "axis" if node.op_type == "CumSum" else "axes"
    return dims.static(facts.sizes_argument(node, name, range(rank))) or []
