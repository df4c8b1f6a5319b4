"""The error of each inner tensor, as `compare --layers` and `debug` report it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxkit.engines.session import Feed, RunError
from onnxkit.graph import walk
from onnxkit.metrics.tolerance import Difference
from onnxkit.report.section import Curve, Section, Table, finite
from onnxkit.shapes.concrete import ConcreteShapes
from onnxkit.shapes.facts import Facts
from onnxkit.terminal import progress

_TENSORS_PER_RUN = 256
_ELEMENTS_PER_RUN = 1 << 26
"""All of a model's tensors at once might not fit in memory."""
_ROWS = 4
"""The table shows the first tensor that differs, and a few before it."""

CompareTensors = Callable[[Sequence[str]], Mapping[str, Difference]]
"""Runs both sides with these tensors as their outputs. Raises RunError."""


def layers_section(original: ir.Model, other: ir.Model, feed: Feed, compare: CompareTensors) -> Section:
    """Compare the tensors that have the same name in both models, in the original's order."""
    ours, theirs = _computed(original), _computed(other)
    errors: dict[str, Difference] = {}
    try:
        shared = [value for name, value in ours.items() if name in theirs]
        with progress("comparing layers", len(shared), "tensor") as bar:
            for names in _batches(shared, ConcreteShapes(Facts(original.graph), feed)):
                found = compare(names)
                errors |= {name: found[name] for name in names}
                bar.update(len(names))
    except RunError as error:
        if all(difference.passed for difference in errors.values()):
            return Section("layers", "layers", [f"they cannot be compared: {error}"], data={"error": str(error)})

    names = list(errors)
    first = next((number for number, name in enumerate(names) if not errors[name].passed), None)
    points = [(number, error.relative_l2) for number, error in enumerate(errors.values())]
    curve = Curve("tensor, in the graph's order", "relative L2 error", points, first)
    listed = [
        {"tensor": name, "node": _source(ours[name]), "relative_l2": finite(error.relative_l2), "passed": error.passed}
        for name, error in errors.items()
    ]
    if first is None:
        line = f"the {len(names)} tensors that have the same name in both models agree"
        data = {"agreeing": len(names), "first_difference": None, "errors": listed}
        return Section("layers", "layers", [line], curve=curve, data=data)

    name, last_rows = names[first], names[: first + 1][-_ROWS:]
    rows = [[row, _source(ours[row]), _source(theirs[row]), str(errors[row])] for row in last_rows]
    return Section(
        "layers",
        "layers",
        [f"the models part at {name!r}, after {first} tensors that agree: {errors[name]}"],
        [Table(["tensor", "in the original", "in the result", "difference"], rows)],
        curve,
        {"agreeing": first, "first_difference": name, "reason": str(errors[name]), "errors": listed},
    )


def _batches(values: Sequence[ir.Value], shapes: ConcreteShapes) -> Iterator[list[str]]:
    batch: list[str] = []
    elements = 0
    for value in values:
        count = math.prod(size or 1 for size in shapes[value] or ())
        if batch and (len(batch) == _TENSORS_PER_RUN or elements + count > _ELEMENTS_PER_RUN):
            yield batch
            batch, elements = [], 0
        batch.append(value.name or "")
        elements += count
    if batch:
        yield batch


def _computed(model: ir.Model) -> dict[str, ir.Value]:
    nodes = (node for node in model.graph if node.op_type != "Constant")
    return {value.name: value for node in nodes for value in node.outputs if value.name}


def _source(value: ir.Value) -> str:
    node = value.producer()
    assert node is not None
    return walk.describe(node) if node.name else walk.op_name(node)
