"""Simpler booleans and choices."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs, keeps_shape, sides
from onnxkit.analysis.value_ranges import uniform
from onnxkit.rewrite import Builder, Replacement, op, rule

_OPPOSITES = {"Less": "GreaterOrEqual", "LessOrEqual": "Greater", "Greater": "LessOrEqual", "GreaterOrEqual": "Less"}


@rule(lambda x: op.Not(op.shared(op.Not(x))) | op.And(x, x) | op.Or(x, x))
def cancel_logic(b: Builder, x: ir.Value) -> Replacement:
    """not not x, x and x, and x or x are x."""
    return x


@rule("Not")
def invert_comparison(b: Builder, node: ir.Node) -> Replacement:
    """not (x < y) is x >= y, for integers. For floats it is not, because of NaN."""
    inner = b.sole_producer(node.inputs[0], *_OPPOSITES)
    if inner is None or (dtype := b.dtype(first(inner))) is None or not dtype.is_integer():
        return None
    return getattr(b, _OPPOSITES[inner.op_type])(*inner.inputs)  # type: ignore[no-any-return]


@rule("Equal")
def compare_flag_directly(b: Builder, node: ir.Node) -> Replacement:
    """A boolean, even if cast to a number, equals 1 where it is true and 0 where it is false."""
    for value, constant in sides(node):
        cast = b.producer(value, "Cast")
        flag, number = value if cast is None else first(cast), b.scalar(constant)
        if b.dtype(flag) == ir.DataType.BOOL and number in (0, 1) and keeps_shape(b, flag, constant):
            return flag if number else b.Not(flag)
    return None


@rule(lambda flag, x, y: op.Where(op.shared(op.Not(flag)), x, y))
def swap_where(b: Builder, flag: ir.Value, x: ir.Value, y: ir.Value) -> Replacement:
    """Where on a negated condition swaps its choices."""
    return b.Where(flag, y, x)


@rule("Where")
def remove_decided_where(b: Builder, node: ir.Node) -> Replacement:
    """Where goes when its condition is the same everywhere, or its choices are, and the shape stays."""
    flag, if_true, if_false = inputs(node)
    decision = True if if_true is if_false else uniform(b, flag)
    chosen = if_true if decision else if_false
    shape = b.shape(chosen)
    return chosen if decision is not None and shape is not None and shape == b.shape(node.outputs[0]) else None


@rule("Where")
def merge_wheres(b: Builder, node: ir.Node) -> Replacement:
    """A choice that is itself a Where on the same condition is already decided."""
    operands = inputs(node)
    for index in (1, 2):
        inner = b.sole_producer(operands[index], "Where")
        if inner is not None and inner.inputs[0] is operands[0]:
            kept, dropped = inputs(inner)[index], inputs(inner)[3 - index]
            if keeps_shape(b, kept, dropped) or keeps_shape(b, operands[0], dropped):
                operands[index] = kept
                return b.Where(*operands)
    return None
