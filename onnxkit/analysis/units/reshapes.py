"""Carries labels through an op that keeps the elements in their order."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnxkit.analysis.units.atoms import Labels
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.polynomial import Dim, exact_quotient, product

_MOST_LABELS = 1 << 20


def reshaped(labels: Labels, before: Shape, after: Shape) -> Labels | None:
    """None if a unit's elements would not lie in whole slices whatever the symbolic sizes are."""
    old, new = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (before, after))
    spread, sizes = [*labels.shape], [1] * len(after)
    for sources, targets in _blocks([before[it] for it in old], [after[it] for it in new]):
        if labelled := [axis for axis in old[sources] if labels.shape[axis] > 1]:
            for axis in (axis for axis in old[sources] if axis > labelled[0]):
                if not isinstance(size := before[axis], int):
                    return None
                spread[axis] = size
            period = math.prod(spread[axis] for axis in old[sources])
            if (found := _spanning(period, [after[it] for it in new[targets]])) is None:
                return None
            for axis, size in zip(new[targets], found, strict=True):
                sizes[axis] = size
    if not 0 < math.prod(spread) <= _MOST_LABELS:
        return None
    repeats = [size // it if it > 1 and isinstance(size, int) else 1 for size, it in zip(after, sizes, strict=True)]
    return np.tile(np.broadcast_to(labels, spread).reshape(sizes), repeats)


def _blocks(before: Sequence[Dim], after: Sequence[Dim]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements on both sides."""
    start = (0, 0)
    for one in range(1, len(before)):
        for other in range(start[1] + 1, len(after)):
            if product(before[:one]) == product(after[:other]) or product(before[one:]) == product(after[other:]):
                yield slice(start[0], one), slice(start[1], other)
                start = (one, other)
                break
    yield slice(start[0], None), slice(start[1], None)


def _spanning(period: int, shape: Sequence[Dim]) -> list[int] | None:
    """How many labels each axis has, if they repeat after so many elements."""
    found = []
    for size in reversed(shape):
        if isinstance(size, int) and size and period % size == 0:
            found.append(size)
        elif period == 1 or exact_quotient(size, period) is not None:
            found.append(period)
        else:
            return None
        period //= found[-1]
    return found[::-1] if period == 1 else None
