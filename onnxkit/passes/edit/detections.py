"""The step that turns a YOLO head's candidates into detections."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.passes.edit.steps import Step
from onnxkit.rewrite import Builder

_FLOAT = ir.DataType.FLOAT.value


@dataclass
class Nms(Step):
    """Gives a row for each detection: image, x1, y1, x2, y2, score and class. A box has its best class only."""

    iou: float = 0.45
    score: float = 0.25
    max: int = 300
    """For each image and class."""
    objectness: int | None = None
    """Whether the fifth number scales the classes' scores. By default it does if the boxes are the rows."""
    least_opset, least_rank = 11, 3

    def __post_init__(self) -> None:
        if not (0 <= self.iou <= 1 and 0 <= self.score < 1 and self.max > 0):
            raise OptionError("nms needs an iou and a score from 0 to 1, and a max above 0")

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        shape = b.shape(x) or ()
        widths = [(size, axis) for axis, size in enumerate(shape) if axis and isinstance(size, int) and size > 4]
        if len(shape) != 3 or not widths:
            raise OptionError("nms needs [batch, boxes, 5 + classes] or [batch, 4 + classes, boxes]")
        width, self._axis = min(widths, key=lambda it: (it[0], -it[1]))
        self._has_objectness = bool(self._axis == 2 if self.objectness is None else self.objectness) and width > 5
        x = x if b.dtype(x) == ir.DataType.FLOAT else b.Cast(x, to=_FLOAT)
        x = x if self._axis == 2 else b.Transpose(x, perm=[0, 2, 1])
        boxes, scores = b.Slice(x, [0], [4], [2]), b.Slice(x, [4 + self._has_objectness], [width], [2])
        scores = b.Mul(scores, b.Slice(x, [4], [5], [2])) if self._has_objectness else scores
        classes = np.arange(width - 4 - self._has_objectness)
        best = b.Transpose(b.Mul(scores, b.Cast(b.Equal(b.ArgMax(scores, axis=2), classes), to=_FLOAT)), perm=[0, 2, 1])
        limits = np.array([self.max]), np.array([self.iou], np.float32), np.array([self.score], np.float32)
        chosen = b.NonMaxSuppression(boxes, best, *limits, center_point_box=1)
        corners = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]], np.float32)
        columns = (
            b.Cast(b.Gather(chosen, [0], axis=1), to=_FLOAT),
            b.GatherND(b.MatMul(boxes, corners), b.Gather(chosen, [0, 2], axis=1)),
            b.Unsqueeze(b.GatherND(best, chosen), axes=[1]),
            b.Cast(b.Gather(chosen, [1], axis=1), to=_FLOAT),
        )
        return [b.Concat(*columns, axis=1)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        rows = []
        for image, candidates in enumerate(np.moveaxis(x, self._axis, 2)):
            scores = candidates[:, 5:] * candidates[:, 4:5] if self._has_objectness else candidates[:, 4:]
            centres, sizes = candidates[:, :2], candidates[:, 2:4]
            corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
            labels, best = scores.argmax(1), scores.max(1).astype(np.float32)
            for label in np.unique(labels):
                found = np.flatnonzero((labels == label) & (best > np.float32(self.score)))
                kept = self._survivors(corners, found[np.argsort(-best[found], stable=True)])
                rows += [[image, *corners[it], best[it], label] for it in kept]
        return [np.array(rows, np.float32).reshape(-1, 7)]

    def _survivors(self, corners: Array, ranked: Array) -> list[int]:
        kept, areas = list[int](), (corners[:, 2:] - corners[:, :2]).prod(1)
        while ranked.size and len(kept) < self.max:
            kept.append(first := ranked[0])
            ranked = ranked[1:]
            low, high = (
                np.maximum(corners[ranked, :2], corners[first, :2]),
                np.minimum(corners[ranked, 2:], corners[first, 2:]),
            )
            shared = (high - low).clip(0).prod(1)
            ranked = ranked[shared <= self.iou * (areas[first] + areas[ranked] - shared)]
        return kept

    def sample(self, rng: np.random.Generator, x: Array) -> Array:
        """Whole-numbered boxes that overlap, of which at most a few hundred have a score."""
        sample = np.moveaxis(rng.uniform(self.score, 1, x.shape), self._axis, 2)
        sample[..., :4] = rng.integers(8, 24, sample[..., :4].shape) + np.array([0, 0, 0.375, 0.125])
        sample[:, 300:, 4:] = 0
        return np.moveaxis(sample, 2, self._axis).astype(x.dtype)
