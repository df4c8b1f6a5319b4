"""Numbers for the slices of tensors, which are joined where one slice cannot go without the other."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from onnxkit.graph.tensors import Array

IdMap: TypeAlias = Array
"""The channel id of each element of a tensor. It has the tensor's rank, and the size 1 where the ids do not vary.

Along an axis of a symbolic size, such as batch x heads, the ids repeat.
"""

FIXED = 0
"""The id of all that must stay."""


class ChannelIds:
    """Hands out ids, and keeps track of which of them are joined."""

    def __init__(self) -> None:
        self.count = 1
        self._joined_pairs = [np.zeros((2, 0), np.int64)]

    def fresh(self, shape: Sequence[int]) -> IdMap:
        start = self.count
        self.count += math.prod(shape)
        return np.arange(start, self.count).reshape(shape)

    def join(self, one: IdMap, other: IdMap | int) -> None:
        self._joined_pairs.append(np.stack(np.broadcast_arrays(one, other)).reshape(2, -1))

    def collapse(self, ids: IdMap, axes: Iterable[int]) -> IdMap:
        """Join all ids along these axes, and return the map with the size 1 there."""
        collapsed = set(axes)
        first = ids[tuple(slice(1 if axis in collapsed else None) for axis in range(ids.ndim))]
        if first.size < ids.size:
            self.join(ids, first)
        return first

    def groups(self, through_fixed: bool = True) -> Array:
        """For each id, the lowest one that it is joined with, which stands for its channel group."""
        pairs = np.concatenate(self._joined_pairs, 1)
        if not through_fixed:
            pairs = pairs[:, (pairs != FIXED).all(0)]
        roots = np.arange(self.count)
        while (pairs := pairs[:, roots[pairs[0]] != roots[pairs[1]]]).size:
            np.minimum.at(roots, roots[pairs].max(0), roots[pairs].min(0))
            while ((roots_of_roots := roots[roots]) != roots).any():
                roots = roots_of_roots
        return roots


def along(ids: Array, axis: int, rank: int) -> IdMap:
    """The ids as the map of a tensor that has its channels on this axis."""
    shape = [1] * rank
    shape[axis] = -1
    return ids.reshape(shape)


def varying_axes(ids: IdMap) -> list[int]:
    return [axis for axis, size in enumerate(ids.shape) if size > 1]


def kept_along(ids: IdMap, axis: int, is_gone: Array) -> Array:
    """For each slice along the axis, whether it stays. `is_gone` has an entry for each id."""
    return np.asarray(~np.moveaxis(is_gone[ids], axis, 0).reshape(ids.shape[axis], -1).all(1))
