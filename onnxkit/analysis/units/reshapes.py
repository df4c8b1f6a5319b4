"""Carries channel ids through an op that keeps the elements in their order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnxkit.analysis.units.channel_ids import IdMap
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.polynomial import Dim, exact_quotient, product

_MOST_IDS = 1 << 20


def reshaped(ids: IdMap, before: Shape, after: Shape) -> IdMap | None:
    """None if a channel's elements would not lie in whole slices whatever the symbolic sizes are."""
    old_axes = [axis for axis, size in enumerate(before) if size != 1]
    new_axes = [axis for axis, size in enumerate(after) if size != 1]
    old_shape, new_shape = list(ids.shape), [1] * len(after)
    for old_run, new_run in _matching_runs([before[axis] for axis in old_axes], [after[axis] for axis in new_axes]):
        sources, targets = old_axes[old_run], new_axes[new_run]
        varying = [axis for axis in sources if ids.shape[axis] > 1]
        if not varying:
            continue
        for axis in sources[sources.index(varying[0]) + 1 :]:  # behind an axis that varies, each id is spelled out
            size = before[axis]
            if not isinstance(size, int):
                return None
            old_shape[axis] = size
        sizes = _spanning(math.prod(old_shape[axis] for axis in sources), [after[axis] for axis in targets])
        if sizes is None:
            return None
        for axis, count in zip(targets, sizes, strict=True):
            new_shape[axis] = count
    if not 0 < math.prod(old_shape) <= _MOST_IDS:
        return None
    repeats = [
        size // count if count > 1 and isinstance(size, int) else 1
        for size, count in zip(after, new_shape, strict=True)
    ]
    return np.tile(np.broadcast_to(ids, old_shape).reshape(new_shape), repeats)


def _matching_runs(before: Sequence[Dim], after: Sequence[Dim]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements on both sides."""
    old_start = new_start = 0
    for old_end in range(1, len(before)):
        for new_end in range(new_start + 1, len(after)):
            heads_match = product(before[:old_end]) == product(after[:new_end])
            if heads_match or product(before[old_end:]) == product(after[new_end:]):
                yield slice(old_start, old_end), slice(new_start, new_end)
                old_start, new_start = old_end, new_end
                break
    yield slice(old_start, None), slice(new_start, None)


def _spanning(period: int, shape: Sequence[Dim]) -> list[int] | None:
    """How many ids each axis has, if they repeat after so many elements."""
    counts = []
    for size in reversed(shape):
        if isinstance(size, int) and size and period % size == 0:
            counts.append(size)
        elif period == 1 or exact_quotient(size, period) is not None:
            counts.append(period)
        else:
            return None
        period //= counts[-1]
    return counts[::-1] if period == 1 else None
