"""Finds the positions of a batch that are only padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxkit.engines.session import Feed
from onnxkit.graph.tensors import Array


def masks_in(feed: Feed) -> list[Array]:
    """The inputs that tell real positions from padding, as booleans of [batch, length]."""
    return [data != 0 for name, data in feed.items() if "mask" in name.lower() and _marks_padding(name, data)]


def _marks_padding(name: str, data: object) -> bool:
    """Whether each row is ones and then zeros. Only in an attention mask may the zeros come first."""
    if not isinstance(data, np.ndarray) or data.ndim != 2 or data.dtype.kind not in "biuf" or not data.size:
        return False
    steps = np.diff(data.astype(np.float32))
    is_ordered = (steps <= 0).all() or ("attention" in name.lower() and (steps >= 0).all())
    return bool(is_ordered and np.isin(data, (0, 1)).all() and data.any(1).all())


@dataclass(frozen=True)
class Padding:
    """Where one output is padded, on each feed."""

    masks: Sequence[Array] = ()
    axis: int = 1

    @classmethod
    def of(cls, feeds: Sequence[Feed], arrays: Sequence[Array], may_be_last: bool) -> Padding:
        """An axis is a mask's only if it has that mask's length on every feed."""
        rank = min(array.ndim for array in arrays)
        for masks in zip(*map(masks_in, feeds), strict=False):
            # A last axis, as of a span's scores, must show by varying that it does not count classes.
            is_varied = len({mask.shape[1] for mask in masks}) > 1
            for axis in range(1, rank if may_be_last and is_varied else rank - 1):
                pairs = zip(masks, arrays, strict=True)
                if all(mask.shape == (len(array), array.shape[axis]) for mask, array in pairs):
                    return cls(masks, axis)
        return cls()

    def __bool__(self) -> bool:
        return not all(mask.all() for mask in self.masks)

    def removed(self, index: int, array: Array) -> Array:
        """The real positions of the array that belongs to the feed of this index."""
        if not self.masks or self.masks[index].all():
            return array
        return np.moveaxis(array, self.axis, 1)[self.masks[index]]


@dataclass(frozen=True)
class BoundedPadding:
    """Where one output of a bounded model is padded, on each feed."""

    valid: Sequence[Array]
    keeps_rows: bool = False
    """Whether the last axis must stay whole. Its padding then becomes zeros."""

    def __bool__(self) -> bool:
        return not all(mask.all() for mask in self.valid)

    def removed(self, index: int, array: Array) -> Array:
        if (valid := self.valid[index]).all():
            return array
        return np.where(valid, array, np.zeros((), array.dtype))[valid.any(-1)] if self.keeps_rows else array[valid]
