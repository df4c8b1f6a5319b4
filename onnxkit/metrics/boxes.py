"""Reads the boxes of a detector from its outputs, whichever of the usual layouts they have."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, TypeVar

import numpy as np

from onnxkit.analysis.detector_heads import BOX, LAYOUTS, DetectorHead
from onnxkit.engines.session import Outputs
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.layout import Layouts

Answer = TypeVar("Answer")

_SCORES_BY_NAME = re.compile("logit|score|class|prob|conf", re.IGNORECASE)
_HIGH, _NEARLY_ALL = 0.35, 0.8
_MOSTLY_ABSENT = -2
"""Where each class has a logit of its own, most lie below this."""


class Boxes(NamedTuple):
    """The candidates of one picture."""

    corners: Array
    scores: Array
    labels: Array

    def at(self, picks: Array) -> Boxes:
        return Boxes(self.corners[picks], self.scores[picks], self.labels[picks])


@dataclass(frozen=True)
class BoxReader:
    outputs: Sequence[str]
    read: Callable[[Outputs], dict[int, Boxes]]
    """By the number of the picture in its batch."""
    is_dense: bool = False
    """Whether many candidates cover each object, so that the best of them stands for it."""


@dataclass(frozen=True)
class BoxSettings:
    """What the user has said of the layout. The graph and the data say the rest."""

    layout: str | None = None
    classes: int | None = None
    objectness: int | None = None
    boxes: str | None = None
    scores: str | None = None

    def __post_init__(self) -> None:
        choices = {"layout": LAYOUTS, "boxes": ("xywh", "xyxy"), "scores": ("softmax", "sigmoid")}
        for name, known in choices.items():
            if getattr(self, name) not in (None, *known):
                raise OptionError(f"detections takes {' or '.join(f'{name}={choice}' for choice in known)}")
        if self.classes is not None and self.classes < 1:
            raise OptionError("detections needs 1 or more classes")


def box_reader(name: str, runs: Sequence[Outputs], layouts: Layouts, settings: BoxSettings) -> BoxReader | None:
    """The reader that takes this output, alone or with others. Raises OptionError if its layout is in doubt."""
    shared = _of_queries(runs, settings) or _of_lists(runs, settings)
    if shared is not None:
        return shared if name in shared.outputs else None
    arrays = [run[name] for run in runs]
    if arrays[0].dtype.kind != "f":
        return None
    return _of_nms_rows(name, arrays) or _of_best_rows(name, arrays) or _of_candidates(name, arrays, layouts, settings)


def _of_queries(runs: Sequence[Outputs], settings: BoxSettings) -> BoxReader | None:
    """DETR's: one output has a box for each query, and another its classes' scores."""
    floats = {name: array for name, array in runs[0].items() if array.dtype.kind == "f"}
    shapes = {name: it.shape for name, it in floats.items() if it.ndim == 3 and _width([run[name] for run in runs])}
    with_boxes = [name for name, shape in shapes.items() if shape[2] == BOX]
    boxes = _only(with_boxes, lambda name: not _SCORES_BY_NAME.search(name))
    if boxes is None:
        return None
    alike = [name for name, shape in shapes.items() if name != boxes and shape[:2] == shapes[boxes][:2]]
    if (scores := _only(alike, _SCORES_BY_NAME.search)) is None:
        return None
    to_corners = _corner_function(_rows_of(runs, boxes), settings)
    to_probabilities = _probability_function(_rows_of(runs, scores), settings)

    def read(run: Outputs) -> dict[int, Boxes]:
        pictures = zip(run[boxes], run[scores], strict=True)
        return dict(enumerate(_best_classes(to_corners(own), to_probabilities(given)) for own, given in pictures))

    return BoxReader([scores, boxes], read)


def _of_lists(runs: Sequence[Outputs], settings: BoxSettings) -> BoxReader | None:
    """torchvision's: a list of boxes, one of scores and one of labels."""
    first = runs[0]
    boxes = _only(
        [name for name, array in first.items() if array.ndim in (2, 3) and _width([run[name] for run in runs]) == BOX]
    )
    alike = [name for name, array in first.items() if boxes and array.shape == first[boxes].shape[:-1]]
    labels = _only([name for name in alike if all(_are_whole(run[name]) for run in runs)], lambda name: "label" in name)
    scores = _only([name for name in alike if name != labels and all(_are_shares(run[name]) for run in runs)])
    if boxes is None or labels is None or scores is None:
        return None
    to_corners = _corner_function(_rows_of(runs, boxes), settings)

    def read(run: Outputs) -> dict[int, Boxes]:
        lists = [run[name] if run[boxes].ndim == 3 else run[name][None] for name in (boxes, scores, labels)]
        return {index: Boxes(to_corners(own), *rest) for index, (own, *rest) in enumerate(zip(*lists, strict=True))}

    return BoxReader([boxes, scores, labels], read)


def _of_nms_rows(name: str, arrays: Sequence[Array]) -> BoxReader | None:
    """Those of the step `nms`: image, two corners, score, class."""
    if arrays[0].ndim != 2 or _width(arrays) < 7:
        return None
    rows = np.concatenate(arrays)
    if not (_are_whole(rows[:, [0, 6]]) and _are_shares(rows[:, 5])):
        return None

    def read(run: Outputs) -> dict[int, Boxes]:
        found, images = Boxes(run[name][:, 1:5], run[name][:, 5], run[name][:, 6]), run[name][:, 0]
        return {int(image): found.at(images == image) for image in np.unique(images)}

    return BoxReader([name], read)


def _of_best_rows(name: str, arrays: Sequence[Array]) -> BoxReader | None:
    """Those of a YOLO that needs no suppression: two corners, score, class."""
    if arrays[0].ndim != 3 or _width(arrays) != BOX + 2:
        return None
    if not all(_are_whole(array[..., 5]) and _are_shares(array[..., 4]) for array in arrays):
        return None
    return BoxReader([name], lambda run: dict(enumerate(Boxes(it[:, :4], it[:, 4], it[:, 5]) for it in run[name])))


def _of_candidates(name: str, arrays: Sequence[Array], layouts: Layouts, settings: BoxSettings) -> BoxReader | None:
    """YOLO's: for each place of the picture a box, perhaps an objectness, and the classes' scores."""
    if arrays[0].ndim != 3:
        return None
    fitting = [layout for layout in LAYOUTS if settings.layout in (None, layout) and _count_scores(arrays, layout)]
    if not fitting:
        return None
    head = layouts.detector_head(name)
    layout = fitting[0] if len(fitting) == 1 else _settled(head, lambda head: head.layout(settings.classes))
    if layout is None:
        _ask("whether the boxes are the rows or the columns", "layout=rows or layout=columns")
    candidates = np.concatenate(
        [_by_candidate(array, layout).reshape(-1, array.shape[LAYOUTS[layout]]) for array in arrays]
    )
    count = _count_scores(arrays, layout)
    if (settings.classes or 0) > count:
        raise OptionError(f"{name!r} has {count} scores for each box, and so not {settings.classes} classes")
    start = BOX + _has_objectness(candidates[:, BOX : BOX + count], head, layout, settings)
    classes = slice(start, start + settings.classes if settings.classes else BOX + count)
    if settings.boxes is None and head is not None and head.is_undecoded(layout):
        _ask("where the boxes lie, since they come straight from the layers of several grids", "boxes=xywh")
    to_corners = _corner_function(candidates[:, :BOX], settings)

    def picture(rows: Array) -> Boxes:
        return _best_classes(to_corners(rows[:, :BOX]), rows[:, classes] * rows[:, BOX:start].prod(1, keepdims=True))

    return BoxReader([name], lambda run: dict(enumerate(map(picture, _by_candidate(run[name], layout)))), is_dense=True)


def _has_objectness(scores: Array, head: DetectorHead | None, layout: str, settings: BoxSettings) -> bool:
    """With one, nearly every candidate whose first score is high has another that is. Without, hardly any has."""
    if settings.objectness is not None:
        return bool(settings.objectness)
    if scores.shape[1] == (settings.classes or 1):
        return False
    if (by_graph := _settled(head, lambda head: head.objectness(layout, settings.classes))) is not None:
        return by_graph
    has_another = scores[scores[:, 0] >= _HIGH, 1:].max(1) >= _HIGH
    if not has_another.any():
        return False
    if layout != "rows" or has_another.mean() < _NEARLY_ALL:
        _ask("whether the fifth number is an objectness", "objectness=0 or objectness=1")
    return True


def _corner_function(boxes: Array, settings: BoxSettings) -> Callable[[Array], Array]:
    """Across a picture, only a second corner always lies beyond the first."""
    if settings.boxes == "xyxy" or (settings.boxes is None and (boxes[:, 2:] >= boxes[:, :2]).all()):
        return lambda corners: corners
    return lambda own: np.hstack([own[:, :2] - np.abs(own[:, 2:]) / 2, own[:, :2] + np.abs(own[:, 2:]) / 2])


def _probability_function(scores: Array, settings: BoxSettings) -> Callable[[Array], Array]:
    """After a Softmax the last class stands for no object, and so it is the commonest."""
    last, kind = scores.shape[1] - 1, settings.scores
    are_shares = _are_shares(scores)
    if kind is None and last and len(scores) and np.bincount(scores.argmax(1)).argmax() == last:
        # Among scores that are all low, any class may be the commonest.
        is_high = (
            np.allclose(scores.sum(1), 1, atol=0.01) if are_shares else np.median(scores[:, last]) > _MOSTLY_ABSENT
        )
        kind = "softmax" if is_high else None
    if are_shares:
        return lambda given: given[:, :last] if kind == "softmax" else given
    if kind == "softmax":
        return lambda logits: np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))[:, :last]
    if kind is None and np.median(scores) > _MOSTLY_ABSENT:
        _ask("how the logits become scores", "scores=softmax, whose last class is no object, or scores=sigmoid")
    return lambda logits: np.exp(-np.logaddexp(0, -logits))


def _settled(head: DetectorHead | None, question: Callable[[DetectorHead], Answer]) -> Answer | None:
    """The graph's answer, unless it is a guess."""
    if head is None or not any(head.width(layout) > BOX for layout in LAYOUTS):
        return None
    head.guesses.clear()
    answer = question(head)
    return None if head.guesses else answer


def _ask(doubt: str, settings: str) -> NoReturn:
    raise OptionError(f"the metric detections cannot tell {doubt}; add {settings}, as in --metric detections:KEY=VALUE")


def _count_scores(arrays: Sequence[Array], layout: str) -> int:
    """How many of the numbers that follow the box always lie between 0 and 1."""
    if len({array.shape[LAYOUTS[layout]] for array in arrays}) > 1:
        return 0
    numbers = (_by_candidate(array, layout)[..., BOX:] for array in arrays)
    are_scores = np.all([((own >= 0) & (own <= 1)).all((0, 1)) for own in numbers], 0)
    return int(np.append(are_scores, False).argmin())


def _by_candidate(array: Array, layout: str) -> Array:
    return np.moveaxis(array, LAYOUTS[layout], 2)


def _best_classes(corners: Array, scores: Array) -> Boxes:
    return Boxes(corners, scores.max(1), scores.argmax(1))


def _width(arrays: Sequence[Array]) -> int:
    """The length of the last axis, or 0 if that differs between the feeds."""
    widths = {array.shape[-1] if array.ndim else 0 for array in arrays}
    return widths.pop() if len(widths) == 1 else 0


def _rows_of(runs: Sequence[Outputs], name: str) -> Array:
    return np.concatenate([run[name].reshape(-1, run[name].shape[-1]) for run in runs])


def _only(names: Sequence[str], is_likely: Callable[[str], object] = bool) -> str | None:
    """The one name, or else the one that is likely."""
    names = names if len(names) == 1 else list(filter(is_likely, names))
    return names[0] if len(names) == 1 else None


def _are_whole(array: Array) -> bool:
    return array.dtype.kind in "iuf" and bool((array == np.rint(array)).all())


def _are_shares(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(((array >= 0) & (array <= 1)).all())
