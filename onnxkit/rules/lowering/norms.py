"""Normalisations, in each other and in their formulas. Statistics of 16-bit floats are kept in float32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.numbers import cast, is_blamed, widened
from onnxkit.rules.lowering.reductions import root_of_squares
from onnxkit.rules.lowering.sizes import fixed_size, in_shape, known_shape, known_type
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import product

_EPSILON = 1e-5


def _by_channel(b: Builder, vector: ir.Value, x: ir.Value) -> ir.Value:
    """A value for each channel, in the type of x and in a shape that broadcasts against it."""
    ones = (1,) * (len(known_shape(b, x)) - 2)
    return in_shape(b, cast(b, vector, known_type(b, x)), (*known_shape(b, vector), *ones))


def _centred(b: Builder, x: ir.Value, axes: Sequence[int]) -> tuple[ir.Value, ir.Value]:
    """x less its mean, and that mean."""
    mean = b.ReduceMean(x, axes=axes)
    return b.Sub(x, mean), mean


def _affine(b: Builder, x: ir.Value, scale: ir.Value, bias: ir.Value | None) -> ir.Value:
    scaled = b.Mul(x, scale)
    return scaled if bias is None else b.Add(scaled, bias)


def _wants_statistics(b: Builder, node: ir.Node) -> bool:
    return any(map(b.is_used, node.outputs[1:]))


@lowering("BatchNormalization")
def lower_batch_norm(b: Builder, node: ir.Node) -> Replacement:
    """BatchNormalization takes off the mean, scales and shifts. In training it measures the batch for that."""
    is_training = b.attribute(node, "training_mode")
    if not b.attribute(node, "spatial", 1) or (len(node.outputs) > 1 and not is_training):
        return b.decline("it is in a form that the standard has dropped")
    x, epsilon = widened(b, first(node)), b.attribute(node, "epsilon")
    scale, bias, mean, variance = (cast(b, value, known_type(b, x)) for value in inputs(node)[1:])
    running = []
    if is_training:
        axes, momentum = [0, *range(2, len(known_shape(b, x)))], b.attribute(node, "momentum")
        stored, mean = (mean, variance), b.ReduceMean(x, axes=axes, keepdims=0)
        centred = b.Sub(x, _by_channel(b, mean, x))
        variance = b.ReduceMean(b.Mul(centred, centred), axes=axes, keepdims=0)
        for old, new in zip(stored, (mean, variance), strict=True):
            running.append(b.Add(b.Mul(old, momentum), b.Mul(new, 1 - momentum)))
    factor = b.Div(scale, b.Sqrt(b.Add(variance, epsilon)))
    result = _affine(b, b.Sub(x, _by_channel(b, mean, x)), _by_channel(b, factor, x), _by_channel(b, bias, x))
    return [cast(b, new, known_type(b, old)) for old, new in zip(node.outputs, [result, *running], strict=False)]


@lowering("InstanceNormalization")
def lower_instance_norm(b: Builder, node: ir.Node) -> Replacement:
    """InstanceNormalization standardises each channel of each sample, then scales and shifts it."""
    data, scale, bias = inputs(node)
    x, axes = widened(b, data), list(range(2, len(known_shape(b, data))))
    if not axes:
        return b.decline("it has no axis after the channels")
    centred, _ = _centred(b, x, axes)
    standard = b.Div(centred, root_of_squares(b, "ReduceMean", centred, axes, b.attribute(node, "epsilon")))
    return cast(b, _affine(b, standard, _by_channel(b, scale, x), _by_channel(b, bias, x)), known_type(b, data))


@lowering("GroupNormalization")
def lower_group_norm(b: Builder, node: ir.Node) -> Replacement:
    """GroupNormalization is InstanceNormalization with each group as a channel, and then a scale and a shift.

    Before opset 21 those are given for each group, and not for each channel.
    """
    x, scale, bias = inputs(node)
    shape, groups, dtype = known_shape(b, x), b.attribute(node, "num_groups"), known_type(b, x)
    grouped = in_shape(b, x, (shape[0], groups, dims.floor_divide(shape[1], groups), product(shape[2:])))
    epsilon = b.attribute(node, "epsilon", _EPSILON)
    if b.opset < 21:
        return in_shape(b, b.InstanceNormalization(grouped, scale, bias, epsilon=epsilon), shape)
    ones, zeros = b.constant(np.ones(groups), dtype), b.constant(np.zeros(groups), dtype)
    standard = in_shape(b, b.InstanceNormalization(grouped, ones, zeros, epsilon=epsilon), shape)
    return _affine(b, standard, _by_channel(b, scale, x), _by_channel(b, bias, x))


@lowering("LayerNormalization", "RMSNormalization")
def normalize_last_axis(b: Builder, node: ir.Node) -> Replacement:
    """A norm runs along the last of three axes with constant vectors. Any other scale and bias come after it."""
    x, scale, bias = first(node), inputs(node)[1], b.input(node, "B")
    shape, dtype = known_shape(b, x), known_type(b, x)
    axis = axis_of(b, node, len(shape))
    if axis is None or _wants_statistics(b, node) or b.dtype(scale) != dtype:
        return None
    if not is_blamed(b, node, "axis", "axes", "B", "Scale", "scale", "output"):
        return None
    width = math.prod(fixed_size(b, x, place) for place in range(axis, len(shape)))
    rows = in_shape(b, x, (product(shape[:axis][:1]), product(shape[1:axis]), width))
    ones, zeros = b.constant(np.ones(width), dtype), b.constant(np.zeros(width), dtype)
    are_vectors = all(b.tensor(value) is not None and b.shape(value) == shape[axis:] for value in inputs(node)[1:])
    weights = [in_shape(b, value, (width,)) for value in inputs(node)[1:]] if are_vectors else [ones]
    if node.op_type == "LayerNormalization" and len(weights) == 1:
        weights.append(zeros)
    result = in_shape(b, b.like(node, rows, *weights, axis=2 if is_blamed(b, node, "negative") else -1), shape)
    return result if are_vectors else _affine(b, result, scale, bias)


@lowering("LayerNormalization", "RMSNormalization")
def lower_layer_norm(b: Builder, node: ir.Node) -> Replacement:
    """LayerNormalization and RMSNormalization are their formulas, with the mean and the inverse deviation if used."""
    x, scale, rank = widened(b, first(node)), inputs(node)[1], len(known_shape(b, first(node)))
    if (axis := axis_of(b, node, rank)) is None:
        return None
    axes = list(range(axis, rank))
    centred, mean = _centred(b, x, axes) if node.op_type == "LayerNormalization" else (x, x)
    deviation = root_of_squares(b, "ReduceMean", centred, axes, b.attribute(node, "epsilon"))
    results = [_affine(b, cast(b, b.Div(centred, deviation), known_type(b, scale)), scale, b.input(node, "B"))]
    if _wants_statistics(b, node):
        stash = ir.DataType(b.attribute(node, "stash_type"))
        results += [cast(b, mean, stash), cast(b, b.Div(1, deviation), stash)]
    return results[: len(node.outputs)]


@lowering("LpNormalization")
def lower_lp_norm(b: Builder, node: ir.Node) -> Replacement:
    """LpNormalization divides by the L1 or L2 norm, or by 1 where that is 0."""
    x, axis, order = widened(b, first(node)), axis_of(b, node, b.rank(first(node))), b.attribute(node, "p")
    if axis is None or order not in (1, 2):
        return None
    norm = (b.ReduceL1 if order == 1 else b.ReduceL2)(x, axes=[axis])
    return cast(b, b.Div(x, b.Where(b.Equal(norm, 0), 1, norm)), known_type(b, first(node)))


@lowering("MeanVarianceNormalization")
def lower_mean_variance_norm(b: Builder, node: ir.Node) -> Replacement:
    """MeanVarianceNormalization takes off the mean, and divides by the deviation plus epsilon."""
    x, rank = widened(b, first(node)), len(known_shape(b, first(node)))
    if (given := b.axes(node, rank, [0, 2, 3])) is None:
        return None
    axes = given or list(range(rank))
    centred, _ = _centred(b, x, axes)
    deviation = b.Add(root_of_squares(b, "ReduceMean", centred, axes), b.attribute(node, "epsilon", 1e-9))
    return cast(b, b.Div(centred, deviation), known_type(b, first(node)))


@lowering("LRN")
def lower_lrn(b: Builder, node: ir.Node) -> Replacement:
    """LRN sums the squares of neighbouring channels from shifted Slices. They are scaled first, against overflow."""
    x, size, alpha = widened(b, first(node)), b.attribute(node, "size"), b.attribute(node, "alpha")
    rank, channels = len(known_shape(b, x)), fixed_size(b, x, 1)
    pads = [0] * 2 * rank
    pads[1], pads[rank + 1] = (size - 1) // 2, size // 2
    root = math.sqrt(abs(alpha) / size)
    squares = b.Pad(b.Mul(b.Mul(x, root), b.Mul(x, math.copysign(root, alpha))), pads=pads)
    total = reduce(
        b.Add, (b.Slice(squares, starts=[start], ends=[start + channels], axes=[1]) for start in range(size))
    )
    power = b.constant(b.attribute(node, "beta"), known_type(b, x))
    return cast(b, b.Div(x, b.Pow(b.Add(total, b.attribute(node, "bias")), power)), known_type(b, first(node)))
