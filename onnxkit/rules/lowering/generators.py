"""The ops that make a tensor from sizes and positions."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.evaluation import evaluate
from onnxkit.analysis.operands import first, inputs
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.cutting import (
    LARGEST_TABLE,
    as_scalar,
    known_axis,
    positions,
    sliced,
)
from onnxkit.rules.lowering.offsets import index_type, wrapped
from onnxkit.rules.lowering.sizes import Size, known_shape, known_type, product_of, sizes_of
from onnxkit.shapes import dims

_INT64 = ir.DataType.INT64
_LARGEST_STORED_MASK = 1 << 16


@lowering("Shape")
def lower_shape_range(b: Builder, node: ir.Node) -> Replacement:
    """Shape with a start or an end is a Slice of the whole shape."""
    if not b.attributes(node):
        return None
    start, end = b.attribute(node, "start", 0), b.attribute(node, "end", dims.LARGEST_SIZE)
    return sliced(b, b.Shape(first(node)), 0, start, end)


@lowering("Size")
def lower_size(b: Builder, node: ir.Node) -> Replacement:
    """Size is the product of the sizes."""
    if b.rank(first(node)) is None:
        return b.ReduceProd(b.Shape(first(node)), keepdims=0)
    return as_scalar(b, product_of(b, *sizes_of(b, first(node))))


@lowering("ConstantOfShape")
def lower_constant_of_shape(b: Builder, node: ir.Node) -> Replacement:
    """ConstantOfShape is an Expand of its value."""
    given = b.attribute(node, "value")
    return b.Expand(b.constant(np.float32(0) if given is None else given.numpy().reshape(())), first(node))


@lowering("Range", "BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix")
def lower_to_stored_table(b: Builder, node: ir.Node) -> Replacement:
    """A range, a window or a mel matrix of constant settings is stored, even if that grows the file."""
    given = [tensor for value in inputs(node) if (tensor := b.tensor(value)) is not None]
    if len(given) < len(inputs(node)):
        return b.decline("its settings are not constant")
    if (shape := dims.static(b.shape(node.outputs[0]))) is None or math.prod(shape) > LARGEST_TABLE:
        return b.decline("its result is too large to store")
    return [b.constant(tensor) for tensor in evaluate(b, node, given) or ()] or None


@lowering("Range")
def lower_range(b: Builder, node: ir.Node) -> Replacement:
    """A Range of integers is a running sum of its step."""
    start, limit, delta = inputs(node)
    if known_type(b, start).is_floating_point() or (step := b.scalar(delta)) is None:
        return b.decline("its step is not a constant integer")
    count = b.Max(b.Div(b.Add(b.Sub(limit, start), step - (1 if step > 0 else -1)), step), 0)
    steps = b.Expand(delta, b.Reshape(b.Cast(count, to=_INT64), [1]))
    return b.Add(b.CumSum(steps, 0), b.Sub(start, delta))


def _diagonals(b: Builder, rows: Size, columns: Size) -> ir.Value:
    """For each element of a matrix, how far above the main diagonal it lies."""
    if isinstance(rows, int) and isinstance(columns, int) and rows * columns <= _LARGEST_STORED_MASK:
        return b.constant(np.arange(columns) - np.arange(rows)[:, None], ir.DataType.INT32)
    return b.Sub(positions(b, columns, ir.DataType.INT32), positions(b, rows, ir.DataType.INT32, trailing=1))


def _within_int32(number: int) -> int:
    return max(-dims.LARGEST_SIZE, min(number, dims.LARGEST_SIZE))


@lowering("Trilu")
def lower_trilu(b: Builder, node: ir.Node) -> Replacement:
    """Trilu is a Where that puts zeros on the other side of the diagonal."""
    x, given = first(node), b.input(node, "k")
    diagonals = _diagonals(b, *sizes_of(b, x)[-2:])
    if given is None or b.scalar(given) is not None:
        limit = b.constant(_within_int32(b.scalar(given) or 0), ir.DataType.INT32)
    else:
        diagonals, limit = b.Cast(diagonals, to=_INT64), given
    is_cleared = (b.Less if b.attribute(node, "upper") else b.Greater)(diagonals, limit)
    return b.And(x, b.Not(is_cleared)) if known_type(b, x) == ir.DataType.BOOL else b.Where(is_cleared, 0, x)


@lowering("EyeLike")
def lower_eye_like(b: Builder, node: ir.Node) -> Replacement:
    """EyeLike compares the number of each row with that of each column."""
    is_one = b.Equal(_diagonals(b, *sizes_of(b, first(node))), _within_int32(b.attribute(node, "k")))
    return b.Cast(is_one, to=known_type(b, node.outputs[0]))


@lowering("OneHot")
def lower_one_hot(b: Builder, node: ir.Node) -> Replacement:
    """OneHot is a Where on a comparison of the indices with each class."""
    indices, given, values = inputs(node)
    rank = len(known_shape(b, indices)) + 1
    axis, number = known_axis(b, node, rank), b.scalar(given)
    depth: Size = b.Reshape(b.Cast(given, to=_INT64), [1]) if number is None else int(number)
    # An index that is out of range chooses no class, and so must not wrap into range.
    dtype = (
        _INT64 if known_type(b, indices) in (_INT64, ir.DataType.UINT32, ir.DataType.UINT64) else index_type(b, depth)
    )
    chosen = b.Unsqueeze(wrapped(b, b.Cast(indices, to=dtype), depth), axes=[axis])
    is_hot = b.Equal(chosen, positions(b, depth, dtype, rank - axis - 1))
    return b.Where(is_hot, b.Gather(values, 1), b.Gather(values, 0))
