"""Loop and Scan: written out where the count is known, and else each as the other."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.failures import never_fails
from onnxkit.analysis.operands import inputs
from onnxkit.graph import marks, walk
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.signatures import padded_inputs, require
from onnxkit.rules.lowering.sizes import fixed_size, known_shape, known_type, reshaped, size_of, size_vector
from onnxkit.rules.lowering.steps import StepResult, flipped, stacked, unrolled
from onnxkit.shapes import dims

_MOST_UNROLLED_NODES = 8192


def inlinable_body(b: Builder, node: ir.Node, name: str = "body") -> ir.Graph:
    body: ir.Graph = b.attribute(node, name)
    has_extras = any(marks.EXTRA_FIELDS in graph.meta for graph in walk.graphs(body))
    require(not has_extras, "its body holds sparse initializers or quantisation notes")
    return body


def _require_few(body: ir.Graph, count: int) -> None:
    size = count * max(1, sum(1 for _ in walk.nodes(body)))
    require(size <= _MOST_UNROLLED_NODES, f"written out, it would have more than {_MOST_UNROLLED_NODES} nodes")


def _shaped_for(b: Builder, value: ir.Value, parameter: ir.Value) -> ir.Value:
    """A body takes its counter and its condition as scalars, unless it declares them as vectors."""
    return reshaped(b, value, *[1] * len(parameter.shape or ()))


def _loop_parts(b: Builder, node: ir.Node) -> tuple[ir.Graph, ir.Value | None, ir.Value, list[ir.Value]]:
    """The body, the count, the first condition and the first states."""
    count, condition, *states = padded_inputs(node, max(2, len(node.inputs)))
    body = inlinable_body(b, node)
    is_fit = len(body.inputs) == len(states) + 2 and len(body.outputs) == len(node.outputs) + 1
    require(is_fit, "its body does not fit its inputs and outputs")
    return body, count, condition or b.constant(True), states


def unrolled_loop(b: Builder, node: ir.Node) -> list[ir.Value]:
    body, count, condition, states = _loop_parts(b, node)
    given = [None] if count is None else b.elements(count) or []
    require(len(given) == 1 and isinstance(given[0], int | None), "its count is not known")
    limit = given[0] if isinstance(given[0], int) else None
    rows: list[list[ir.Value]] = []
    while (limit is None or len(rows) < limit) and b.elements(condition) != [0]:
        _require_few(body, len(rows) + 1)
        counter = _shaped_for(b, b.constant(len(rows), ir.DataType.INT64), body.inputs[0])
        goes_on, *results = b.inline(body, counter, _shaped_for(b, b.constant(True), body.inputs[1]), *states)
        after, row = results[: len(states)], results[len(states) :]
        if b.elements(condition) != [1]:
            may_overrun = limit is not None and not row and never_fails(b, body)
            require(may_overrun, "the data decide how often it runs, and its body cannot be run in vain")
            _require_few(body, limit or 0)
            after = chosen(b, condition, after, states)
            goes_on = b.And(reshaped(b, condition), reshaped(b, goes_on))
        condition, states = goes_on, after
        rows.append(row)
    require(rows or len(states) == len(node.outputs), "it never runs, so its stacked outputs have no sizes")
    return [*states, *(stacked(b, column) for column in zip(*rows, strict=True))]


def chosen(
    b: Builder, condition: ir.Value, if_true: Sequence[ir.Value], if_false: Sequence[ir.Value]
) -> list[ir.Value]:
    """One of each pair, by a condition of one element."""
    results = []
    for one, other in zip(if_true, if_false, strict=True):
        require(known_shape(b, one) == known_shape(b, other), "the shapes of its results may depend on its condition")
        flag = reshaped(b, condition) if len(known_shape(b, condition)) > len(known_shape(b, one)) else condition
        results.append(one if one is other else b.Where(flag, one, other))
    return results


@lowering("Loop")
def lower_loop_by_unrolling(b: Builder, node: ir.Node) -> Replacement:
    """A Loop with a known count is its body that many times, up to 8192 nodes.

    If the data may end it early, Wheres keep the states from then on. It must then stack nothing, and never fail.
    """
    return unrolled_loop(b, node)


@lowering("Loop")
def lower_loop_as_scan(b: Builder, node: ir.Node) -> Replacement:
    """A Loop that runs its full count, at least once, and whose states keep their shapes, is a Scan over a Range."""
    body, count, condition, states = _loop_parts(b, node)
    if count is None or b.elements(condition) != [1]:
        return None
    require(_is_positive(b, count), "it may run no step, which a Scan cannot")

    def build(*given: ir.Value) -> list[ir.Value]:
        *before, counter = given
        settings = _shaped_for(b, counter, body.inputs[0]), _shaped_for(b, b.constant(True), body.inputs[1])
        goes_on, *results = b.inline(body, *settings, *before)
        require(b.elements(goes_on) == [1], "the data decide how often it runs")
        for old, new in zip(before, results, strict=False):
            require(known_shape(b, old) == known_shape(b, new), "the shapes of its states may change")
        return results

    described = [(known_type(b, state), known_shape(b, state)) for state in states]
    step = b.body([*described, (ir.DataType.INT64, ())], build)
    counters = b.Range(0, reshaped(b, count), 1)
    return b.Scan(*states, counters, body=step, num_scan_inputs=1, outputs=len(node.outputs))


def _is_positive(b: Builder, count: ir.Value) -> bool:
    return any(dims.at_least(size, 1) for size in b.elements(count) or ())


class _Scan:
    """A Scan's operands and results, with time on the first axis and running forwards."""

    def __init__(self, b: Builder, node: ir.Node) -> None:
        self._b, self._node, self.body = b, node, inlinable_body(b, node)
        given, scanned = inputs(node), b.attribute(node, "num_scan_inputs")
        is_fit = len(self.body.inputs) == len(given) >= scanned > 0 and len(self.body.outputs) == len(node.outputs)
        require(is_fit, "its body does not fit its inputs and outputs")
        self.states, self.sequences = given[:-scanned], []
        for sequence, (axis, is_reverse) in zip(given[-scanned:], self._settings("input", scanned), strict=True):
            sequence = self._moved(sequence, axis, 0)
            self.sequences.append(flipped(b, sequence) if is_reverse else sequence)

    def step(self, states: list[ir.Value], slices: list[ir.Value]) -> StepResult:
        results = self._b.inline(self.body, *states, *slices)
        return StepResult(results[: len(states)], results[len(states) :])

    def results(self, last: StepResult) -> list[ir.Value]:
        settings = self._settings("output", len(last.outputs))
        outputs = [
            self._moved(flipped(self._b, output) if is_reverse else output, 0, axis)
            for output, (axis, is_reverse) in zip(last.outputs, settings, strict=True)
        ]
        return [*last.states, *outputs]

    def _settings(self, side: str, count: int) -> list[tuple[int, int]]:
        axes = self._b.attribute(self._node, f"scan_{side}_axes") or [0] * count
        directions = self._b.attribute(self._node, f"scan_{side}_directions") or [0] * count
        require(len(axes) == len(directions) == count, f"its settings do not fit its {side}s")
        return list(zip(axes, directions, strict=True))

    def _moved(self, x: ir.Value, source: int, target: int) -> ir.Value:
        if source == target:
            return x
        order = list(range(rank := len(known_shape(self._b, x))))
        order.insert(target % rank, order.pop(source))
        return self._b.Transpose(x, perm=order)


@lowering("Scan")
def lower_scan_by_unrolling(b: Builder, node: ir.Node) -> Replacement:
    """A Scan over a fixed length is its body that many times, up to 8192 nodes."""
    if b.opset < 9:
        return None
    scan = _Scan(b, node)
    require(length := fixed_size(b, scan.sequences[0], 0), "it scans an empty axis")
    _require_few(scan.body, length)
    return scan.results(unrolled(b, scan.step, scan.states, scan.sequences, length))


@lowering("Scan")
def lower_batched_scan(b: Builder, node: ir.Node) -> Replacement:
    """At opset 8 a Scan has a batch axis. With fixed sizes and full lengths, it is written out for each entry."""
    if b.opset >= 9:
        return None
    require(node.inputs[0] is None and not any(b.attribute(node, "directions", ())), "it has lengths or runs backwards")
    scan = _Scan(b, node)
    batch, length = (fixed_size(b, scan.sequences[0], axis) for axis in (0, 1))
    require(batch * length, "it scans an empty tensor")
    _require_few(scan.body, batch * length)
    rows = []
    for entry in range(batch):
        states, sequences = ([b.Gather(x, entry) for x in group] for group in (scan.states, scan.sequences))
        rows.append(scan.results(unrolled(b, scan.step, states, sequences, length)))
    return [stacked(b, column) for column in zip(*rows, strict=True)]


@lowering("Scan")
def lower_scan_as_loop(b: Builder, node: ir.Node) -> Replacement:
    """A Scan is a Loop whose body gathers its slices."""
    if b.opset < 9:
        return None
    scan = _Scan(b, node)

    def build(counter: ir.Value, condition: ir.Value, *states: ir.Value) -> list[ir.Value]:
        after, outputs = scan.step(list(states), [b.Gather(sequence, counter) for sequence in scan.sequences])
        return [condition, *after, *outputs]

    described = [(known_type(b, state), known_shape(b, state)) for state in scan.states]
    body = b.body([(ir.DataType.INT64, ()), (ir.DataType.BOOL, ()), *described], build)
    count = b.Squeeze(size_vector(b, size_of(b, scan.sequences[0], 0)), axes=[0])
    results = b.Loop(count, np.array(True), *scan.states, body=body, outputs=len(node.outputs))
    return scan.results(StepResult(list(results[: len(described)]), list(results[len(described) :])))
