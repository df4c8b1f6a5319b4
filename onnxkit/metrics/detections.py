"""The metric for detectors: the share of confident boxes that are lost, added or moved."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from onnxkit.engines.session import Outputs
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.boxes import Boxes, BoxReader, BoxSettings, box_reader
from onnxkit.metrics.distances import RelativeL2
from onnxkit.metrics.layout import OutputLayout, OutputView
from onnxkit.metrics.metric import BudgetMetric, CountingMetric, Sample, as_array

_CONFIDENT, _CONFIDENT_AMONG_MANY = 0.5, 0.35
_MARGIN = 0.1
"""Any rounding takes some scores across a threshold. So a box is still there if it is no further below that."""
_SAME_PLACE = 0.75
_SAME_OBJECT = 0.45
"""The overlap at which a better candidate suppresses another."""
_MOST_CANDIDATES, _FEWEST_WATCHED = 3000, 3
_TYPICAL_LEAD, _CHANGES = 0.25, 0.15
"""If scores and overlaps move by such a lead, about that share of the boxes changes. Trials correct this."""
_NO_BOXES = Boxes(np.zeros((0, 4)), np.zeros(0), np.zeros(0))


class Detections(CountingMetric):
    description = "share of changed detections"
    default_budget = 0.05
    reads_any_type = True
    settings: ClassVar[Mapping[str, type]] = {
        **dict.fromkeys(("layout", "boxes", "scores"), str),
        **dict.fromkeys(("classes", "objectness"), int),
        **dict.fromkeys(("score", "iou"), float),
    }

    def __init__(self, view: OutputView, reader: BoxReader, runs: Sequence[Outputs], score: float, iou: float) -> None:
        super().__init__(view)
        self._reader, self._score, self._iou = reader, score, iou
        self._expected = list(map(reader.read, runs))
        self._confident = [{at: self._objects(boxes) for at, boxes in own.items()} for own in self._expected]

    @classmethod
    def for_output(cls, layout: OutputLayout, /, **settings: Any) -> Sequence[BudgetMetric]:
        """Beside the detections, any other output is held to its relative L2 error."""
        score, iou = settings.pop("score", None), settings.pop("iou", _SAME_PLACE)
        if not (0 < iou <= 1 and (score is None or 0 < score <= 1)):
            raise OptionError("detections needs a score and an iou above 0, and at most 1")

        def reader_of(name: str) -> BoxReader | None:
            return box_reader(name, layout.runs, layout.layouts, BoxSettings(**settings))

        if (reader := reader_of(layout.name)) is not None:
            score = score or (_CONFIDENT_AMONG_MANY if reader.is_dense else _CONFIDENT)
            return [cls(layout.elements(), reader, layout.runs, score, iou)]
        if not any(map(reader_of, layout.runs[0])):
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in layout.runs[0].items())
            raise OptionError(
                f"the metric detections finds no boxes with scores in {shapes}; it reads YOLO's and DETR's layouts, "
                "and the rows of --append nms"
            )
        return RelativeL2.for_output(layout) if layout.holds_floats else []

    @property
    def outputs(self) -> Sequence[str]:
        return self._reader.outputs

    def sample(self, index: int, run: Outputs, is_estimate: bool = False) -> Sample:
        arrays = {name: as_array(run.get(name)) for name in self._reader.outputs}
        if not self._is_readable(index, arrays):
            return self.unlike(index)
        actual = self._reader.read(arrays)
        if is_estimate:
            drifts = [drift for at, boxes in self._expected[index].items() for drift in self._drifts(boxes, actual, at)]
            return Sample(float(np.square(drifts).sum()), len(drifts))
        self._require_boxes()
        changes = 0
        for at in {*self._expected[index], *actual}:
            want, got = self._expected[index].get(at, _NO_BOXES), actual.get(at, _NO_BOXES)
            lost, added = self._unmatched(self._objects(want), got), self._unmatched(self._objects(got), want)
            moved = min(np.count_nonzero(_overlaps(lost, added).any(axis)) for axis in (0, 1))
            changes += len(lost.scores) + len(added.scores) - int(moved)
        return Sample(changes, sum(len(boxes.scores) for boxes in self._confident[index].values()))

    def measure(self, index: int, actual: Array) -> Sample:
        return self.sample(index, {self.view.name: actual})

    def total_weight(self) -> float:
        return sum(len(boxes.scores) for own in self._confident for boxes in own.values())

    def estimated_error(self, samples: Sequence[Sample]) -> float:
        return _CHANGES * math.sqrt(self.error(samples)) / _TYPICAL_LEAD

    def _is_readable(self, index: int, arrays: Outputs) -> bool:
        want, got = self.view.outputs[index], arrays[self.view.name]
        is_alike = got.shape == want.shape or (want.ndim < 3 and got.ndim and got.shape[1:] == want.shape[1:])
        return bool(is_alike) and not any(np.isnan(array).any() for array in arrays.values())

    def _require_boxes(self) -> None:
        if not self.total_weight():
            raise OptionError(
                f"on this data the original finds no box with a score of {self._score:g}, so the metric detections "
                "has nothing to judge; give real pictures, or a lower detections:score=S"
            )

    def _objects(self, boxes: Boxes) -> Boxes:
        """The confident boxes, the best first, and one for each object."""
        ranked = _best(boxes, self._score)
        if not self._reader.is_dense:
            return ranked
        is_rival = (_overlaps(ranked, ranked) > _SAME_OBJECT) & (ranked.labels[:, None] == ranked.labels)
        is_kept = np.ones(len(ranked.scores), bool)
        for index in range(len(is_kept)):
            is_kept[index] = not (is_rival[index, :index] & is_kept[:index]).any()
        return ranked.at(is_kept)

    def _unmatched(self, objects: Boxes, others: Boxes) -> Boxes:
        """The objects for which the other model has no box of their class in their place."""
        overlaps = _overlaps_in_class(objects, _best(others, max(self._score - _MARGIN, self._score / 2)))
        is_unmatched = np.ones(len(overlaps), bool)
        for index, row in enumerate(overlaps):
            if row.max(initial=0) >= self._iou:
                is_unmatched[index], overlaps[:, row.argmax()] = False, 0
        return objects.at(is_unmatched)

    def _drifts(self, want: Boxes, actual: Mapping[int, Boxes], at: int) -> Iterator[float]:
        """How far the score and the place of each likely box have moved. A picture without objects has some too."""
        watched = _best(want, min(self._score - _MARGIN, np.sort(want.scores)[-_FEWEST_WATCHED:].min(initial=1)))
        others = _best(actual.get(at, _NO_BOXES), watched.scores.min(initial=1) / 2)
        for score, overlaps in zip(watched.scores, _overlaps_in_class(watched, others), strict=True):
            yield float(np.hypot(others.scores - score, 1 - overlaps).min(initial=2 * _TYPICAL_LEAD))


def _best(boxes: Boxes, least: float) -> Boxes:
    picks = np.flatnonzero(boxes.scores >= least)
    return boxes.at(picks[np.argsort(-boxes.scores[picks], kind="stable")[:_MOST_CANDIDATES]])


def _overlaps(one: Boxes, other: Boxes) -> Array:
    """The intersection over the union, for each pair. Two equal boxes have 1, even without an area."""
    ours, theirs = one.corners[:, None], other.corners[None]
    shared = (np.minimum(ours[..., 2:], theirs[..., 2:]) - np.maximum(ours[..., :2], theirs[..., :2])).clip(0).prod(-1)
    union = sum((own[..., 2:] - own[..., :2]).prod(-1) for own in (ours, theirs)) - shared
    return np.where((ours == theirs).all(-1), 1, shared / np.maximum(union, 1e-30))


def _overlaps_in_class(one: Boxes, other: Boxes) -> Array:
    return np.asarray(_overlaps(one, other) * (one.labels[:, None] == other.labels))
