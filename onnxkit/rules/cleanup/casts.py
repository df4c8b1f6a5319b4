"""Casts that change nothing, and chains of them."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.rewrite import Builder, Replacement, op, rule
from onnxkit.targets.onnxruntime import ONLY_ONNXRUNTIME

_Type = ir.DataType
_FLOAT_BITS = {_Type.FLOAT16: (5, 11), _Type.BFLOAT16: (8, 8), _Type.FLOAT: (8, 24), _Type.DOUBLE: (11, 53)}
"""Of the exponent and of the significand."""
_LACKING_IN_QNN = {
    (_Type.UINT8, _Type.FLOAT),
    (_Type.UINT8, _Type.INT64),
    (_Type.BOOL, _Type.INT64),
    (_Type.FLOAT16, _Type.BOOL),
    (_Type.FLOAT16, _Type.UINT8),
}
"""It leaves these Casts to the CPU or gets them wrong, and runs each by way of a third type."""


def holds_all(wide: ir.DataType, narrow: ir.DataType) -> bool:
    """Whether every value of one type is a value of the other."""
    if not all(
        dtype in _FLOAT_BITS or dtype == _Type.BOOL or (dtype.is_integer() and dtype.bitwidth >= 8)
        for dtype in (wide, narrow)
    ):
        return False
    if narrow == _Type.BOOL or wide == _Type.BOOL:
        return narrow == _Type.BOOL
    if narrow in _FLOAT_BITS:
        return wide in _FLOAT_BITS and all(a >= b for a, b in zip(_FLOAT_BITS[wide], _FLOAT_BITS[narrow], strict=True))
    digits = narrow.bitwidth - narrow.is_signed()
    if wide in _FLOAT_BITS:
        return _FLOAT_BITS[wide][1] >= digits
    return wide.is_signed() >= narrow.is_signed() and wide.bitwidth - wide.is_signed() >= digits


@rule("Cast", "CastLike")
def remove_idle_cast(b: Builder, node: ir.Node) -> Replacement:
    """A Cast to the type that its input has goes."""
    dtype = b.dtype(first(node))
    return node.inputs[0] if dtype is not None and dtype == b.dtype(node.outputs[0]) else None


@rule(lambda x, like, rest: op.CastLike(x, like, attributes=rest))
def resolve_cast_like(b: Builder, x: ir.Value, like: ir.Value, rest: dict[str, Any]) -> Replacement:
    """CastLike becomes Cast once the type is known."""
    dtype = b.dtype(like)
    return None if dtype is None else b.Cast(x, to=dtype.value, **rest)


@rule(
    lambda x, between, inner, outer: op.Cast(
        op.named(between, op.shared(op.Cast(x, attributes=inner))), attributes=outer
    )
)
def merge_casts(b: Builder, x: ir.Value, between: ir.Value) -> Replacement:
    """A Cast through a type that holds every value of the source is one Cast. One through a narrower type stays.

    So does a detour that Qualcomm's QNN needs, such as from uint8 by int32 to float, except for onnxruntime's targets.
    """
    source, middle, last = (b.dtype(value) for value in (x, between, b.node.outputs[0]))
    if source is None or middle is None or last is None or not holds_all(middle, source):
        return None
    # Out of range, an integer wraps around where a float is undefined, and text spells the two differently.
    is_same_kind = source.is_floating_point() == middle.is_floating_point()
    if last == _Type.STRING or not (
        is_same_kind or last in _FLOAT_BITS or last == _Type.BOOL or holds_all(last, source)
    ):
        return None
    is_detour = (source, last) in _LACKING_IN_QNN and (source, middle) not in _LACKING_IN_QNN
    if is_detour and not b.wants(ONLY_ONNXRUNTIME):
        return None
    return x if source == last else b.like(b.node, x)
