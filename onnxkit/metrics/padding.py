"""Finds the positions of a batch that are only padding."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxkit.engines.session import Feed
from onnxkit.graph.tensors import Array


def masks_in(feed: Feed) -> list[Array]:
    """The inputs that tell real positions from padding, as booleans of [batch, length]."""
    return [data != 0 for name, data in feed.items() if "mask" in name.lower() and _marks_padding(name, data)]


def _marks_padding(name: str, data: object) -> bool:
    """Ones and then zeros. Zeros first are left padding in an attention mask, but elsewhere the ones may be."""
    if not isinstance(data, np.ndarray) or data.ndim != 2 or data.dtype.kind not in "biuf" or not data.size:
        return False
    steps = np.diff(data.astype(np.float32))
    is_ordered = (steps <= 0).all() or ("attention" in name.lower() and (steps >= 0).all())
    return bool(is_ordered and np.isin(data, (0, 1)).all() and data.any(1).all())


class Padding:
    """Of one output, over all feeds. An axis is the mask's only if it has its length in each of them."""

    def __init__(self, feeds: Sequence[Feed], arrays: Sequence[Array], may_be_last: bool) -> None:
        self._masks: Sequence[Array] = ()
        rank = min(array.ndim for array in arrays)
        for masks in zip(*map(masks_in, feeds), strict=False):
            # A last axis, as of a span's scores, must show by varying that it does not count classes.
            is_varied = len({mask.shape[1] for mask in masks}) > 1
            for self._axis in range(1, rank - (not (may_be_last and is_varied))):
                pairs = zip(masks, arrays, strict=True)
                if all(mask.shape == (len(array), array.shape[self._axis]) for mask, array in pairs):
                    self._masks = masks
                    return

    def removed(self, index: int, array: Array) -> Array:
        """From the array of that feed."""
        if not self._masks or (mask := self._masks[index]).all():
            return array
        return np.moveaxis(array, self._axis, 1)[mask]
