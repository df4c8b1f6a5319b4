"""Simpler booleans and choices."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import keeps_shape
from onnxkit.analysis.value_ranges import uniform
from onnxkit.rewrite import Builder, Replacement, op, rule

_OPPOSITES = {"Less": "GreaterOrEqual", "LessOrEqual": "Greater", "Greater": "LessOrEqual", "GreaterOrEqual": "Less"}


@rule(lambda x: op.Not(op.shared(op.Not(x))) | op.And(x, x) | op.Or(x, x))
def cancel_logic(b: Builder, x: ir.Value) -> Replacement:
    """not not x, x and x, and x or x are x."""
    return x


@rule(
    lambda x, y, flag: op.Not(
        op.named(flag, op.Less(x, y) | op.LessOrEqual(x, y) | op.Greater(x, y) | op.GreaterOrEqual(x, y))
    )
)
def invert_comparison(b: Builder, x: ir.Value, y: ir.Value, flag: ir.Value) -> Replacement:
    """not (x < y) is x >= y, for integers. For floats it is not, because of NaN."""
    if (comparison := b.producer(flag)) is None or (dtype := b.dtype(x)) is None or not dtype.is_integer():
        return None
    return getattr(b, _OPPOSITES[comparison.op_type])(x, y)  # type: ignore[no-any-return]


@rule(lambda flag, to, number: op.Equal(op.shared(op.Cast(flag, attributes=to)) | flag, op.scalar(number)))
def compare_flag_directly(b: Builder, flag: ir.Value, number: float) -> Replacement:
    """A boolean, even if cast to a number, equals 1 where it is true and 0 where it is false."""
    if b.dtype(flag) != ir.DataType.BOOL or number not in (0, 1):
        return None
    return flag if number else b.Not(flag)


@rule(lambda flag, x, y: op.Where(op.shared(op.Not(flag)), x, y))
def swap_where(b: Builder, flag: ir.Value, x: ir.Value, y: ir.Value) -> Replacement:
    """Where on a negated condition swaps its choices."""
    return b.Where(flag, y, x)


@rule(lambda flag, if_true, if_false: op.Where(flag, if_true, if_false))
def remove_decided_where(b: Builder, flag: ir.Value, if_true: ir.Value, if_false: ir.Value) -> Replacement:
    """Where goes when its condition is the same everywhere, or its choices are, and the shape stays."""
    decision = True if if_true is if_false else uniform(b, flag)
    chosen = if_true if decision else if_false
    shape = b.shape(chosen)
    return chosen if decision is not None and shape is not None and shape == b.shape(b.node.outputs[0]) else None


@rule(lambda flag, x, y, lost: op.Where(flag, op.Where(flag, x, lost), y) | op.Where(flag, x, op.Where(flag, lost, y)))
def merge_wheres(b: Builder, flag: ir.Value, x: ir.Value, y: ir.Value, lost: ir.Value) -> Replacement:
    """A choice that is itself a Where on the same condition is already decided."""
    return b.Where(flag, x, y) if any(keeps_shape(b, value, lost) for value in (flag, x, y)) else None
