"""The rules that the entries of a constant may follow, found in numpy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxkit.graph.tensors import Array

_MASKING = 1e4
"""Larger numbers stand for minus infinity, and set no scale."""


def is_close(one: Array, other: Array, tolerance: float) -> bool:
    if one.shape != other.shape or np.array_equal(one, other):
        return one.shape == other.shape
    if "float" not in one.dtype.name:
        return False
    one = one.astype(np.float64)
    other = other.astype(np.float64)
    scale = np.abs(other[np.abs(other) < _MASKING]).max(initial=0)
    return bool(np.allclose(one, other, tolerance, tolerance * scale))


def without_repeats(arrays: Sequence[Array]) -> list[Array]:
    """The arrays with a single slice along each axis whose slices are equal in every one of them."""
    found = list(arrays)
    if all(array.size for array in arrays):
        for axis in range(arrays[0].ndim):
            firsts = [array.take([0], axis) for array in found]
            if all((first == array).all() for first, array in zip(firsts, found, strict=True)):
                found = firsts
    return found


def plane(array: Array, axes: Sequence[int], tolerance: float) -> list[Array] | None:
    """The entries at the first position, and then the step along each axis, if that gives all the others."""
    if array.dtype.kind not in "iuf" or any(array.shape[axis] < 2 for axis in axes) or not np.isfinite(array).all():
        return None
    exact = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
    corner = [slice(1) if axis in axes else slice(None) for axis in range(array.ndim)]
    start = total = exact[tuple(corner)]
    steps = []
    for axis in axes:
        length = array.shape[axis]
        far = exact[(*corner[:axis], slice(length - 1, None), *corner[axis + 1 :])]
        steps.append(((far - start) / (length - 1)).astype(exact.dtype))
        positions = np.arange(length).reshape([-1 if index == axis else 1 for index in range(array.ndim)])
        total = total + steps[-1] * positions
    return [start, *steps] if is_close(total, exact, tolerance) else None


@dataclass(frozen=True)
class Diagonals:
    """Matrices whose entries go by their column less their row, and lie on a straight line outside some band."""

    band: Array
    """The entry on each diagonal from `low` to `high`, along the last axis."""
    low: int
    high: int
    slopes: tuple[Array, Array]
    """What the entries gain with each step below the band, and above it."""

    @classmethod
    def of(cls, arrays: Sequence[Array], tolerance: float) -> Diagonals | None:
        """The one rule that all these arrays follow, if there is one."""
        if not all(np.array_equal(array[..., 1:, 1:], array[..., :-1, :-1]) for array in arrays):
            return None
        largest = max(arrays, key=np.size)
        if not all(is_close(largest[..., : array.shape[-2], : array.shape[-1]], array, tolerance) for array in arrays):
            return None
        line = np.concatenate([largest[..., :0:-1, 0], largest[..., 0, :]], -1)
        below, falls = _straight_run(line, tolerance)
        above, rises = _straight_run(line[..., ::-1], tolerance)
        last = max(line.shape[-1] - 1 - above, below)
        main = largest.shape[-2] - 1
        found = cls(line[..., below : last + 1], below - main, last - main, (falls, rises))
        return found if found.is_triangle or min(below, above) > 1 else None  # any two points lie on a line

    @property
    def is_triangle(self) -> bool:
        """Whether it only tells the two sides of the main diagonal apart, as a causal mask does."""
        return self.low >= -1 and self.high <= 1 and not any(slope.any() for slope in self.slopes)


def _straight_run(line: Array, tolerance: float) -> tuple[int, Array]:
    """The last index up to which the entries lie on a line, and what they gain with each step towards the first."""
    rows = line.reshape(-1, line.shape[-1])
    slope_shape = (*line.shape[:-1], 1, 1)
    is_level = (rows == rows[:, :1]).all(0)
    if is_level[1] or line.dtype.kind not in "if" or not np.isfinite(line).all():
        return _leading(is_level) - 1, np.zeros(slope_shape)
    exact = rows.astype(np.float64)
    is_straight = np.abs(np.diff(exact, 2)) <= 4 * tolerance * np.abs(exact).max(1, keepdims=True)
    end = _leading(is_straight.all(0)) + 1
    return end, ((exact[:, 0] - exact[:, end]) / end).reshape(slope_shape)


def _leading(flags: Array) -> int:
    """How many are true before the first that is not."""
    return len(flags) if flags.all() else int(flags.argmin())
