"""Inline SVG: a few nodes as a graph, and a line chart."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from onnxkit.report.markup import Markup, tag
from onnxkit.report.section import Curve
from onnxkit.rewrite.record import NodeSketch

MOST_NODES = 14
_MOST_INPUTS = 6
_LONGEST_LABEL = 18
_LETTER, _HEIGHT, _ROW, _GAP = 7.3, 24, 50, 14


@dataclass
class _SketchBox:
    text: str
    title: str
    kind: str
    sources: list[_SketchBox]
    level: int = 0
    x: float = 0

    @property
    def width(self) -> float:
        return len(self.text) * _LETTER + 16

    @property
    def top(self) -> float:
        return 2 + self.level * _ROW


def graph(nodes: Sequence[NodeSketch]) -> Markup:
    """A drawing of the last nodes of the list, with the tensors that enter and leave them."""
    boxes = _boxes(nodes[-MOST_NODES:])
    rows: defaultdict[int, list[_SketchBox]] = defaultdict(list)
    for box in boxes:
        rows[box.level].append(box)
    widths = {level: sum(box.width + _GAP for box in row) for level, row in rows.items()}
    width = max(widths.values()) + 120  # with room for the edges that go round
    for level, row in sorted(rows.items()):
        row.sort(key=_centre_of_sources)
        left = (width - widths[level]) / 2
        for box in row:
            box.x = left + (box.width + _GAP) / 2
            left += box.width + _GAP
    edges = [_edge(source, box, rows) for box in boxes for source in box.sources]
    height = max(rows) * _ROW + _HEIGHT + 4
    return tag("svg", *edges, *map(_shape, boxes), width=round(width), viewBox=f"0 0 {width:.0f} {height}", role="img")


def _centre_of_sources(box: _SketchBox) -> float:
    return sum(source.x for source in box.sources) / len(box.sources) if box.sources else math.inf


def _boxes(nodes: Sequence[NodeSketch]) -> list[_SketchBox]:
    boxes: list[_SketchBox] = []
    sources: dict[str, _SketchBox] = {}
    for node in nodes:
        names = list(dict.fromkeys(node.inputs))
        shown = [name for index, name in enumerate(names) if index < _MOST_INPUTS or name in sources]
        level = 1 + max((sources[name].level for name in shown if name in sources), default=0)
        for name in shown:
            if name not in sources:
                sources[name] = _SketchBox(
                    _short(name), name, "constant" if name in node.constants else "tensor", [], level - 1
                )
                boxes.append(sources[name])
        boxes.append(
            _SketchBox(node.op.rpartition("::")[2], node.description, "op", [sources[name] for name in shown], level)
        )
        sources.update(dict.fromkeys(node.outputs, boxes[-1]))
    read = {name for node in nodes for name in node.inputs}
    for name in (name for node in nodes for name in node.outputs[:_MOST_INPUTS] if name and name not in read):
        boxes.append(_SketchBox(_short(name), name, "tensor", [sources[name]], sources[name].level + 1))
    return boxes


def _short(name: str) -> str:
    """The end of a long name, where exporters put its telling part."""
    return name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :]


def _shape(box: _SketchBox) -> Markup:
    corner = 4 if box.kind == "op" else _HEIGHT / 2
    frame = tag("rect", x=box.x - box.width / 2, y=box.top, width=box.width, height=_HEIGHT, rx=corner)
    return tag("g", tag("title", box.title), frame, tag("text", box.text, x=box.x, y=box.top + 16), class_=box.kind)


def _edge(source: _SketchBox, target: _SketchBox, rows: dict[int, list[_SketchBox]]) -> Markup:
    """An edge that skips rows passes to the left of their boxes."""
    points = [(source.x, source.top + _HEIGHT), (target.x, target.top)]
    if between := [box for level in range(source.level + 1, target.level) for box in rows[level]]:
        lane = min(box.x - box.width / 2 for box in between) - 6 - 4 * min(target.level - source.level, 12)
        points[1:1] = [(lane, source.top + _ROW), (lane, target.top - _ROW + _HEIGHT)]
    steps = (
        f"C{x0:.0f} {(y0 + y1) / 2:.0f} {x1:.0f} {(y0 + y1) / 2:.0f} {x1:.0f} {y1:.0f}"
        for (x0, y0), (x1, y1) in pairwise(points)
    )
    return tag("path", d=f"M{points[0][0]:.0f} {points[0][1]:.0f}{''.join(steps)}")


def line_chart(curve: Curve) -> Markup:
    """A chart of the curve. Its vertical axis is logarithmic when the values span more than two decades."""
    points = {index: point for index, point in enumerate(curve.points) if all(map(math.isfinite, point))}
    if not points:
        return Markup()
    xs, ys = zip(*points.values(), strict=True)
    is_log = min(ys) > 0 and max(ys) > 100 * min(ys)
    left, right, top, bottom = 76, 540, 12, 212

    def place(x: float, y: float) -> tuple[float, float]:
        low, high, value = map(math.log if is_log else float, (min(ys), max(ys), y))
        across = (x - min(xs)) / (max(xs) - min(xs) or 1)
        up = (value - low) / (high - low or 1)
        return left + 8 + across * (right - left - 16), bottom - 8 - up * (bottom - top - 16)

    placed = {index: place(*point) for index, point in points.items()}
    parts = [
        tag("path", d=f"M{left} {top}V{bottom}H{right}"),
        tag("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in placed.values())),
        *(tag("text", f"{x:.4g}", x=place(x, min(ys))[0], y=bottom + 16) for x in sorted({min(xs), max(xs)})),
        *(tag("text", f"{y:.2g}", x=left - 30, y=place(min(xs), y)[1] + 4) for y in sorted({min(ys), max(ys)})),
        tag("text", curve.x_label, x=(left + right) / 2, y=bottom + 34),
        tag(
            "text",
            f"{curve.y_label} (log)" if is_log else curve.y_label,
            transform=f"translate(12 {(top + bottom) / 2}) rotate(-90)",
        ),
    ]
    for index, (x, y) in placed.items():
        title = tag("title", "{:.4g}, {:.3g}".format(*points[index]))
        is_marked = index == curve.marked
        parts.append(tag("circle", title, cx=x, cy=y, r=6 if is_marked else 3, class_="marked" if is_marked else ""))
    return tag("svg", *parts, width=560, viewBox="0 0 560 254", role="img", class_="curve")
