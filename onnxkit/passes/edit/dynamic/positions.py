"""Mends the nodes that name positions along a freed axis, or counts of them."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.lanes import slice_windows
from onnxkit.analysis.operands import axis_of, first
from onnxkit.passes.edit.dynamic.formulas import multiple_fits
from onnxkit.passes.edit.dynamic.reader import Number, SizeReader
from onnxkit.passes.edit.dynamic.tables import follow_the_exports
from onnxkit.passes.edit.dynamic.walker import built
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim

_END = dims.LARGEST_SIZE
_NEAR = 4
"""A position within this many of the end is likelier to be counted from there."""


def mend_slice(reader: SizeReader, node: ir.Node) -> None:
    b = reader.b
    evidence = reader.evidence
    shape = reader.shape(first(node))
    axes = list(slice_windows(b, node, shape) or ())
    starts, ends = (list(b.sizes(node, name) or ()) for name in ("starts", "ends"))
    steps = b.sizes(node, "steps", [1] * len(axes)) or ()
    start_values, end_values = evidence.arguments(node, "starts"), evidence.arguments(node, "ends")
    # One that takes everything may be a cap on the size as well as a slice to the end.
    takes_all = all(
        (start_values[index][0], steps[index]) == (0, 1) and end_values[index][0] >= evidence.was(shape[axis])
        for index, axis in enumerate(axes)
    )
    for index, axis in enumerate(axes):
        size = shape[axis]
        is_whole = starts[index] == 0 and dims.at_least(steps[index], 1)
        if isinstance(starts[index], int):
            starts[index] = _position(reader, node, "start", start_values[index], size)
        if not isinstance(ends[index], int):
            continue
        values = end_values[index]
        sizes = evidence.values(size)
        if evidence.is_free(size) and dims.at_least(steps[index], 1) and values == sizes[: len(values)]:
            number = Number("end", values, size, size, takes_all, result_axis=axis)
            ends[index] = _END if len(set(values)) > 1 or reader.read(node, number) == size else values[0]
        else:
            ends[index] = _position(reader, node, "end", values, size, axis if is_whole else None)
    if axes:
        reader.set_sizes(node, "starts", dict(enumerate(starts)))
        reader.set_sizes(node, "ends", dict(enumerate(ends)))
        _note_lengths(reader, node, dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True)))


def _note_lengths(reader: SizeReader, node: ir.Node, bounds: dict[int, tuple[Dim, Dim, Dim]]) -> None:
    """Inference allows for sizes so small that the bounds are clamped. Those that follow the size are not."""
    evidence = reader.evidence
    source = reader.shape(first(node))
    shape = list(built(reader.as_inferred(node)))
    is_changed = False
    for axis, (start, end, step) in bounds.items():
        size = source[axis]
        is_capped = isinstance(end, int) and 0 <= end < _END
        is_tail = isinstance(start, int) and start < 0  # which is shorter if the axis is
        is_known = all(isinstance(bound, int) or evidence.is_plain(bound) for bound in (start, end))
        if not evidence.is_free(size) or not isinstance(step, int) or step < 1 or is_capped or is_tail or not is_known:
            continue
        begin, stop = (bound + size if evidence.was(bound) < 0 else bound for bound in (start, end))
        stop = size if dims.at_least(end, _END) else stop
        if 0 <= evidence.was(begin) < evidence.was(stop) <= evidence.was(size):
            shape[axis], is_changed = dims.ceil_divide(stop - begin, step), True
    if is_changed:
        reader.known(reader.results[0], shape)


def _position(
    reader: SizeReader, node: ir.Node, what: str, values: list[int], size: Dim, result_axis: int | None = None
) -> Dim:
    """Read an index or a bound. One that is a fixed way from the end becomes a negative number."""
    evidence, number = reader.evidence, values[0]
    if abs(number) >= _END or (not evidence.is_free(size) and len(set(values)) == 1):
        return number
    was = evidence.was(size)
    alike = evidence.seen_as(abs(number), size) if abs(number) > 2 else []
    if number < 0:
        is_doubtful = bool(alike) or (number < -2 and -number in (was // 2, (was + 1) // 2, was // 3, was // 4))
        likeliest = -alike[0] if alike else None
    else:
        is_doubtful = 0 < number < was + _NEAR and (number > 2 or 2 * number >= was)
        is_near_end = 0 < was - number <= _NEAR and 2 * number > was
        likeliest = size - (was - number) if is_near_end else None
        if alike:
            likeliest = alike[0]
    is_trim = what == "end" and len(values) > 1 and evidence.is_plain(size)
    further = list(multiple_fits(values, size, evidence.values(size)[: len(values)])) if is_trim else []
    reading = reader.read(node, Number(what, values, size, likeliest, is_doubtful, further, result_axis))
    from_the_end = reading - size
    if not isinstance(reading, int) and isinstance(from_the_end, int) and from_the_end < 0:
        return from_the_end
    return reading


def mend_gather(reader: SizeReader, node: ir.Node) -> None:
    """Mend the indices of a Gather, or of an op that takes an index for each element."""
    b = reader.b
    shape = reader.shape(first(node))
    indices = built(node.inputs[1])
    if node.op_type.endswith("ND"):
        skipped = b.attribute(node, "batch_dims", 0)
        depth = (b.shape(indices) or [0])[-1]
        sizes = shape[skipped : skipped + depth] if isinstance(depth, int) else shape
    else:
        sizes = (shape[axis_of(b, node, len(shape)) or 0],)
    if indices in reader.data or not sizes or follow_the_exports(reader, node, 1):
        return
    elements = b.elements(indices)
    if elements is not None and len(set(elements)) <= _NEAR * len(sizes):
        entries = {
            index: _position(reader, node, "index", values, sizes[index % len(sizes)])
            for index, values in enumerate(reader.evidence.elements(node, 1))
            if isinstance(elements[index], int)
        }
        if any(entry != elements[index] for index, entry in entries.items()):
            reader.set_entries(node, 1, indices, entries)
    elif reader.evidence.others and reader.mend_numbers(node, 1, sizes):
        return
    elif any(map(reader.evidence.is_free, sizes)) and not (
        reader.follows_sizes(indices) or reader.is_shown(node, sizes)
    ):
        reader.doubts.add(node, "has indices that are kept, but may follow from the size")


def mend_split(reader: SizeReader, node: ir.Node) -> None:
    b = reader.b
    evidence = reader.evidence
    shape = reader.shape(first(node))
    size = shape[axis_of(b, node, len(shape)) or 0]
    given = b.sizes(node, "split")
    if not given or dims.static(given) is None or not evidence.is_free(size):
        return
    entries = evidence.arguments(node, "split")
    numbers = [values[0] for values in entries]
    # The parts must add up, so one of them takes what the others leave: the last of those that change the most.
    rest = max(
        reversed(range(len(numbers))), key=lambda index: (max(entries[index]) - min(entries[index]), numbers[index])
    )
    parts: dict[int, Dim] = {}
    for index, values in enumerate(entries):
        if index != rest:
            alike = evidence.seen_as(values[0], size) if values[0] > 2 else []
            share = dims.ceil_divide(size, len(numbers)) if len(set(numbers)) == 1 else None
            is_doubtful = values[0] > 2 or 2 * values[0] >= numbers[rest]
            parts[index] = reader.read(node, Number("part", values, size, next(iter(alike), share), is_doubtful))
    parts[rest] = size - sum(parts.values())
    reader.set_sizes(node, "split", parts)
    axis = axis_of(b, node, len(shape)) or 0
    for index, result in enumerate(reader.results):
        reader.known(result, (*shape[:axis], parts[index], *shape[axis + 1 :]))


def mend_diagonal(reader: SizeReader, trilu: ir.Node) -> None:
    sizes = reader.shape(first(trilu))[-2:]
    offset = reader.b.attribute(trilu, "k")
    if (
        isinstance(offset, int)
        and abs(offset) > 2
        and any(map(reader.evidence.is_free, sizes))
        and not reader.is_shown(trilu, sizes)
    ):
        reader.doubts.add(trilu, f"has the diagonal {offset}, which is kept, but may follow from the size")


def mend_top_k(reader: SizeReader, node: ir.Node) -> None:
    b = reader.b
    evidence = reader.evidence
    shape = reader.shape(first(node))
    size = shape[axis_of(b, node, len(shape)) or 0]
    counts = b.sizes(node, "K")
    if not counts or not isinstance(counts[0], int):
        return
    was = evidence.was(size)
    (values,) = evidence.arguments(node, "K")
    # A detector's few hundred best boxes are a far smaller share than any that is taken on purpose.
    is_doubtful = evidence.is_free(size) and (values[0] == was or (values[0] > 1 and 10 * values[0] + 9 >= was))
    number = Number("count", values, size, size if values[0] == was else None, is_doubtful)
    reader.set_sizes(node, "K", {0: reader.read(node, number)})
