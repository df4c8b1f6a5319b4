"""Reads from the graph how a detector's output is laid out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import inputs
from onnxkit.analysis.origins import (
    ARITHMETIC,
    CHANNELS_FIRST,
    CHANNELS_LAST,
    CONVOLUTIONS,
    Place,
    is_channel_axis,
    origins,
)
from onnxkit.errors import OptionError
from onnxkit.graph import constants
from onnxkit.graph.tensors import shape_of
from onnxkit.shapes.facts import Facts

BOX = 4
"""How many numbers a box has. They come first, then perhaps an objectness, the classes' scores, and any others."""
LAYOUTS = {"rows": 2, "columns": 1}
"""For what each candidate is, the axis that holds its numbers."""
_PROBABILITIES = ("Sigmoid", "Softmax", "HardSigmoid")
_KEEPS_PROBABILITIES = ("Mul", "Sqrt")
_KEEPS_CORNERS = frozenset({"Mul", "Div", "Clip", "Min", "Max", "Relu", "Round"})


@dataclass(frozen=True)
class DetectorHead:
    """Chooses each setting of `nms` that the user has left out, and notes in `guesses` what the graph leaves open."""

    facts: Facts
    output: ir.Value
    guesses: list[str]

    def layout(self, classes: int | None) -> str:
        least = BOX + (classes or 1)
        widths = {name: self.width(name) for name in LAYOUTS if self.width(name) >= least}
        if not widths:
            raise OptionError(f"nms needs a fixed axis of {least} or more numbers: a box, and then the scores")
        clues = (
            list(widths),
            [name for name in widths if self._is_probability(name, BOX) and not self._is_probability(name, 0)],
            [name for name in widths if self._makers(name, BOX - 1) != self._makers(name, BOX)],
            [name for name in widths if self._holds_channels(name)],
            [name for name in widths if classes is not None and widths[name] in (least, least + 1)],
        )
        for candidates in clues:
            if len(candidates) == 1:
                return candidates[0]
        layout = min(widths, key=widths.__getitem__)
        self.guesses.append(f"nms takes the boxes to be the {layout}; layout=rows or layout=columns settles it")
        return layout

    def width(self, layout: str) -> int:
        """How many numbers each candidate has, or 0 if that is not fixed."""
        size = (self.facts[self.output].shape or ())[LAYOUTS[layout]]
        return size if isinstance(size, int) else 0

    def objectness(self, layout: str, classes: int | None) -> bool:
        """Whether the fifth number scales the scores. By custom it does if the boxes are the rows."""
        scores = self._probabilities(layout)
        if self.width(layout) == BOX + (classes or 1) or scores == (classes or 1):
            return False
        if classes is not None and scores == classes + 1:
            return True
        is_customary = layout == "rows"
        if scores:
            found = self._has_objectness(layout)
            is_settled = found == is_customary
        else:
            found = None
            is_settled = is_customary and classes is not None and self.width(layout) == BOX + 1 + classes
        chosen = is_customary if found is None else found
        if not is_settled:
            role = "an objectness" if chosen else "the score of a class"
            self.guesses.append(f"nms takes the fifth number to be {role}; objectness=0 or objectness=1 settles it")
        return chosen

    def classes(self, layout: str, has_objectness: bool) -> int:
        if (scores := self._probabilities(layout)) > has_objectness:
            first = self._makers(layout, BOX + has_objectness)
            count = sum(
                self._makers(layout, position) == first for position in range(BOX + has_objectness, BOX + scores)
            )
            if count < scores - has_objectness:
                self.guesses.append(
                    f"nms takes only the first {count} probabilities to be scores; classes=N settles it"
                )
            return count
        count = self.width(layout) - BOX - has_objectness
        if count > 1:
            self.guesses.append(
                f"nms takes the last {count} numbers to be scores, and none to be keypoints or mask coefficients; "
                "classes=N settles it"
            )
        return count

    def boxes(self, layout: str) -> str:
        """The form of a box: `xyxy` if a distance is taken from a point for one corner, and added for the other."""
        first, second = (self._last_arithmetic(Place(self.output, LAYOUTS[layout], position)) for position in (0, 2))
        while first and _ops(first) == _ops(second):  # both corners may be shifted alike, as out of a letterbox
            first, second = self._before_shift(first), self._before_shift(second)
        if "Sub" in _ops(first) and "Add" in _ops(second):
            return "xyxy"
        if any(map(_mixes_box, first | self._origins(layout, 0, _KEEPS_CORNERS))):
            self.guesses.append(
                "nms takes a box to be a centre and a size, but a matrix mixes its numbers; "
                "boxes=xywh or boxes=xyxy settles it"
            )
        if self.is_undecoded(layout):
            self.guesses.append(
                "nms takes the boxes to be decoded, but they come straight from the layers of several grids; "
                "decode them first, or say boxes=xywh"
            )
        return "xywh"

    def is_undecoded(self, layout: str) -> bool:
        """Whether the boxes come straight from the layers of several grids."""
        makers = self._origins(layout, 0, set())
        return len(makers) > 1 and all(place.op in CONVOLUTIONS for place in makers)

    def _last_arithmetic(self, place: Place) -> set[Place]:
        """What computes a coordinate, before it is scaled or clipped."""
        return origins(self.facts, place, _KEEPS_CORNERS)

    def _before_shift(self, places: set[Place]) -> set[Place]:
        """What computes a coordinate before a constant was added or subtracted. It is empty if none was."""
        found: set[Place] = set()
        for place in places:
            node = place.value.producer()
            if node is not None and place.op in ("Add", "Sub"):
                computed = [value for value in inputs(node) if constants.tensor_of(value) is None]
                if len(computed) == 1:
                    found |= self._last_arithmetic(_factor(self.facts, place, computed[0]))
        return found

    def _has_objectness(self, layout: str) -> bool | None:
        """Heads with anchors compute the box and all scores in one layer, and have one. Heads with a layer for the
        boxes and another for the classes have one only if a third computes it."""
        fifth = self._makers(layout, BOX)
        if fifth != self._makers(layout, BOX + 1):
            return True
        box_layers, score_layers = self._layers(layout, 0), self._layers(layout, BOX)
        shares_layer = bool(box_layers & score_layers)
        before_scaling = self._origins(layout, 0, ARITHMETIC.difference(_PROBABILITIES))
        shares_sigmoid = any(place.value in fifth for place in before_scaling)
        if layout == "columns":
            return None if shares_layer and shares_sigmoid else False
        if shares_layer or shares_sigmoid:
            return True
        return False if box_layers and score_layers else None

    def _probabilities(self, layout: str) -> int:
        """How many of the numbers that follow the box are probabilities."""
        end = BOX
        while end < self.width(layout) and self._is_probability(layout, end):
            end += 1
        return end - BOX

    def _is_probability(self, layout: str, position: int) -> bool:
        return _is_probability(self.facts, Place(self.output, LAYOUTS[layout], position))

    def _holds_channels(self, layout: str) -> bool:
        return any(is_channel_axis(self.facts, place) for place in self._origins(layout, BOX, ARITHMETIC))

    def _makers(self, layout: str, position: int) -> set[ir.Value]:
        """The values that this number of a candidate is copied from."""
        return {place.value for place in self._origins(layout, position, set())}

    def _layers(self, layout: str, position: int) -> set[ir.Value]:
        found = self._origins(layout, position, ARITHMETIC)
        return {place.value for place in found if place.op in CHANNELS_FIRST | CHANNELS_LAST}

    def _origins(self, layout: str, position: int, through: set[str] | frozenset[str]) -> set[Place]:
        return origins(self.facts, Place(self.output, LAYOUTS[layout], position), through)


def _ops(places: set[Place]) -> set[str]:
    return {place.op for place in places}


def _mixes_box(place: Place) -> bool:
    """Whether a constant matrix makes four numbers of four, as it does to turn a centre and a size into corners."""
    node = place.value.producer()
    if node is None or place.op != "MatMul":
        return False
    matrices = filter(None, map(constants.tensor_of, inputs(node)))
    return any(
        shape_of(matrix) == (BOX, BOX) and np.isin(matrix.numpy(), (-1, -0.5, 0, 0.5, 1)).all() for matrix in matrices
    )


def _is_probability(facts: Facts, start: Place) -> bool:
    """Whether the numbers come from a Sigmoid or a Softmax, are products of such, or are a constant objectness of 1."""
    pending = [start]
    seen = {start}
    for place in pending:
        for source in origins(facts, place):
            if source.op in _KEEPS_PROBABILITIES and (node := source.value.producer()) is not None:
                factors = {_factor(facts, source, operand) for operand in node.inputs if operand is not None}
                pending += factors - seen
                seen |= factors
            elif source.op not in _PROBABILITIES and not _is_one(source.value):
                return False
    return True


def _factor(facts: Facts, product: Place, operand: ir.Value) -> Place:
    is_alike = facts[operand].shape == facts[product.value].shape
    return product._replace(value=operand) if is_alike else Place(operand, None)


def _is_one(value: ir.Value) -> bool:
    tensor = constants.tensor_of(value)
    node = value.producer()
    if node is not None and node.op_type == "ConstantOfShape":
        tensor = node.attributes.get_tensor("value")
    return tensor is not None and bool(np.all(tensor.numpy() == 1))
