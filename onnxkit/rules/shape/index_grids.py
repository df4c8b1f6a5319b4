"""Gathers whose indices only count along the axes, as `mask[rows, columns]` does in transformers' exports."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.graph import traits
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder, Replacement, rule
from onnxkit.shapes import dims
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.polynomial import Dim, product

Steps = dict[int, Dim]
"""By how much an index grows along each axis on which it does, from 0 at the first element. Axes count from the end."""

_DEEPEST = 8
_LARGEST_CONSTANT = 1 << 16


@rule("GatherND")
def untangle_grid_gather(b: Builder, node: ir.Node) -> Replacement:
    """A GatherND whose coordinates each count along an axis of their own takes the start of each axis."""
    data, indices = inputs(node)
    shape, grid = b.shape(data), b.shape(indices)
    if b.attribute(node, "batch_dims") or not shape or not grid or grid[-1] != len(shape):
        return None
    walked: list[int | None] = []
    for steps in _steps_of_coordinates(b, indices, grid):
        if steps is None or list(steps.values()) not in ([], [1]):
            return None
        walked.append(next(iter(steps), None))
    return _corner(b, data, walked, grid, node.outputs[0])


@rule("Gather")
def untangle_flat_gather(b: Builder, node: ir.Node) -> Replacement:
    """A Gather from a flattened matrix at `row * width + column` takes the matrix's first columns."""
    flat, indices = inputs(node)
    flattening, grid = b.producer(flat, "Flatten", "Reshape"), b.shape(indices)
    if flattening is None or not grid or b.attribute(node, "axis"):
        return None
    shape = b.shape(data := first(flattening))
    if shape is None or len(shape) != 2 or b.shape(flat) not in ((product(shape),), (product(shape), 1)):
        return None
    steps = _steps(b, indices) or {}
    axes = {step: axis for axis, step in steps.items()}
    row, column = axes.get(shape[1]), axes.get(1)
    if column is None or row == column or len(steps) != 1 + (row is not None):
        return None
    # Too many columns would run into the next row. If all rows are taken, the original then fails at the last.
    if shape[0] != (1 if row is None else grid[row]) and not dims.at_least(shape[1], grid[column]):
        return None
    return _corner(b, data, [row, column], grid, node.outputs[0])


def _corner(b: Builder, data: ir.Value, walked: Sequence[int | None], grid: Shape, result: ir.Value) -> Replacement:
    """`walked` has, for each axis of the data, the axis of the grid that counts along it."""
    axes = [axis for axis in walked if axis is not None]
    lengths = [1 if axis is None else grid[axis] for axis in walked]
    if axes != sorted(set(axes)) or (shape := b.shape(result)) is None or product(shape) != product(lengths):
        return None
    for axis, (size, length) in enumerate(zip(b.shape(data) or (), lengths, strict=True)):
        if size == length:
            continue
        if not b.runs("Range", ir.DataType.INT64) or (limit := size_builder.size_scalar(b, length)) is None:
            return None
        data = b.Gather(data, b.Range(0, limit, 1), axis=axis)
    return size_builder.reshape(b, data, shape)


def _steps_of_coordinates(b: Builder, indices: ir.Value, grid: Shape) -> list[Steps | None]:
    if (array := _small_array(b, indices)) is not None:
        return [_constant_steps(column) for column in np.split(array, array.shape[-1], axis=-1)]
    joint = b.producer(indices, "Concat")
    if joint is None or axis_of(b, joint, len(grid)) != len(grid) - 1:
        return [None]
    return [_steps(b, part) if (b.shape(part) or ())[-1:] == (1,) else None for part in inputs(joint)]


def _steps(b: Builder, index: ir.Value, depth: int = 0) -> Steps | None:
    node, shape = b.producer(index), b.shape(index)
    if shape is None or depth > _DEEPEST:
        return None
    if (array := _small_array(b, index)) is not None:
        return _constant_steps(array)
    if node is None or node.domain:
        return None
    if node.op_type == "Range":
        return {-1: 1} if b.scalar(node.inputs[0]) == 0 and b.scalar(node.inputs[2]) == 1 else None
    if node.op_type in traits.RESHAPE_OPS:
        return _reshaped(_steps(b, first(node), depth + 1), b.shape(first(node)), shape)
    if node.op_type == "Expand":
        return _broadcast(b, first(node), shape, depth)
    if node.op_type == "Add":
        left, right = (_broadcast(b, operand, shape, depth) for operand in inputs(node))
        return None if left is None or right is None or left.keys() & right.keys() else left | right
    if node.op_type == "Mul":
        for counter, factor in (inputs(node), inputs(node)[::-1]):
            sizes = b.elements(factor)
            if sizes is not None and len(sizes) == 1 and (steps := _broadcast(b, counter, shape, depth)) is not None:
                return {axis: step * sizes[0] for axis, step in steps.items()}
    return None


def _small_array(b: Builder, value: ir.Value) -> Array | None:
    tensor = b.tensor(value)
    return b.array(value) if tensor is not None and 0 < tensor.size <= _LARGEST_CONSTANT else None


def _constant_steps(array: Array) -> Steps | None:
    counts = dict(enumerate(np.indices(array.shape), -array.ndim))
    steps = {axis: int(array[count == 1].flat[0]) for axis, count in counts.items() if array.shape[axis] > 1}
    if not np.all(array == sum(counts[axis] * step for axis, step in steps.items())):
        return None
    return {axis: step for axis, step in steps.items() if step}


def _reshaped(steps: Steps | None, source: Shape | None, shape: Shape) -> Steps | None:
    """The steps after a reshape that only adds or drops axes of size 1."""
    if steps is None or source is None:
        return None
    before, after = ([axis for axis in range(-len(each), 0) if each[axis] != 1] for each in (source, shape))
    if [source[axis] for axis in before] != [shape[axis] for axis in after]:
        return None
    return {new: steps[old] for old, new in zip(before, after, strict=True) if old in steps}


def _broadcast(b: Builder, operand: ir.Value, shape: Shape, depth: int) -> Steps | None:
    """The operand's steps, if no axis along which it counts may be stretched from a size of 1."""
    steps, own = _steps(b, operand, depth + 1), b.shape(operand)
    if steps is None or own is None or any(own[axis] != shape[axis] for axis in steps):
        return None
    return steps
