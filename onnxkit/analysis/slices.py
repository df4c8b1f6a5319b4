"""Recognises values that are a regular part of another, whichever op cut them out."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.rewrite import Builder
from onnxkit.shapes import dims
from onnxkit.shapes.ops.indexing import Window, window


@dataclass(frozen=True)
class Part:
    """`length` elements of `whole` along `axis`, from `start`. A Gather of one element also drops that axis."""

    whole: ir.Value
    axis: int
    start: int
    length: int
    step: int = 1
    drops_axis: bool = False


def slice_windows(b: Builder, node: ir.Node) -> dict[int, Window] | None:
    """What a Slice takes on each axis that it does not take whole."""
    shape = b.shape(first(node))
    starts = b.sizes(node, "starts")
    ends = b.sizes(node, "ends")
    if shape is None or starts is None or ends is None:
        return None
    axes = b.axes(node, len(shape), range(len(starts)))
    steps = b.sizes(node, "steps", [1] * len(starts))
    if axes is None or steps is None or not len(set(axes)) == len(axes) == len(starts) == len(ends) == len(steps):
        return None
    windows = {}
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        if (taken := window(shape[axis], *bounds)) is None:
            return None
        if taken.length != shape[axis] or (taken.step != 1 and taken.length != 1):
            windows[axis] = taken
    return windows


def part_of(b: Builder, value: ir.Value) -> Part | None:
    """The run of slices that the value is of another tensor, if a Slice, a Split or a Gather cuts one out."""
    node = b.producer(value, "Slice", "Split", "Gather")
    if node is None or not (shape := b.shape(first(node))):
        return None
    if node.op_type == "Slice":
        return _sliced_part(b, node)
    axis = axis_of(b, node, len(shape))
    if axis is None or not isinstance(size := shape[axis], int):
        return None
    if node.op_type == "Split":
        return _split_part(b, node, axis, value.index() or 0)
    return _gathered_part(b, node, axis, size)


def _sliced_part(b: Builder, node: ir.Node) -> Part | None:
    windows = slice_windows(b, node) or {}
    if len(windows) != 1:
        return None
    ((axis, taken),) = windows.items()
    numbers = dims.static([taken.first, taken.length, taken.step])
    return None if numbers is None else Part(first(node), axis, numbers[0], numbers[1], numbers[2])


def _split_part(b: Builder, node: ir.Node, axis: int, index: int) -> Part | None:
    shapes = [b.shape(output) for output in node.outputs[: index + 1]]
    lengths = dims.static(shape[axis] for shape in shapes if shape) or []
    return Part(first(node), axis, sum(lengths[:-1]), lengths[-1]) if len(lengths) == len(shapes) else None


def _gathered_part(b: Builder, node: ir.Node, axis: int, size: int) -> Part | None:
    indices = inputs(node)[1]
    picked = dims.static(b.elements(indices))
    if not picked or b.rank(indices) not in (0, 1) or not all(-size <= index < size for index in picked):
        return None
    start = picked[0] % size
    is_run = [index % size for index in picked] == list(range(start, start + len(picked)))
    return Part(first(node), axis, start, len(picked), drops_axis=b.rank(indices) == 0) if is_run else None


def split(b: Builder, whole: ir.Value, axis: int, lengths: list[int]) -> tuple[ir.Value, ...]:
    return b.Split(whole, axis=axis, split=lengths, outputs=len(lengths))
