"""Carries the batch through If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.passes.edit.dynamic.rows import Place, Rows
from onnxkit.passes.edit.dynamic.walker import Walker, built, scan_axes, with_size
from onnxkit.shapes.polynomial import exact_quotient

_DECIDES = "takes one course for all rows, but decides it from their data"


def mend_bodies(walker: Walker, rows: Rows, node: ir.Node) -> None:
    if any(value in rows.places for value in node.inputs[: {"If": 1, "Loop": 2}.get(node.op_type, 0)]):
        walker.refuse(node, _DECIDES)
    results = (_branches if node.op_type == "If" else _iterations)(walker, rows, node)
    for value, (place, inner) in ((node.outputs[index], it) for index, it in results.items()):
        rows.places[value] = place
        if (shape := walker.b.shape(value)) is not None:
            size = walker.shape(inner)[rows.places[inner].axis]
            walker.known(value, with_size(shape, place.axis, size))


def _branches(walker: Walker, rows: Rows, node: ir.Node) -> dict[int, tuple[Place, ir.Value]]:
    bodies, found = walker.live_bodies(node), {}
    for body in bodies:
        walker.visit(body)
    for index in range(len(node.outputs)):
        results = [body.outputs[index] for body in bodies]
        if (leader := next((it for it in results if it in rows.places), None)) is not None:
            is_alike = len({walker.b.rank(it) for it in results}) == 1
            place = rows.places[leader] if is_alike else Place(0)
            for body in bodies:
                found[index] = place, _return_in(walker, rows, body, index, place)
    return found


def _iterations(walker: Walker, rows: Rows, node: ir.Node) -> dict[int, tuple[Place, ir.Value]]:
    (body,), is_loop, axes = walk.subgraphs(node), node.op_type == "Loop", scan_axes(walker.b, node)
    start, states = 2 * is_loop, len(body.inputs) - 2 * is_loop - len(axes)
    carried = dict(zip(body.inputs[start : start + states], body.outputs[is_loop:], strict=False))
    given = {formal for formal, value in zip(body.inputs, node.inputs, strict=False) if value in rows.places}
    reached = _reached(body, {*given, *filter(None, rows.places)}, carried)
    for position, formal in ((at, it) for at, it in enumerate(body.inputs) if it in reached):
        value = built(node.inputs[position])
        place = rows.places.get(value)
        if formal not in carried:
            along, place = axes[position - states] % len(walker.shape(value)), built(place)
            if place.axis == along:
                walker.refuse(node, "scans along the batch")
            place = replace(place, axis=place.axis - (place.axis > along))
        elif place is None:
            if rows.old_size not in (shape := walker.shape(value)):
                walker.refuse(node, f"carries {value.name!r}, which has no axis for the batch")
            walker.set_input(node, position, rows.fitted(value, place := Place(shape.index(rows.old_size)), 1))
        rows.places[formal] = place
    walker.enter_loop(node, body)
    walker.visit(body)
    if is_loop and body.outputs[0] in rows.places:
        walker.refuse(node, _DECIDES)
    found = {}
    for index, formal in ((at, it) for at, it in enumerate(carried) if it in reached):
        found[index] = rows.places[formal], _return_in(walker, rows, body, is_loop + index, rows.places[formal])
    stacked = body.outputs[is_loop + states :]
    for index, value in ((at, it) for at, it in enumerate(stacked) if it in rows.places):
        place, along = rows.places[value], walker.b.attribute(node, "scan_output_axes", [0] * len(stacked))[index]
        shift = place.axis >= along % (len(walker.shape(value)) + 1)
        found[states + index] = replace(place, axis=place.axis + shift), value
    return found


def _reached(body: ir.Graph, sources: Collection[ir.Value], carried: dict[ir.Value, ir.Value]) -> set[ir.Value]:
    """The values whose data depends on these in some iteration."""
    found = set(sources)
    while True:
        found = walk.descendants(body, found, walk.data_operands)
        if not (further := {formal for formal, result in carried.items() if result in found} - found):
            return found
        found |= further


def _return_in(walker: Walker, rows: Rows, body: ir.Graph, index: int, place: Place) -> ir.Value:
    old, b = body.outputs[index], walker.rewriter.inside(body)
    if rows.places.get(old) == place:
        return old
    b.node = body[-1] if len(body) else walker.facts.owners[body]
    size = rows.row_shape(old)[place.axis]
    length = size if old in rows.places else exact_quotient(size, rows.old_size) or 1
    walker.rewriter.rewire(body, index, new := b.Identity(rows.fitted(old, place, length)))
    new.type, rows.places[new] = old.type, place
    return new
