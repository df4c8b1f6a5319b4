"""The step that turns a YOLO head's candidates into detections."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.detector_heads import BOX, LAYOUTS, DetectorHead
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.passes.edit.steps import Step
from onnxkit.rewrite import Builder
from onnxkit.shapes.facts import Facts

_FLOAT = ir.DataType.FLOAT.value
_TO_CORNERS = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]], np.float32)


@dataclass(frozen=True)
class Nms(Step):
    """Gives a row for each detection: image, x1, y1, x2, y2, score, class, and the numbers that follow the scores.

    A box has its best class only. Each setting that is None is read from the graph.
    """

    iou: float = 0.45
    score: float = 0.25
    max: int = 300
    """The most detections for each image and class, or for each image if `agnostic`."""
    objectness: int | None = None
    """Whether the fifth number scales the classes' scores."""
    classes: int | None = None
    layout: str | None = None
    """Whether the boxes are the `rows` or the `columns`."""
    boxes: str | None = None
    """`xywh` for a centre and a size, or `xyxy` for two corners."""
    agnostic: int = 0
    """Whether a box also suppresses those of other classes."""
    least_opset, least_rank = 11, 3

    def __post_init__(self) -> None:
        if not (0 <= self.iou <= 1 and 0 <= self.score < 1 and self.max > 0):
            raise OptionError("nms needs an iou and a score from 0 to 1, and a max above 0")
        if self.layout not in (None, *LAYOUTS) or self.boxes not in (None, "xywh", "xyxy"):
            raise OptionError("nms takes layout=rows or layout=columns, and boxes=xywh or boxes=xyxy")
        if self.classes is not None and self.classes < 1:
            raise OptionError("nms needs 1 or more classes")

    def fitted(self, facts: Facts, x: ir.Value, mask: ir.Value | None) -> tuple[Self, list[str]]:
        if len(facts[x].shape or ()) != 3:
            raise OptionError("nms needs [batch, boxes, numbers] or [batch, numbers, boxes]")
        head = DetectorHead(facts, x, guesses=[])
        layout = self.layout or head.layout(self.classes)
        needed = BOX + bool(self.objectness) + (self.classes or 1)
        if head.width(layout) < needed:
            raise OptionError(f"with the boxes as {layout}, nms needs a fixed axis of {needed} or more numbers")
        has_objectness = head.objectness(layout, self.classes) if self.objectness is None else bool(self.objectness)
        classes = self.classes or head.classes(layout, has_objectness)
        boxes = self.boxes or head.boxes(layout)
        return replace(self, layout=layout, objectness=has_objectness, classes=classes, boxes=boxes), head.guesses

    @property
    def _axis(self) -> int:
        """The axis that holds a candidate's numbers."""
        return LAYOUTS[self.layout or "rows"]

    @property
    def _scores(self) -> slice:
        start = BOX + bool(self.objectness)
        return slice(start, start + (self.classes or 1))

    def build(self, b: Builder, x: ir.Value, mask: ir.Value | None) -> Sequence[ir.Value]:
        width = (b.shape(x) or ())[self._axis]
        if b.dtype(x) != ir.DataType.FLOAT:
            x = b.Cast(x, to=_FLOAT)
        if self.layout == "columns":
            x = b.Transpose(x, perm=[0, 2, 1])
        boxes = b.Slice(x, [0], [BOX], [2])
        scores = b.Slice(x, [self._scores.start], [self._scores.stop], [2])
        if self.objectness:
            scores = b.Mul(scores, b.Slice(x, [BOX], [BOX + 1], [2]))
        best = b.ReduceMax(scores, axes=[2])
        labels = b.ArgMax(scores, axis=2)
        rivals = best
        if not self.agnostic:
            is_best = b.Equal(labels, np.arange(self.classes or 1))
            rivals = b.Mul(best, b.Cast(is_best, to=_FLOAT))
        is_centred = self.boxes == "xywh"
        limits = np.array([self.max]), np.array([self.iou], np.float32), np.array([self.score], np.float32)
        chosen = b.NonMaxSuppression(
            boxes, b.Transpose(rivals, perm=[0, 2, 1]), *limits, center_point_box=int(is_centred)
        )
        columns = [b.MatMul(boxes, _TO_CORNERS) if is_centred else boxes, best, b.Cast(labels, to=_FLOAT)]
        if width != self._scores.stop:
            columns.append(b.Slice(x, [self._scores.stop], [width], [2]))
        images = b.Cast(b.Gather(chosen, [0], axis=1), to=_FLOAT)
        places = b.Gather(chosen, [0, 2], axis=1)
        return [b.Concat(images, *(b.GatherND(column, places) for column in columns), axis=1)]

    def compute(self, x: Array, mask: Array | None) -> Sequence[Array]:
        x = np.moveaxis(x, self._axis, 2)
        extras = x[..., self._scores.stop :]
        rows = []
        for image, candidates in enumerate(x):
            scores, corners = candidates[:, self._scores], candidates[:, :BOX]
            if self.objectness:
                scores = scores * candidates[:, BOX : BOX + 1]
            if self.boxes == "xywh":
                centres, sizes = corners[:, :2], corners[:, 2:]
                corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
            labels = scores.argmax(1)
            best = scores.max(1).astype(np.float32)
            groups = np.zeros_like(labels) if self.agnostic else labels
            for group in np.unique(groups):
                found = np.flatnonzero((groups == group) & (best > np.float32(self.score)))
                kept = self._survivors(corners, found[np.argsort(-best[found], stable=True)])
                rows += [[image, *corners[box], best[box], labels[box], *extras[image, box]] for box in kept]
        return [np.array(rows, np.float32).reshape(-1, 7 + extras.shape[2])]

    def _survivors(self, corners: Array, ranked: Array) -> list[int]:
        """The boxes that no better one overlaps too much."""
        kept: list[int] = []
        areas = (corners[:, 2:] - corners[:, :2]).prod(1)
        while ranked.size and len(kept) < self.max:
            kept.append(first := ranked[0])
            ranked = ranked[1:]
            low = np.maximum(corners[ranked, :2], corners[first, :2])
            high = np.minimum(corners[ranked, 2:], corners[first, 2:])
            shared = (high - low).clip(0).prod(1)
            ranked = ranked[shared <= self.iou * (areas[first] + areas[ranked] - shared)]
        return kept

    def sample(self, rng: np.random.Generator, x: Array) -> Array:
        """Whole-numbered boxes that overlap, of which at most a few hundred have a score."""
        sample = np.moveaxis(rng.uniform(self.score, 1, x.shape), self._axis, 2)
        sample[..., :BOX] = rng.integers(8, 24, sample[..., :BOX].shape) + np.array([0, 0, 0.375, 0.125])
        if self.boxes == "xyxy":
            sample[..., 2:BOX] += sample[..., :2]
        sample[:, 300:, BOX:] = 0
        return np.moveaxis(sample, 2, self._axis).astype(x.dtype)
