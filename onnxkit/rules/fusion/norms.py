"""Normalisations that exporters spell out. A constant scale and bias that follow are then folded in."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import inputs
from onnxkit.analysis.rounding import regroups
from onnxkit.analysis.value_ranges import uniform
from onnxkit.analysis.views import PORTABLE_RANK
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder, Replacement, op, rule
from onnxkit.rewrite.builder import Op
from onnxkit.rewrite.pattern.language import Pattern, Variable
from onnxkit.rules.fusion.activations import lacks
from onnxkit.shapes import dims
from onnxkit.targets.onnxruntime import ONLY_ONNXRUNTIME

_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
"""The fused ops take their statistics in float32, which would lose precision for doubles."""
_MOST_ONES = 1 << 13


def _mean_square(x: Pattern, axes: Variable, epsilon: Variable) -> Pattern:
    return op.ReduceMean(x**2 | x * x, axes=axes) + op.scalar(epsilon)


def _inverse_root(x: Pattern) -> Pattern:
    return op.Reciprocal(op.Sqrt(x)) | 1 / op.Sqrt(x) | x**-0.5


def _divided_by_root(x: Pattern, mean_square: Pattern, gain: Variable) -> Pattern:
    """A constant gain may come before the division."""
    root = op.Sqrt(mean_square) | mean_square**0.5
    inverse = _inverse_root(mean_square)
    scale = op.constant(gain)
    return (x | x * scale) / root | (x | x * scale) * inverse | x * (inverse * scale | scale / root)


def _layer_norm(x: Variable, mean_axes: Variable, axes: Variable, epsilon: Variable, gain: Variable) -> Pattern:
    centred = x - op.ReduceMean(x, axes=mean_axes)
    return _divided_by_root(centred, _mean_square(centred, axes, epsilon), gain)


def _folded_layer_norm(
    x: Variable, mean_axes: Variable, axes: Variable, epsilon: Variable, scale: Variable, bias: Variable
) -> Pattern:
    mean = op.ReduceMean(x, axes=mean_axes)
    mean_square = _mean_square(x - mean, axes, epsilon)
    factor = op.constant(scale) * _inverse_root(mean_square) | op.constant(scale) / op.Sqrt(mean_square)
    return x * factor + (op.constant(bias) - mean * factor)


def _trailing_shape(b: Builder, x: ir.Value, *axis_lists: Sequence[int] | None) -> list[int] | None:
    """The sizes of the axes, if every list names the same last axes. QNN normalises only one, of at most four."""
    shape = b.shape(x)
    if not shape or b.dtype(x) not in _TYPES or not all(axis_lists):
        return None
    named = {frozenset(axis % len(shape) for axis in axes or ()) for axes in axis_lists}
    count = len(next(iter(named)))
    if (count > 1 or len(shape) > PORTABLE_RANK) and not b.wants(ONLY_ONNXRUNTIME):
        return None
    return dims.static(shape[-count:]) if named == {frozenset(range(len(shape) - count, len(shape)))} else None


def _normalized(b: Builder, norm: Op, x: ir.Value, shape: list[int], epsilon: float, gain: Array | None) -> Replacement:
    """The op needs a scale of the whole shape. Ones stand in for it until the real one is folded in."""
    follower = b.sole_reader(b.node.outputs[0], "Mul")
    is_scaled = follower is not None and any(b.shape(value) == tuple(shape) for value in inputs(follower))
    if not is_scaled and math.prod(shape) > _MOST_ONES:
        return b.decline("it would need a large scale of ones")
    result = norm(x, b.constant(np.ones(shape), b.dtype(x)), axis=-len(shape), epsilon=epsilon)
    return result if gain is None else b.Mul(result, gain)


@rule(_layer_norm)
@regroups
def fuse_layer_norm(
    b: Builder, x: ir.Value, mean_axes: list[int], axes: list[int], epsilon: float, gain: Array | None
) -> Replacement:
    """(x - mean) / sqrt(variance + epsilon) over the last axis is LayerNormalization, from opset 17.

    For onnxruntime's targets, every norm also fuses over several last axes, and on more than four axes.
    """
    if not (shape := _trailing_shape(b, x, mean_axes, axes)) or 0 in shape:
        return None
    if not b.runs("LayerNormalization", b.dtype(x)):
        return lacks(b, "LayerNormalization", x, 17, "layer norm(s)")
    return _normalized(b, b.LayerNormalization, x, shape, epsilon, gain)


@rule(_folded_layer_norm)
@regroups
def fuse_keras_layer_norm(
    b: Builder, x: ir.Value, mean_axes: list[int], axes: list[int], epsilon: float, scale: Array, bias: Array
) -> Replacement:
    """x * k + (bias - mean * k), with k = scale / sqrt(variance + epsilon), is LayerNormalization too."""
    if not (shape := _trailing_shape(b, x, mean_axes, axes)) or 0 in shape:
        return None
    fitting = [(1,) * extra + tuple(shape) for extra in range((b.rank(x) or 0) - len(shape) + 1)]
    if scale.shape not in fitting or bias.shape not in fitting:
        return None
    if not b.runs("LayerNormalization", b.dtype(x)):
        return lacks(b, "LayerNormalization", x, 17, "layer norm(s)")
    return b.LayerNormalization(x, scale.reshape(shape), bias.reshape(shape), axis=-len(shape), epsilon=epsilon)


def _moment(x: Pattern, axes: Variable, keepdims: Variable, count: Variable) -> Pattern:
    return op.ReduceMean(x, axes=axes, keepdims=keepdims) | op.ReduceSum(x, axes=axes, keepdims=keepdims) / op.scalar(
        count
    )


def _widened(statistic: Pattern, name: Variable) -> Pattern:
    """A pattern for the statistic, with the axes that a reduction dropped put back."""
    target, attributes = Variable(f"{name.name} target"), Variable(f"{name.name} attributes")
    restored = op.Reshape(statistic, target, attributes=attributes) | op.Unsqueeze(statistic, axes=target)
    return op.named(name, statistic | restored)


def _flax_layer_norm(
    x: Variable,
    axes: Variable,
    keepdims: Variable,
    count: Variable,
    square_count: Variable,
    epsilon: Variable,
    gain: Variable,
    centre: Variable,
    spread: Variable,
) -> Pattern:
    mean = _moment(x, axes, keepdims, count)
    difference = _moment(x * x | x**2, axes, keepdims, square_count) - (mean * mean | mean**2)
    variance = op.Max(difference, 0) | op.Relu(difference) | difference
    return _divided_by_root(x - _widened(mean, centre), _widened(variance, spread) + op.scalar(epsilon), gain)


@rule(_flax_layer_norm)
@regroups
def fuse_flax_layer_norm(
    b: Builder,
    x: ir.Value,
    axes: list[int],
    count: float | None,
    square_count: float | None,
    epsilon: float,
    gain: Array | None,
    centre: ir.Value,
    spread: ir.Value,
) -> Replacement:
    """Flax's layer norm, whose variance is max(mean(x * x) - mean(x) ** 2, 0), is LayerNormalization too."""
    if not (shape := _trailing_shape(b, x, axes)) or 0 in shape:
        return None
    if not {count, square_count} <= {None, math.prod(shape)}:
        return None
    if not b.shape(centre) == b.shape(spread) == (*(b.shape(x) or ())[: -len(shape)], *[1] * len(shape)):
        return None
    if not b.runs("LayerNormalization", b.dtype(x)):
        return lacks(b, "LayerNormalization", x, 17, "layer norm(s)")
    return _normalized(b, b.LayerNormalization, x, shape, epsilon, gain)


@rule(lambda x, axes, epsilon, gain: _divided_by_root(x, _mean_square(x, axes, epsilon), gain))
@regroups
def fuse_rms_norm(b: Builder, x: ir.Value, axes: list[int], epsilon: float, gain: Array | None) -> Replacement:
    """x / sqrt(mean(x * x) + epsilon) over the last axis is RMSNormalization, from opset 23."""
    if not (shape := _trailing_shape(b, x, axes)) or 0 in shape:
        return None
    if not b.runs("RMSNormalization", b.dtype(x)):
        centring = b.producer(x, "Sub")
        is_layer_norm = centring is not None and b.producer(centring.inputs[1], "ReduceMean") is not None
        return None if is_layer_norm else lacks(b, "RMSNormalization", x, 23, "RMS norm(s)")
    return _normalized(b, b.RMSNormalization, x, shape, epsilon, gain)


def _unfinished_norm(x: Variable, scale: Variable, rest: Variable, normalized: Variable, other: Variable) -> Pattern:
    layer_norm = op.named(normalized, op.LayerNormalization(x, scale, attributes=rest))
    return (
        layer_norm | op.named(normalized, op.RMSNormalization(x, scale, attributes=rest))
    ) * other | layer_norm + other


@rule(_unfinished_norm)
def complete_norm(b: Builder, x: ir.Value, scale: ir.Value, normalized: ir.Value, other: ir.Value) -> Replacement:
    """A norm without a scale or a bias takes the one that follows it, in any float type and even if it is computed."""
    norm = b.sole_producer(normalized)
    if norm is None or len(norm.outputs) > 1 or b.dtype(normalized) != b.dtype(x):
        return None
    if b.shape(other) is None or b.shape(other) != b.shape(scale):
        return None
    if b.node.op_type == "Add":
        return b.like(norm, x, scale, other)
    return b.like(norm, x, other) if uniform(b, scale) == 1 else None
