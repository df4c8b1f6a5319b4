"""Slices, Splits and Concats that undo or repeat each other."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.analysis.slices import Part, part_of, slice_windows, split
from onnxkit.rewrite import Builder, Replacement, rule
from onnxkit.shapes import dims
from onnxkit.shapes.ops.indexing import Window
from onnxkit.targets.onnxruntime import ONLY_ONNXRUNTIME

_TO_THE_END = 2**63 - 1
_MOST_SIBLINGS = 64


@rule("Slice", "Gather")
def remove_idle_slice(b: Builder, node: ir.Node) -> Replacement:
    """A Slice or Gather that takes every element, in order, goes. One that reverses an axis stays."""
    if node.op_type == "Slice":
        return node.inputs[0] if slice_windows(b, node) == {} else None
    part = part_of(b, node.outputs[0])
    return node.inputs[0] if part is not None and b.shape(part.whole) == b.shape(node.outputs[0]) else None


def _constant_bounds(b: Builder, node: ir.Node) -> dict[int, tuple[int, int, int]] | None:
    starts, ends = (dims.static(b.sizes(node, name)) for name in ("starts", "ends"))
    if starts is None or ends is None:
        return None
    axes = b.axes(node, b.rank(first(node)), range(len(starts)))
    steps = dims.static(b.sizes(node, "steps", [1] * len(starts)))
    if axes is None or steps is None or not len(set(axes)) == len(axes) == len(starts) == len(ends) == len(steps):
        return None
    return dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True))


@rule("Slice")
def merge_slices(b: Builder, node: ir.Node) -> Replacement:
    """A Slice of a Slice is one Slice. On a shared axis, the size must be known or both must count from the front.

    WebGPU reverses an axis rightly only from its end, so a reversal merges on its axis only for onnxruntime's targets.
    """
    inner = b.sole_producer(node.inputs[0], "Slice")
    merged = None if inner is None else _constant_bounds(b, inner)
    later = _constant_bounds(b, node)
    if inner is None or merged is None or later is None:
        return None
    for axis, bounds in later.items():
        if axis in merged:
            windows = [(slice_windows(b, cut) or {}).get(axis) for cut in (inner, node)]
            if (both := _from_front(merged[axis], bounds) or _composed(*windows)) is None:
                return None
            if both[2] < 0 and not b.wants(ONLY_ONNXRUNTIME):
                return None
            bounds = both
        merged[axis] = bounds
    starts, ends, steps = (list(column) for column in zip(*merged.values(), strict=True)) if merged else ([], [], [])
    return b.Slice(first(inner), starts=starts, ends=ends, axes=list(merged), steps=steps if set(steps) - {1} else None)


def _from_front(inner: tuple[int, int, int], outer: tuple[int, int, int]) -> tuple[int, int, int] | None:
    if min(*inner, *outer) < 0 or max(inner[0], inner[2], outer[0], outer[2]) > dims.LARGEST_SIZE // 2:
        return None
    start, end, step = inner
    return start + outer[0] * step, min(end, start + outer[1] * step), step * outer[2]


def _composed(inner: Window | None = None, outer: Window | None = None) -> tuple[int, int, int] | None:
    if inner is None or outer is None:
        return None
    step = inner.step * outer.step
    start = inner.first + outer.first * inner.step
    numbers = dims.static([start, start + outer.length * step])
    if numbers is None or numbers[0] < 0 or abs(step) > dims.LARGEST_SIZE:
        return None
    return numbers[0], numbers[1] if numbers[1] >= 0 else -_TO_THE_END, step


@rule("Slice", "Gather", late=True)
def split_siblings(b: Builder, node: ir.Node) -> Replacement:
    """Slices or Gathers that between them take each element of an axis once become a Split, when that saves nodes."""
    own = part_of(b, node.outputs[0]) if 1 < b.use_count(first(node)) <= _MOST_SIBLINGS else None
    if own is None or b.elements(own.whole) is not None or b.tensor(own.whole) is not None:
        return None
    found = ((reader.outputs[0], part_of(b, reader.outputs[0])) for reader in b.readers(own.whole, "Slice", "Gather"))
    by_start = {
        part.start: (value, part)
        for value, part in found
        if part and (part.whole, part.axis, part.step) == (own.whole, own.axis, 1)
    }
    row: list[tuple[ir.Value, Part]] = []
    end = 0
    while end in by_start and by_start[end][1].length:
        row.append(by_start[end])
        end += row[-1][1].length
    if len(row) < 2 or end != (b.shape(own.whole) or ())[own.axis]:
        return None
    targets = [_last_reshape(b, value) if part.drops_axis else value for value, part in row]
    pieces = split(b, own.whole, own.axis, [part.length for _, part in row])
    shaped = [
        size_builder.reshape(b, piece, b.shape(value) or ()) for piece, value in zip(pieces, targets, strict=True)
    ]
    swaps = {old: new for old, new in zip(targets, shaped, strict=True) if new is not None}
    return swaps if len(swaps) == len(row) and b.saves(swaps) > 0 else None


def _last_reshape(b: Builder, value: ir.Value) -> ir.Value:
    reader = b.sole_reader(value, "Reshape", "Unsqueeze")
    is_usable = reader is not None and reader.inputs[0] is value and b.shape(reader.outputs[0]) is not None
    return reader.outputs[0] if reader is not None and is_usable else value


@rule("Concat")
def rejoin_parts(b: Builder, node: ir.Node) -> Replacement:
    """Parts that are concatenated in the order in which they were cut are the tensor that they were cut from."""
    values = inputs(node)
    axis = axis_of(b, node, b.rank(node.outputs[0]))
    for index, value in enumerate(values if axis is not None else ()):
        cutter = b.producer(value, "Split")
        if (
            cutter
            and tuple(values[index:][: len(cutter.outputs)]) == cutter.outputs
            and axis_of(b, cutter, b.rank(value)) == axis
        ):
            return b.Concat(*values[:index], first(cutter), *values[index + len(cutter.outputs) :], axis=axis)
    if (head := part_of(b, values[0])) is None or b.shape(head.whole) != b.shape(node.outputs[0]):
        return None
    end = 0
    for value in values:
        part = part_of(b, value)
        if part is None or part != Part(head.whole, axis or 0, end, part.length):
            return None
        end += part.length
    return head.whole


@rule("Concat")
def flatten_concats(b: Builder, node: ir.Node) -> Replacement:
    """A Concat within a Concat on the same axis is spliced in."""
    rank = b.rank(node.outputs[0])
    values = inputs(node)
    # From the outermost only, or a long chain would be rebuilt at each link.
    outer = b.sole_reader(node.outputs[0], "Concat")
    if outer is not None and _joins_alike(b, node, outer, rank):
        return None
    parts = []
    pending = values[::-1]
    while pending:
        inner = b.sole_producer(value := pending.pop(), "Concat")
        if inner is not None and _joins_alike(b, node, inner, rank):
            pending += inputs(inner)[::-1]
        else:
            parts.append(value)
    return b.like(node, *parts) if parts != values else None


def _joins_alike(b: Builder, node: ir.Node, other: ir.Node, rank: int | None) -> bool:
    if b.attribute(node, "axis") == b.attribute(other, "axis"):
        return True
    return rank is not None and axis_of(b, node, rank) == axis_of(b, other, rank)


@rule("Slice", "Split", "Gather")
def take_part_back(b: Builder, node: ir.Node) -> Replacement:
    """Cutting out exactly what a Concat put in gives that input."""
    if (concat := b.producer(node.inputs[0], "Concat")) is None or len(concat.inputs) > _MOST_SIBLINGS:
        return None
    axis = axis_of(b, concat, b.rank(concat.outputs[0]))
    index: dict[Part, ir.Value] = {}
    start = 0
    for value in inputs(concat):
        if axis is None or not (shape := b.shape(value)) or not isinstance(length := shape[axis], int):
            break
        index[Part(concat.outputs[0], axis, start, length)] = value
        start += length
    found = ((output, index.get(part)) for output in node.outputs if (part := part_of(b, output)) is not None)
    return {output: value for output, value in found if value is not None and b.shape(value) == b.shape(output)}
