"""Reductions and ArgMax, in plainer reductions and in elementwise ops."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first
from onnxkit.graph import traits
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rewrite.builder import Op
from onnxkit.rules.lowering.numbers import cast, counterpart, float_type, is_blamed, widened
from onnxkit.rules.lowering.sizes import fixed_size, known_shape, known_type, positions_along, product_of, size_of
from onnxkit.shapes import dims
from onnxkit.targets.target import HALF_ARITHMETIC

_COMBINERS = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMax": "Max", "ReduceMin": "Min"}
_SMALLEST_HALF = 2.0**-14


def _axes(b: Builder, node: ir.Node) -> list[int]:
    """The axes that the node reduces, counted from the front."""
    rank = len(known_shape(b, first(node)))
    if (axes := b.axes(node, rank, ())) is None:
        raise UnbuildableError("its axes are not constant")
    return sorted(set(axes)) if axes or b.attribute(node, "noop_with_empty_axes") else list(range(rank))


def _reduced(b: Builder, reduce: Op, x: ir.Value, node: ir.Node) -> ir.Value:
    """Another reduction, over the node's axes."""
    axes = _axes(b, node)
    return reduce(x, axes=axes, keepdims=b.attribute(node, "keepdims")) if axes else x


def _without_axes(b: Builder, kept: ir.Value, node: ir.Node) -> ir.Value:
    """The node's result, from one that has kept the reduced axes."""
    axes = _axes(b, node)
    return b.Squeeze(kept, axes=axes) if axes and not b.attribute(node, "keepdims") else kept


def root_of_squares(b: Builder, op: str, x: ir.Value, axes: Sequence[int], epsilon: float = 0) -> ir.Value:
    """sqrt(epsilon + the ReduceSum or ReduceMean of x^2), with the axes kept.

    In float16 the square of 256 overflows, so a target that computes in it divides by the greatest element first.
    """
    reduce = getattr(b, op)
    if not b.wants(HALF_ARITHMETIC):
        total = reduce(b.Mul(x, x), axes=axes)
        return b.Sqrt(b.Add(total, epsilon) if epsilon else total)
    root = math.sqrt(epsilon)
    peak = b.Max(b.ReduceMax(b.Abs(x), axes=axes), max(root, _SMALLEST_HALF))
    scaled = b.Div(x, peak)
    total = reduce(b.Mul(scaled, scaled), axes=axes)
    if epsilon:
        floor = b.Div(root, peak)
        total = b.Add(total, b.Mul(floor, floor))
    return b.Mul(b.Sqrt(total), peak)


def nearest_finite(b: Builder, x: ir.Value) -> ir.Value:
    """A shift for exponents that is never infinite, since inf - inf would be NaN."""
    dtype = ir.DataType.FLOAT16 if b.wants(HALF_ARITHMETIC) else known_type(b, x)
    return b.Min(b.Max(x, float(dtype.min)), float(dtype.max))


@lowering(*traits.REDUCE_OPS)
def spell_out_axes(b: Builder, node: ir.Node) -> Replacement:
    """A reduction names its axes, counted from the front. One over no axis has only its elementwise steps."""
    x, axes = first(node), _axes(b, node)
    if not axes:
        return x if node.op_type in (*_COMBINERS, "ReduceMean", "ReduceLogSumExp") else None
    is_plain = b.attribute(node, "axes") == axes and not b.attribute(node, "noop_with_empty_axes")
    if is_plain or not is_blamed(b, node, "axes", "negative", "noop_with_empty_axes"):
        return None
    return _reduced(b, getattr(b, node.op_type), x, node)


@lowering(*traits.REDUCE_OPS, "ArgMax", "ArgMin")
def flip_keepdims(b: Builder, node: ir.Node) -> Replacement:
    """A reduction keeps its axes and a Squeeze drops them, or it drops them and an Unsqueeze restores them."""
    if not is_blamed(b, node, "keepdims"):
        return None
    axes = _axes(b, node) if node.op_type in traits.REDUCE_OPS else [axis_of(b, node, b.rank(first(node)))]
    if not axes or None in axes:
        return None
    keeps = b.attribute(node, "keepdims")
    return (b.Unsqueeze if keeps else b.Squeeze)(b.like(node, *node.inputs, keepdims=1 - keeps), axes=axes)


@lowering(*_COMBINERS, "ReduceMean", "ReduceL1", "ReduceL2", "ReduceLogSumExp")
def reduce_axis_by_axis(b: Builder, node: ir.Node) -> Replacement:
    """A reduction over several axes takes one at a time. For integers that would round means and roots twice."""
    result, axes = first(node), _axes(b, node)
    is_exact = node.op_type in _COMBINERS or known_type(b, result).is_floating_point()
    if len(axes) < 2 or not is_exact or not is_blamed(b, node, "axes"):
        return None
    for axis in reversed(axes):
        result = getattr(b, node.op_type)(result, axes=[axis], keepdims=b.attribute(node, "keepdims"))
    return result


@lowering("ReduceL1")
def lower_reduce_l1(b: Builder, node: ir.Node) -> Replacement:
    """ReduceL1 is the sum of the magnitudes."""
    return _reduced(b, b.ReduceSum, b.Abs(first(node)), node)


@lowering("ReduceSumSquare")
def lower_reduce_sum_square(b: Builder, node: ir.Node) -> Replacement:
    """ReduceSumSquare is the sum of x times x."""
    return _reduced(b, b.ReduceSum, b.Mul(first(node), first(node)), node)


@lowering("ReduceL2")
def lower_reduce_l2(b: Builder, node: ir.Node) -> Replacement:
    """ReduceL2 of floats is the root of the sum of squares, which is kept in float32 or wider."""
    dtype, axes = float_type(b, first(node)), _axes(b, node)
    if not axes:
        return b.Abs(first(node))
    return cast(b, _without_axes(b, root_of_squares(b, "ReduceSum", widened(b, first(node)), axes), node), dtype)


@lowering("ReduceLogSum")
def lower_reduce_log_sum(b: Builder, node: ir.Node) -> Replacement:
    """ReduceLogSum of floats is the Log of the sum."""
    dtype = float_type(b, first(node))
    return cast(b, b.Log(_reduced(b, b.ReduceSum, widened(b, first(node)), node)), dtype)


@lowering("ReduceLogSumExp")
def lower_reduce_log_sum_exp(b: Builder, node: ir.Node) -> Replacement:
    """ReduceLogSumExp of floats is its formula, with the greatest element taken off first and added last."""
    dtype, x, axes = float_type(b, first(node)), widened(b, first(node)), _axes(b, node)
    peak = nearest_finite(b, b.ReduceMax(x, axes=axes))
    result = b.Add(b.Log(b.ReduceSum(b.Exp(b.Sub(x, peak)), axes=axes)), peak)
    return cast(b, _without_axes(b, result, node), dtype)


def _count(b: Builder, x: ir.Value, node: ir.Node) -> ir.Value:
    """How many elements go into each result, as a scalar of x's type."""
    count, dtype = product_of(b, *(size_of(b, x, axis) for axis in _axes(b, node))), known_type(b, x)
    if b.wants(HALF_ARITHMETIC) and not (isinstance(count, int) and count < ir.DataType.FLOAT16.max):
        raise UnbuildableError("the number of its elements may overflow in float16")
    return b.constant(count, dtype) if isinstance(count, int) else cast(b, b.Squeeze(count, axes=[0]), dtype)


@lowering("ReduceMean")
def mean_as_sum(b: Builder, node: ir.Node) -> Replacement:
    """ReduceMean divides the sum by the count. A target that computes in float16 divides first."""
    x, dtype = widened(b, first(node)), known_type(b, first(node))
    if dtype.is_floating_point() and b.wants(HALF_ARITHMETIC):
        return cast(b, _reduced(b, b.ReduceSum, b.Div(x, _count(b, x, node)), node), dtype)
    return cast(b, b.Div(_reduced(b, b.ReduceSum, x, node), _count(b, x, node)), dtype)


@lowering("ReduceSum")
def sum_as_product(b: Builder, node: ir.Node) -> Replacement:
    """A sum of floats along the last axis, of a fixed size, is a product with a column of ones."""
    x = first(node)
    rank = len(known_shape(b, x))
    if _axes(b, node) != [rank - 1] or rank < 2:
        return None
    return _without_axes(b, b.MatMul(x, b.constant(np.ones((fixed_size(b, x, -1), 1)), float_type(b, x))), node)


@lowering("ReduceMin", "ReduceMax")
def mirror_extreme(b: Builder, node: ir.Node) -> Replacement:
    """The least of floats is minus the greatest of their negatives, and the other way round."""
    float_type(b, first(node))
    return b.Neg(_reduced(b, counterpart(b, node, "ReduceMin", "ReduceMax"), b.Neg(first(node)), node))


@lowering(*_COMBINERS)
def reduce_by_halves(b: Builder, node: ir.Node) -> Replacement:
    """A reduction over fixed sizes combines the two halves of each axis until one element is left."""
    result, combine = widened(b, first(node)), getattr(b, _COMBINERS[node.op_type])
    for axis in _axes(b, node):
        if not (size := fixed_size(b, result, axis)):
            return b.decline("its tensor is empty")
        odd_ones = []
        while size > 1:
            half = size // 2
            if size % 2:
                odd_ones.append(b.Slice(result, starts=[size - 1], ends=[size], axes=[axis]))
            halves = [b.Slice(result, starts=[start], ends=[start + half], axes=[axis]) for start in (0, half)]
            result, size = combine(*halves), half
        for odd_one in odd_ones:
            result = combine(result, odd_one)
    return cast(b, _without_axes(b, result, node), known_type(b, first(node)))


@lowering("ArgMax", "ArgMin")
def search_backwards(b: Builder, node: ir.Node) -> Replacement:
    """The last position of the extreme is its first position in the reversed axis, counted from the end."""
    x, axis = first(node), axis_of(b, node, b.rank(first(node)))
    if axis is None or not b.attribute(node, "select_last_index") or not is_blamed(b, node, "select_last_index"):
        return None
    backwards = b.Slice(x, starts=[-1], ends=[-dims.LARGEST_SIZE], axes=[axis], steps=[-1])
    size = size_of(b, x, axis)
    last = size - 1 if isinstance(size, int) else b.Sub(b.Squeeze(size, axes=[0]), 1)
    return b.Sub(last, b.like(node, backwards, select_last_index=0))


@lowering("ArgMax", "ArgMin")
def mirror_search(b: Builder, node: ir.Node) -> Replacement:
    """ArgMin of floats is ArgMax of their negatives, and the other way round."""
    float_type(b, first(node))
    mirrored = counterpart(b, node, "ArgMax", "ArgMin")
    result: ir.Value = mirrored(b.Neg(first(node)), **b.attributes(node))
    return result


@lowering("ArgMax", "ArgMin")
def search_by_reduction(b: Builder, node: ir.Node) -> Replacement:
    """ArgMax is the least or the greatest of the positions at which nothing is greater."""
    x, axis = first(node), axis_of(b, node, b.rank(first(node)))
    if axis is None:
        return None
    extreme, loses = (b.ReduceMax, b.Less) if node.op_type == "ArgMax" else (b.ReduceMin, b.Greater)
    positions = cast(b, positions_along(b, x, axis), ir.DataType.INT32)
    # The other positions get the value that never wins, and which is in range should there be a NaN.
    choose, opposite = (
        (b.ReduceMax, b.ReduceMin) if b.attribute(node, "select_last_index") else (b.ReduceMin, b.ReduceMax)
    )
    candidates = b.Where(loses(x, extreme(x, axes=[axis])), opposite(positions, keepdims=0), positions)
    return cast(b, choose(candidates, axes=[axis], keepdims=b.attribute(node, "keepdims")), ir.DataType.INT64)
