"""Numbers for the slices of tensors, which are joined where one cannot go without the other."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from onnxkit.graph.tensors import Array

Labels: TypeAlias = Array
"""The atom of each element of a tensor. It has the tensor's rank, and the size 1 along axes that make no difference.

Along an axis of a symbolic size, such as batch x heads, the labels repeat.
"""

FIXED = 0
"""The atom of all that must stay."""


class Atoms:
    def __init__(self) -> None:
        self.count, self._pairs = 1, [np.zeros((2, 0), np.int64)]

    def fresh(self, shape: Sequence[int]) -> Labels:
        start, self.count = self.count, self.count + math.prod(shape)
        return np.arange(start, self.count).reshape(shape)

    def join(self, one: Labels, other: Labels | int) -> None:
        self._pairs.append(np.stack(np.broadcast_arrays(one, other)).reshape(2, -1))

    def collapsed(self, labels: Labels, axes: Iterable[int]) -> Labels:
        """With all atoms along these axes joined."""
        gone = {*axes}
        first = labels[tuple(slice(1 if axis in gone else None) for axis in range(labels.ndim))]
        if first.size < labels.size:
            self.join(labels, first)
        return first

    def units(self, through_fixed: bool = True) -> Array:
        """For each atom, the lowest that it is joined with."""
        roots, pairs = np.arange(self.count), np.concatenate(self._pairs, 1)
        pairs = pairs if through_fixed else pairs[:, (pairs != FIXED).all(0)]
        while (pairs := pairs[:, roots[pairs[0]] != roots[pairs[1]]]).size:
            np.minimum.at(roots, roots[pairs].max(0), roots[pairs].min(0))
            while ((higher := roots[roots]) != roots).any():
                roots = higher
        return roots


def along(atoms: Array, axis: int, rank: int) -> Labels:
    return atoms.reshape([-1 if at == axis % rank else 1 for at in range(rank)])


def labelled_axes(labels: Labels) -> list[int]:
    return [axis for axis, size in enumerate(labels.shape) if size > 1]


def kept_along(labels: Labels, axis: int, is_gone: Array) -> Array:
    """For each slice, whether it stays. `is_gone` has an entry for each atom."""
    return np.asarray(~np.moveaxis(is_gone[labels], axis, 0).reshape(labels.shape[axis], -1).all(1))
