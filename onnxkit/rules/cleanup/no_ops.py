"""Nodes that provably return one of their inputs."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, input_if_same_shape, inputs, keeps_shape, permutation, sides
from onnxkit.analysis.value_ranges import ignores_zero_sign, uniform
from onnxkit.graph import traits
from onnxkit.rewrite import Builder, Replacement, op, rule

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": True, "Or": False, "Xor": False}


@rule(lambda x: op.Identity(x))
def remove_identity(b: Builder, x: ir.Value) -> Replacement:
    """Identity goes, except where an output needs it for its name."""
    return x


@rule("Dropout")
def remove_dropout(b: Builder, node: ir.Node) -> Replacement:
    """Dropout goes when it is provably not training and nothing reads its mask."""
    training = b.input(node, "training_mode")
    if (training is not None and b.scalar(training) is not False) or any(map(b.is_used, node.outputs[1:])):
        return None
    return node.inputs[0]


@rule("Concat", "Sum", "Mean", "Max", "Min", "Split")
def remove_single_part(b: Builder, node: ir.Node) -> Replacement:
    """Concat, Sum, Mean, Max or Min of one tensor, and Split into one, are that tensor."""
    return node.inputs[0] if len(node.outputs if node.op_type == "Split" else node.inputs) == 1 else None


@rule(*traits.VIEW_OPS)
def remove_idle_view(b: Builder, node: ir.Node) -> Replacement:
    """A layout op that keeps the shape and the order of the elements goes."""
    shape = b.shape(first(node))
    if node.op_type == "Transpose":
        perm = permutation(b, node)
        moving = [axis for axis in perm or () if shape is None or shape[axis] != 1]
        if perm is None or moving != sorted(moving):
            return None
        return node.inputs[0] if shape is None or shape == b.shape(node.outputs[0]) else None
    return input_if_same_shape(b, node)


@rule("Expand", "Tile")
def remove_idle_repeat(b: Builder, node: ir.Node) -> Replacement:
    """Expand and Tile go when they keep the shape."""
    return input_if_same_shape(b, node)


@rule("Pad")
def remove_idle_pad(b: Builder, node: ir.Node) -> Replacement:
    """Pad by nothing goes."""
    pads = b.sizes(node, "pads")
    return node.inputs[0] if pads is not None and not any(pads) else None


@rule(*_NEUTRAL)
def remove_neutral_operand(b: Builder, node: ir.Node) -> Replacement:
    """x + 0, x - 0, x * 1, x / 1, x ** 1, x and true, and x or false are x, when the constant does not enlarge it.

    Adding 0.0 turns -0.0 into 0.0, so it goes only where nothing can tell the two apart.
    """
    for value, other in sides(node):
        number = uniform(b, other)
        if number is None or number != _NEUTRAL[node.op_type] or not keeps_shape(b, value, other):
            continue
        sign = {"Add": 1, "Sub": -1}.get(node.op_type)
        flips_zero = isinstance(number, float) and math.copysign(1, number) == sign
        if not flips_zero or ignores_zero_sign(b, node.outputs[0]):
            return value
    return None


@rule("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")
def remove_idle_reduction(b: Builder, node: ir.Node) -> Replacement:
    """A sum, mean, extreme or product over axes of size 1 that keeps them goes."""
    return input_if_same_shape(b, node)


@rule("MaxPool", "AveragePool")
def remove_idle_pool(b: Builder, node: ir.Node) -> Replacement:
    """A pool over single elements, with no stride or padding, goes."""
    spans = [*b.attribute(node, "kernel_shape"), *b.attribute(node, "strides", ())]
    is_idle = set(spans) == {1} and not any(b.attribute(node, "pads", ())) and len(node.outputs) == 1
    return node.inputs[0] if is_idle else None


@rule("Concat")
def drop_empty_parts(b: Builder, node: ir.Node) -> Replacement:
    """Parts of length 0 leave a Concat."""
    shape = b.shape(node.outputs[0])
    if shape is None or (axis := axis_of(b, node, len(shape))) is None:
        return None
    parts = [value for value in inputs(node) if b.shape(value) != (*shape[:axis], 0, *shape[axis + 1 :])]
    return b.Concat(*parts or node.inputs[:1], axis=axis) if len(parts) < len(node.inputs) else None
