"""Shorter spellings of elementwise arithmetic."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.affine import as_affine, cancels, may_be_affine, swamps
from onnxkit.analysis.operands import first, inputs
from onnxkit.analysis.rounding import regroups
from onnxkit.analysis.value_ranges import WIDE_FLOATS, is_tame, uniform
from onnxkit.graph import traits
from onnxkit.rewrite import Builder, Replacement, op, rule
from onnxkit.shapes import dims
from onnxkit.targets.onnxruntime import ONLY_ONNXRUNTIME

_STEPS = ("Add", "Sub", "Mul", "Div", "Neg")


@rule(*_STEPS)
@regroups
def merge_constant_steps(b: Builder, node: ir.Node) -> Replacement:
    """Two constant shifts, or two constant factors, become one.

    Only in float32 or wider, and not where the constants cancel or could overflow.
    """
    follows_a_step = may_be_affine(b, node) and any(
        may_be_affine(b, b.sole_producer(operand, *_STEPS)) for operand in node.inputs
    )
    outer = as_affine(b, node) if follows_a_step else None
    inner = None if outer is None else as_affine(b, b.sole_producer(outer.value, *_STEPS))
    if outer is None or inner is None or (dtype := b.dtype(inner.value)) is None:
        return None
    if inner.shift is None and outer.shift is None and inner.scale is not None and outer.scale is not None:
        merged, build = inner.scale * outer.scale, b.Mul
        is_safe = is_tame(merged, dtype)
    elif inner.scale is None and outer.scale is None and inner.shift is not None and outer.shift is not None:
        merged, build = inner.shift + outer.shift, b.Add
        is_safe = not cancels(inner.shift, outer.shift) and not swamps(inner.shift, outer.shift)
    else:
        return None
    if not is_safe or not b.affords(int(merged.size * dtype.itemsize), (*inner.constants, *outer.constants)):
        return None
    return build(inner.value, b.constant(merged, dtype))


@rule(lambda x, c, d: (x + c) + d | (x * c) * d)
def merge_integer_steps(b: Builder, x: ir.Value, c: ir.Value, d: ir.Value) -> Replacement:
    """Two integer constants that are added, or multiplied, one after the other become one."""
    is_integer = (dtype := b.dtype(b.node.outputs[0])) is not None and dtype.is_integer()
    are_numbers = b.scalar(c) is not None and b.scalar(d) is not None and b.tensor(x) is None
    return b.like(b.node, x, b.like(b.node, c, d)) if is_integer and are_numbers else None


@rule(lambda x, y: x * (op.Reciprocal(y) | 1 / y))
@regroups
def divide_directly(b: Builder, x: ir.Value, y: ir.Value) -> Replacement:
    """x * (1 / y) is x / y, in float32 or wider."""
    return b.Div(x, y) if b.dtype(x) in WIDE_FLOATS else None


@rule(lambda x: op.Neg(op.shared(-x)))
def cancel_negations(b: Builder, x: ir.Value) -> Replacement:
    """-(-x) is x."""
    return x


@rule(lambda x: x * -1)
def negate_directly(b: Builder, x: ir.Value) -> Replacement:
    """x * -1 is -x where another rule can then take it in. Elsewhere it stays, since fewer engines run Neg."""
    result = b.node.outputs[0]
    follower = b.sole_reader(result, "Add", "Sub")
    is_absorbed = follower is not None and (follower.op_type == "Add" or follower.inputs[1] is result)
    is_cancelled = b.producer(x, "Neg") or b.sole_reader(result, "Neg")
    is_half = b.rank(x) == 4 and b.producer(x, "Slice", "Split")
    may_rotate = is_half and b.sole_reader(result, "Concat", "Unsqueeze") and b.runs("RotaryEmbedding", b.dtype(x))
    return b.Neg(x) if is_absorbed or is_cancelled or may_rotate else None


@rule(lambda x, y: x + (-y) | x - (-y))
def absorb_negation(b: Builder, x: ir.Value, y: ir.Value) -> Replacement:
    """x + (-y) is x - y, and x - (-y) is x + y."""
    return (b.Sub if b.node.op_type == "Add" else b.Add)(x, y)


def _bounds(b: Builder, node: ir.Node) -> tuple[float, float] | None:
    """The bounds of a Relu or a Clip, if they are in order. A Clip's are the type's limits unless given."""
    if node.op_type == "Relu":
        return 0, math.inf
    if (dtype := b.dtype(first(node))) is None:
        return None
    low, high = (
        b.attribute(node, name, limit) if b.input(node, name) is None else b.scalar(b.input(node, name))
        for name, limit in (("min", dtype.min), ("max", dtype.max))
    )
    return (low, high) if low is not None and high is not None and low <= high else None


@rule("Relu", "Clip")
def merge_clips(b: Builder, node: ir.Node) -> Replacement:
    """Relu and Clip after one another are one, when their ranges overlap."""
    if (inner := b.sole_producer(node.inputs[0], "Relu", "Clip")) is None:
        return None
    if node.op_type == inner.op_type == "Relu":
        return node.inputs[0]
    ranges = [found for clip in (inner, node) if (found := _bounds(b, clip)) is not None]
    if len(ranges) < 2 or (low := max(bounds[0] for bounds in ranges)) > (high := min(bounds[1] for bounds in ranges)):
        return None
    number = int if (dtype := b.dtype(first(inner))) and dtype.is_integer() else float
    return b.Clip(first(inner), min=number(low), max=number(high))


@rule(
    lambda x, low, high: (
        op.Max(op.Min(x, op.scalar(high)), op.scalar(low))
        | op.Min(op.Max(x, op.scalar(low)) | op.Relu(x), op.scalar(high))
        | op.Relu(op.Min(x, op.scalar(high)))
    )
)
def fuse_clip(b: Builder, x: ir.Value, low: float | None, high: float) -> Replacement:
    """Min and Max, or Min and Relu, with scalar limits in the right order are one Clip.

    Before opset 11, where WebGPU lacks Clip and QNN gets it wrong, that is only for onnxruntime's targets.
    """
    if b.opset < 11 and not b.wants(ONLY_ONNXRUNTIME):
        return None
    low = 0 if low is None else low
    # The limits were float32 attributes before opset 11, and onnxruntime has no double kernel at 11.
    has_kernel = b.opset >= 12 or b.dtype(x) != ir.DataType.DOUBLE
    return b.Clip(x, min=low, max=high) if low <= high and has_kernel else None


@rule(*traits.BROADCAST_OPS)
def drop_implied_expand(b: Builder, node: ir.Node) -> Replacement:
    """An operand that was expanded, or filled with one number, stays small when the op broadcasts it anyway.

    WebGPU fails on some exponents that broadcast, so one of several numbers stays small only for onnxruntime's targets.
    """
    if node.op_type in ("Sum", "Mean", "Max", "Min") and b.opset < 8:
        return None
    operands = inputs(node)
    for index, value in enumerate(operands):
        source = b.producer(value, "Expand", "ConstantOfShape")
        if source is None or (dtype := b.dtype(value)) is None:
            continue
        fill = uniform(b, value) if source.op_type == "ConstantOfShape" else None
        shapes = [b.shape(other) for other in operands]
        if source.op_type == "Expand":
            shapes[index] = b.shape(first(source))
        else:
            shapes[index] = None if fill is None else ()
        is_exponent = node.op_type == "Pow" and index == 1
        if is_exponent and any(size != 1 for size in shapes[1] or ()) and not b.wants(ONLY_ONNXRUNTIME):
            continue
        known = [shape for shape in shapes if shape is not None]
        if len(known) == len(shapes) and dims.broadcast_shapes(*known) == b.shape(node.outputs[0]):
            operands[index] = first(source) if fill is None else b.constant(fill, dtype)
            return b.like(node, *operands)
    return None


@rule(*traits.UNARY_OPS, *traits.BROADCAST_OPS)
def compute_before_expand(b: Builder, node: ir.Node) -> Replacement:
    """Arithmetic on a tensor that holds one number everywhere is done once, on that number."""
    operands = inputs(node)
    fills = [value for value in operands if b.tensor(value) is None]
    source = b.sole_producer(fills[0], "Expand", "ConstantOfShape") if len(fills) == 1 else None
    if source is None or (dtype := b.dtype(fills[0])) is None or (shape := b.shape(node.outputs[0])) is None:
        return None
    if any(uniform(b, value) is None for value in operands) or shape != b.shape(fills[0]):
        return None
    numbers = [b.constant(np.array(uniform(b, value)), b.dtype(value) or dtype) for value in operands]
    target = source.inputs[-1] if source.op_type == "ConstantOfShape" else size_builder.size_list(b, shape)
    return None if target is None else b.Expand(b.like(node, *numbers), target)
