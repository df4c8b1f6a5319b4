"""Carries the batch through If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.passes.edit.dynamic.rows import BatchPlace, Rows
from onnxkit.passes.edit.dynamic.walker import Walker, built, scan_axes, with_size
from onnxkit.shapes.polynomial import exact_quotient

_DECIDES = "takes one course for all rows, but decides it from their data"
_CONTROL_INPUTS = {"If": 1, "Loop": 2, "Scan": 0}
"""How many of an op's first inputs decide its course."""
_Results = dict[int, tuple[BatchPlace, ir.Value]]
"""By the index of a node's output: where it has the batch, and the value that a body returns for it."""


def mend_bodies(walker: Walker, rows: Rows, node: ir.Node) -> None:
    if any(value in rows.places for value in node.inputs[: _CONTROL_INPUTS[node.op_type]]):
        walker.refuse(node, _DECIDES)
    results = _branches(walker, rows, node) if node.op_type == "If" else _iterations(walker, rows, node)
    for index, (place, inner) in results.items():
        output = node.outputs[index]
        rows.places[output] = place
        if (shape := walker.b.shape(output)) is not None:
            size = walker.shape(inner)[rows.places[inner].axis]
            walker.known(output, with_size(shape, place.axis, size))


def _branches(walker: Walker, rows: Rows, node: ir.Node) -> _Results:
    bodies = walker.live_bodies(node)
    for body in bodies:
        walker.visit(body)
    found: _Results = {}
    for index in range(len(node.outputs)):
        results = [body.outputs[index] for body in bodies]
        batched = [result for result in results if result in rows.places]
        if not batched:
            continue
        has_one_rank = len({walker.b.rank(result) for result in results}) == 1
        place = rows.places[batched[0]] if has_one_rank else BatchPlace(0)
        for body in bodies:
            found[index] = place, _return_in(walker, rows, body, index, place)
    return found


def _iterations(walker: Walker, rows: Rows, node: ir.Node) -> _Results:
    (body,) = walk.subgraphs(node)
    scanned_axes = scan_axes(walker.b, node)
    # A Loop's body takes a counter and a condition before its states, and returns a condition before them.
    first_input, first_output = (2, 1) if node.op_type == "Loop" else (0, 0)
    states = body.inputs[first_input : len(body.inputs) - len(scanned_axes)]
    carried = dict(zip(states, body.outputs[first_output:], strict=False))
    given = {formal for formal, value in zip(body.inputs, node.inputs, strict=False) if value in rows.places}
    reached = _reached(body, {*given, *filter(None, rows.places)}, carried)
    for position, formal in enumerate(body.inputs):
        if formal in reached and formal in carried:
            rows.places[formal] = _place_of_state(walker, rows, node, position)
        elif formal in reached:
            rows.places[formal] = _place_of_slice(walker, rows, node, position, scanned_axes[position - len(states)])
    walker.enter_loop(node, body)
    walker.visit(body)
    if node.op_type == "Loop" and body.outputs[0] in rows.places:
        walker.refuse(node, _DECIDES)
    found: _Results = {}
    for index, formal in enumerate(carried):
        if formal in reached:
            place = rows.places[formal]
            found[index] = place, _return_in(walker, rows, body, first_output + index, place)
    stacked = body.outputs[first_output + len(states) :]
    stacking_axes = walker.b.attribute(node, "scan_output_axes", [0] * len(stacked))
    for index, value in enumerate(stacked):
        if value in rows.places:
            place = rows.places[value]
            if place.axis >= stacking_axes[index] % (len(walker.shape(value)) + 1):
                place = replace(place, axis=place.axis + 1)
            found[len(states) + index] = place, value
    return found


def _place_of_state(walker: Walker, rows: Rows, node: ir.Node, position: int) -> BatchPlace:
    """Where a carried value has the batch. An initial value that has none is repeated for each row."""
    value = built(node.inputs[position])
    if value in rows.places:
        return rows.places[value]
    shape = walker.shape(value)
    if rows.old_size not in shape:
        walker.refuse(node, f"carries {value.name!r}, which has no axis for the batch")
    place = BatchPlace(shape.index(rows.old_size))
    walker.set_input(node, position, rows.fitted(value, place, 1))
    return place


def _place_of_slice(walker: Walker, rows: Rows, node: ir.Node, position: int, scanned_axis: int) -> BatchPlace:
    """Where each slice of a scanned input has the batch."""
    value = built(node.inputs[position])
    place = built(rows.places.get(value))
    along = scanned_axis % len(walker.shape(value))
    if place.axis == along:
        walker.refuse(node, "scans along the batch")
    return replace(place, axis=place.axis - 1) if place.axis > along else place


def _reached(body: ir.Graph, sources: Collection[ir.Value], carried: dict[ir.Value, ir.Value]) -> set[ir.Value]:
    """The values whose data depends on these in some iteration."""
    found = set(sources)
    while True:
        found = walk.descendants(body, found, walk.data_operands)
        if not (further := {formal for formal, result in carried.items() if result in found} - found):
            return found
        found |= further


def _return_in(walker: Walker, rows: Rows, body: ir.Graph, index: int, place: BatchPlace) -> ir.Value:
    """Have the body return this output with the batch in that place."""
    old = body.outputs[index]
    b = walker.rewriter.inside(body)
    if rows.places.get(old) == place:
        return old
    b.node = body[-1] if len(body) else walker.facts.owners[body]
    size = rows.row_shape(old)[place.axis]
    length = size if old in rows.places else exact_quotient(size, rows.old_size) or 1
    new = b.Identity(rows.fitted(old, place, length))
    walker.rewriter.rewire(body, index, new)
    new.type = old.type
    rows.places[new] = place
    return new
