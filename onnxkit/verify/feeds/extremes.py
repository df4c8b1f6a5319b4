"""Feeds of other kinds than noise at small sizes: images, an empty cache, and a long sequence."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed, Outputs, Session
from onnxkit.graph.tensors import Array
from onnxkit.shapes import dims
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Atom, symbols
from onnxkit.verify.feeds.maker import FeedMaker, if_it_runs

Run = tuple[Feed, Outputs]

_PIXEL_RANGES = ((-2.0, 2.5), (0.0, 1.0), (0.0, 255.0))
_SMALLEST_IMAGE = 16
_NO_MOVEMENT, _ENOUGH_MOVEMENT, _BETTER_BY, _BLOWN_UP = 0.01, 0.25, 2, 10
_ACCUMULATING = ("CumSum", "ReduceSum", "RNN", "GRU", "LSTM", "Scan")
_LONG = (16384, 2048, 256)


def with_extremes(maker: FeedMaker, session: Session, on_noise: Sequence[Run]) -> list[Run]:
    """The runs on noise, and further ones on a picture and at extreme lengths where the model calls for those."""
    return [*on_noise, *_on_images(maker, session, on_noise[0]), *_at_extreme_lengths(maker, session)]


def _at_extreme_lengths(maker: FeedMaker, session: Session) -> Iterator[Run]:
    if empty := dict.fromkeys(maker.sizes.cache_lengths, 0):
        yield from if_it_runs(session, islice(maker.at_sizes(1, empty), 2))
    if long := _accumulated(maker):
        settings = (dict.fromkeys(long, length) for length in _LONG)
        feeds = (feed for it in settings if maker.sizes.is_affordable(it) for feed in islice(maker.at_sizes(0, it), 2))
        yield from if_it_runs(session, feeds)


def _on_images(maker: FeedMaker, session: Session, on_noise: Run) -> list[Run]:
    """In the range that moves the outputs most. Any model responds to excess, so one that blows them up loses."""
    feed, outputs = on_noise
    images = {name: data for name, data in feed.items() if _channel_axis(data) and not maker.sizes.cache_lengths}
    best, most = list[Run](), 0.0
    for low, high in _PIXEL_RANGES if images else ():
        pixels = {
            name: _picture(it) * (high - low) + low if it.dtype.kind == "f" else _picture(it) * 255
            for name, it in images.items()
        }
        for run in if_it_runs(
            session, iter([{**feed, **{name: it.astype(images[name].dtype) for name, it in pixels.items()}}])
        ):
            moved = max((_movement(outputs[name], it) for name, it in run[1].items()), default=0.0)
            is_excess = most > _NO_MOVEMENT and _peak(run[1]) > _BLOWN_UP * _peak(outputs)
            best, most = ([run], moved) if moved > _BETTER_BY * most and not is_excess else (best, most)
        if most >= _ENOUGH_MOVEMENT:
            break
    return best


def _channel_axis(data: object) -> int | None:
    if not isinstance(data, np.ndarray) or data.ndim != 4 or not (data.dtype.kind == "f" or data.dtype == np.uint8):
        return None
    fits = (
        it for it in (1, 3) if data.shape[it] in (1, 3, 4) and min(np.delete(data.shape, [0, it])) >= _SMALLEST_IMAGE
    )
    return next(fits, None)


def _picture(like: Array) -> Array:
    """From 0 to 1: soft shading, a few flat shapes, and rows of dark strokes on a light ground, as text has."""
    axis, rng = _channel_axis(like) or 1, np.random.default_rng(0)
    batch, channels, height, width = np.moveaxis(like, axis, 1).shape
    y, x = np.ogrid[:height, :width]
    waves = rng.uniform(1, 6, (3, batch, channels, 1, 1))
    picture = 0.5 + 0.3 * np.sin(waves[0] * y / height + waves[1] * x / width + waves[2])
    for _ in range(6):
        row, column, radius = (
            rng.uniform(0, height),
            rng.uniform(0, width),
            rng.uniform(0.08, 0.25) * min(height, width),
        )
        picture = np.where(np.hypot(y - row, x - column) < radius, rng.uniform(0, 1, (batch, channels, 1, 1)), picture)
    is_label, strokes = (
        (y >= height // 2) & (y < height // 2 + 24),
        rng.random((height // 3 + 1, width // 2 + 1)) < 0.45,
    )
    is_ink = strokes[y // 3, x // 2] & (y >= height // 2 + 6) & (y < height // 2 + 18) & (x % 10 < 8)
    picture = np.where(is_label, np.where(is_ink, 0.05, 0.95), picture) + rng.normal(0, 0.01, picture.shape)
    return np.ascontiguousarray(np.moveaxis(picture.clip(0, 1), 1, axis))


def _peak(outputs: Outputs) -> float:
    floats = (it for it in outputs.values() if isinstance(it, np.ndarray) and it.dtype.kind == "f")
    return max((float(np.abs(array).max(initial=1)) for array in floats), default=1.0)


def _movement(before: object, after: object) -> float:
    """From 0 to 1."""
    if not isinstance(before, np.ndarray) or not isinstance(after, np.ndarray) or after.dtype.kind not in "biuf":
        return 0.0
    if before.shape != after.shape:
        return float(after.size > before.size)
    one, other = before.astype(np.float64), after.astype(np.float64)
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.linalg.norm(one - other) / (np.linalg.norm(one) + np.linalg.norm(other) + 1e-3)))


def _accumulated(maker: FeedMaker) -> list[Atom]:
    """The inputs' lengths along which floats are summed, or a state is carried."""
    facts, found = maker.facts, set[Atom]()
    for node in (it for it in facts.root if it.op_type in _ACCUMULATING and it.inputs):
        data = node.inputs[-1 if node.op_type == "Scan" else 0]
        if data is not None and (dtype := facts[data].dtype) is not None and dtype.is_floating_point():
            shape = facts[data].shape or ()
            found.update(
                atom for axis in _axes(facts, node, len(shape)) for size in shape[axis:][:1] for atom in symbols(size)
            )
    lengths = [it for it in maker.sizes.symbols if facts.origins[it][1] or it in found]
    return [it for it in lengths if it in found or not found <= set(maker.sizes.symbols)]


def _axes(facts: Facts, node: ir.Node, rank: int) -> list[int]:
    if node.op_type in ("CumSum", "ReduceSum"):
        return (
            dims.static(facts.sizes_argument(node, "axis" if node.op_type == "CumSum" else "axes", range(rank))) or []
        )
    return [node.attributes.get_int("layout", 0)]
