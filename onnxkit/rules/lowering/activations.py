"""Activation functions, in plainer ones."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.analysis.value_ranges import uniform
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.elementary import log1p
from onnxkit.rules.lowering.numbers import cast, float_type, widened
from onnxkit.rules.lowering.sizes import in_shape, known_shape, known_type, positions_along
from onnxkit.shapes.polynomial import product


def _scaled(b: Builder, x: ir.Value, factor: float) -> ir.Value:
    return x if factor == 1 else b.Mul(x, factor)


def _negative_part(b: Builder, x: ir.Value) -> ir.Value:
    return b.Min(x, 0)


@lowering("Relu")
def lower_relu(b: Builder, node: ir.Node) -> Replacement:
    """Relu is the greater of x and 0."""
    return b.Max(first(node), 0)


@lowering("LeakyRelu")
def lower_leaky_relu(b: Builder, node: ir.Node) -> Replacement:
    """LeakyRelu is the greater of x and alpha x for an alpha between 0 and 1, and otherwise a choice by the sign."""
    x, alpha = first(node), b.attribute(node, "alpha")
    return b.Max(x, b.Mul(x, alpha)) if 0 < alpha <= 1 else b.Where(b.Less(x, 0), b.Mul(x, alpha), x)


@lowering("PRelu")
def prelu_as_leaky_relu(b: Builder, node: ir.Node) -> Replacement:
    """PRelu with one slope for all elements is LeakyRelu."""
    x, slope = inputs(node)
    alpha = uniform(b, slope)
    if alpha is None or b.dtype(x) not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
        return None
    return b.LeakyRelu(x, alpha=float(alpha))


@lowering("PRelu")
def lower_prelu(b: Builder, node: ir.Node) -> Replacement:
    """PRelu is the positive part of x, plus the slope times the negative part."""
    x, slope = inputs(node)
    positive = b.Relu(x) if known_type(b, x).is_floating_point() else b.Max(x, 0)
    return b.Add(positive, b.Mul(_negative_part(b, x), slope))


@lowering("ThresholdedRelu")
def lower_thresholded_relu(b: Builder, node: ir.Node) -> Replacement:
    """ThresholdedRelu chooses x above alpha, and 0 elsewhere."""
    return b.Where(b.Greater(first(node), b.attribute(node, "alpha")), first(node), 0)


@lowering("Shrink")
def lower_shrink(b: Builder, node: ir.Node) -> Replacement:
    """Shrink on floats chooses x + bias below -lambd, x - bias above lambd, and 0 between."""
    x, bias, bound = first(node), b.attribute(node, "bias"), b.attribute(node, "lambd")
    float_type(b, x)
    return b.Where(b.Less(x, -bound), b.Add(x, bias), b.Where(b.Greater(x, bound), b.Sub(x, bias), 0))


@lowering("Selu")
def lower_selu(b: Builder, node: ir.Node) -> Replacement:
    """Selu is gamma times Elu."""
    return b.Mul(b.Elu(first(node), alpha=b.attribute(node, "alpha")), b.attribute(node, "gamma"))


@lowering("Celu")
def celu_as_elu(b: Builder, node: ir.Node) -> Replacement:
    """Celu with an alpha of 1 or more is alpha Elu(x / alpha). A smaller one could overflow."""
    alpha = b.attribute(node, "alpha")
    return _scaled(b, b.Elu(_scaled(b, first(node), 1 / alpha)), alpha) if alpha >= 1 else None


@lowering("Elu", "Celu")
def lower_elu(b: Builder, node: ir.Node) -> Replacement:
    """Elu is Relu(x) + alpha (exp(min(x, 0)) - 1). Celu divides the exponent by alpha."""
    x, alpha = first(node), b.attribute(node, "alpha")
    exponent = b.Div(_negative_part(b, x), alpha) if node.op_type == "Celu" else _negative_part(b, x)
    return b.Add(b.Relu(x), _scaled(b, b.Sub(b.Exp(exponent), 1), alpha))


@lowering("Gelu")
def lower_gelu(b: Builder, node: ir.Node) -> Replacement:
    """Gelu is its formula, with Erf or with Tanh."""
    return gelu_formula(b, first(node), b.attribute(node, "approximate"))


def gelu_formula(b: Builder, x: ir.Value, approximate: str) -> ir.Value:
    if approximate == "tanh":
        root = math.sqrt(2 / math.pi)
        gate = b.Tanh(b.Mul(x, b.Add(b.Mul(b.Mul(x, 0.044715 * root), x), root)))
    else:
        gate = b.Erf(b.Mul(x, math.sqrt(0.5)))
    return b.Mul(b.Mul(x, 0.5), b.Add(gate, 1))


@lowering("Swish")
def lower_swish(b: Builder, node: ir.Node) -> Replacement:
    """Swish is x Sigmoid(alpha x)."""
    return b.Mul(first(node), b.Sigmoid(_scaled(b, first(node), b.attribute(node, "alpha"))))


@lowering("SwiGLU")
def lower_swiglu(b: Builder, node: ir.Node) -> Replacement:
    """SwiGLU is Swish of the gate, times the value."""
    gate, value = inputs(node)
    return b.Mul(b.Swish(gate, alpha=b.attribute(node, "alpha")), value)


@lowering("GeGLU")
def lower_geglu(b: Builder, node: ir.Node) -> Replacement:
    """GeGLU is Gelu of the gate, times the value, in float32 or wider."""
    gate, value = (widened(b, operand) for operand in inputs(node))
    result = b.Mul(b.Gelu(gate, approximate=b.attribute(node, "approximate")), value)
    return cast(b, result, known_type(b, first(node)))


@lowering("Mish")
def lower_mish(b: Builder, node: ir.Node) -> Replacement:
    """Mish is x t / (2 - t), where t is s (2 - s) and s is Sigmoid(x). No step of that overflows."""
    x = first(node)
    sigmoid = b.Sigmoid(x)
    term = b.Mul(sigmoid, b.Sub(2, sigmoid))
    return b.Mul(x, b.Div(term, b.Sub(2, term)))


@lowering("Softplus")
def lower_softplus(b: Builder, node: ir.Node) -> Replacement:
    """Softplus is Relu(x) + log(1 + exp(-|x|)), which cannot overflow."""
    x = first(node)
    return b.Add(b.Relu(x), log1p(b, b.Exp(b.Neg(b.Abs(x)))))


@lowering("Softsign")
def lower_softsign(b: Builder, node: ir.Node) -> Replacement:
    """Softsign is x / (1 + |x|)."""
    return b.Div(first(node), b.Add(b.Abs(first(node)), 1))


@lowering("Sigmoid")
def lower_sigmoid(b: Builder, node: ir.Node) -> Replacement:
    """Sigmoid is exp(min(x, 0)) / (1 + exp(-|x|)), which cannot overflow."""
    x = first(node)
    return b.Div(b.Exp(_negative_part(b, x)), b.Add(b.Exp(b.Neg(b.Abs(x))), 1))


@lowering("Sigmoid")
def sigmoid_as_tanh(b: Builder, node: ir.Node) -> Replacement:
    """Sigmoid is (1 + Tanh(x / 2)) / 2."""
    return b.Add(b.Mul(b.Tanh(b.Mul(first(node), 0.5)), 0.5), 0.5)


@lowering("Tanh")
def lower_tanh(b: Builder, node: ir.Node) -> Replacement:
    """Tanh is 2 Sigmoid(2 x) - 1."""
    return b.Sub(b.Mul(b.Sigmoid(b.Mul(first(node), 2)), 2), 1)


@lowering("HardSwish")
def lower_hard_swish(b: Builder, node: ir.Node) -> Replacement:
    """HardSwish is x times HardSigmoid(x)."""
    x = first(node)
    return b.Mul(x, b.HardSigmoid(x, alpha=1 / 6, beta=0.5))


@lowering("HardSigmoid")
def lower_hard_sigmoid(b: Builder, node: ir.Node) -> Replacement:
    """HardSigmoid is a line, clipped to the range from 0 to 1."""
    line = b.Add(b.Mul(first(node), b.attribute(node, "alpha")), b.attribute(node, "beta"))
    return b.Clip(line, min=0.0, max=1.0)


@lowering("Clip")
def lower_clip(b: Builder, node: ir.Node) -> Replacement:
    """Clip is a Max and then a Min."""
    result = first(node)
    for bound, limit in (("min", b.Max), ("max", b.Min)):
        if (given := b.input(node, bound)) is not None:
            result = limit(result, given)
        elif bound in b.attributes(node):
            result = limit(result, b.attribute(node, bound))
    return result


@lowering("Softmax", "LogSoftmax")
def lower_softmax(b: Builder, node: ir.Node) -> Replacement:
    """Softmax and LogSoftmax are their formulas, after the greatest element is taken off."""
    x, rank = widened(b, first(node)), len(known_shape(b, first(node)))
    if (axis := axis_of(b, node, rank)) is None:
        return None
    axes = [axis] if b.opset >= 13 else list(range(axis, rank))
    shifted = b.Sub(x, b.ReduceMax(x, axes=axes))
    powers = b.Exp(shifted)
    total = b.ReduceSum(powers, axes=axes)
    result = b.Div(powers, total) if node.op_type == "Softmax" else b.Sub(shifted, b.Log(total))
    return cast(b, result, known_type(b, first(node)))


@lowering("Hardmax")
def lower_hardmax(b: Builder, node: ir.Node) -> Replacement:
    """Hardmax is 1 where the position equals ArgMax."""
    x, shape = first(node), known_shape(b, first(node))
    if (axis := axis_of(b, node, len(shape))) is None:
        return None
    if b.opset < 13:
        x = in_shape(b, x, (*shape[:axis], product(shape[axis:])))
    is_first_peak = b.Equal(b.ArgMax(x, axis=axis), positions_along(b, x, axis))
    return in_shape(b, cast(b, is_first_peak, known_type(b, x)), shape)


@lowering("Dropout")
def lower_dropout(b: Builder, node: ir.Node) -> Replacement:
    """Outside training, Dropout gives its input and a mask that is true everywhere."""
    x, training = first(node), b.input(node, "training_mode")
    if training is not None and b.scalar(training) is not False:
        return b.decline("it may draw random numbers")
    if len(node.outputs) == 1:
        return x
    return x, b.Expand(b.constant(1, known_type(b, node.outputs[1])), b.Shape(x))
