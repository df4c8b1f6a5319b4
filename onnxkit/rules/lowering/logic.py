"""Comparisons, booleans, choices and bits, in each other and in arithmetic."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.integer_ranges import IntegerRange, IntegerRanges
from onnxkit.analysis.operands import first, inputs, sides
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.numbers import cast, counterpart
from onnxkit.rules.lowering.sizes import known_shape, known_type
from onnxkit.shapes import dims
from onnxkit.targets.target import HALF_ARITHMETIC

_Type = ir.DataType
_MIRRORED = {"Less": "Greater", "Greater": "Less", "LessOrEqual": "GreaterOrEqual", "GreaterOrEqual": "LessOrEqual"}
_MOST_BITS = 16


@lowering("IsNaN")
def turn_nan_guard(b: Builder, node: ir.Node) -> Replacement:
    """A Where that replaces the NaNs of x by a constant keeps x where its magnitude is above -1."""
    x, guard = first(node), b.sole_reader(node.outputs[0], "Where")
    if guard is None or guard.inputs[2] is not x or b.tensor(guard.inputs[1]) is None:
        return None
    return {guard.outputs[0]: b.Where(b.Greater(b.Abs(x), -1), x, guard.inputs[1])}


@lowering("IsNaN")
def nan_is_unordered(b: Builder, node: ir.Node) -> Replacement:
    """Only a NaN's magnitude is not above -1. Compilers that fold x != x away leave that comparison alone.

    It is negated as a number, since QNN turns a Not into the opposite comparison, which a NaN fails too.
    """
    return b.Less(b.Cast(b.Greater(b.Abs(first(node)), -1), to=_Type.FLOAT.value), 0.5)


@lowering("IsNaN")
def nan_is_unequal(b: Builder, node: ir.Node) -> Replacement:
    """Only a NaN does not equal itself."""
    return b.Not(b.Equal(first(node), first(node)))


def _detected_side(b: Builder, node: ir.Node) -> ir.Value | None:
    """IsInf's operand, turned so that each infinity that counts is positive. None if none counts."""
    if b.wants(HALF_ARITHMETIC):
        raise UnbuildableError("in float16 the target cannot tell an infinity from a large number")
    x, positive, negative = first(node), b.attribute(node, "detect_positive"), b.attribute(node, "detect_negative")
    if negative:
        return b.Abs(x) if positive else b.Neg(x)
    return x if positive else None


@lowering("IsInf")
def inf_is_equal(b: Builder, node: ir.Node) -> Replacement:
    """IsInf compares x, -x or |x| with infinity."""
    x = _detected_side(b, node)
    return b.Greater(first(node), math.inf) if x is None else b.Equal(x, math.inf)


@lowering("IsInf")
def inf_is_beyond(b: Builder, node: ir.Node) -> Replacement:
    """Only infinity is above the greatest number of its type."""
    x = _detected_side(b, node)
    return x and b.Greater(x, float(known_type(b, x).max))


@lowering(*_MIRRORED)
def mirror_comparison(b: Builder, node: ir.Node) -> Replacement:
    """x < y is y > x, and so on."""
    x, y = inputs(node)
    return counterpart(b, node, node.op_type, _MIRRORED[node.op_type])(y, x)


@lowering("LessOrEqual", "GreaterOrEqual")
def lower_or_equal(b: Builder, node: ir.Node) -> Replacement:
    """x <= y is x < y or x == y. For integers, which have no NaN, it is not x > y."""
    low, high = inputs(node) if node.op_type == "LessOrEqual" else inputs(node)[::-1]
    if known_type(b, low).is_integer():
        return b.Not(b.Greater(low, high))
    return b.Or(b.Less(low, high), b.Equal(low, high))


@lowering("Equal")
def lower_equal(b: Builder, node: ir.Node) -> Replacement:
    """Numbers are equal if each is at most the other, and booleans if they do not differ."""
    x, y = inputs(node)
    dtype = known_type(b, x)
    if dtype == _Type.BOOL:
        return b.Not(b.Xor(x, y))
    if dtype.is_integer():
        return b.Not(b.Or(b.Less(x, y), b.Greater(x, y)))
    return b.And(b.LessOrEqual(x, y), b.GreaterOrEqual(x, y))


@lowering("Not")
def lower_not(b: Builder, node: ir.Node) -> Replacement:
    """Not is true where the boolean, as a float, is below a half."""
    return b.Less(cast(b, first(node), _Type.FLOAT), 0.5)


@lowering("And", "Or", "Xor")
def logic_as_arithmetic(b: Builder, node: ir.Node) -> Replacement:
    """On the floats 0 and 1, And is a product, Or is a sum, and Xor is a difference, each cast back to bool."""
    combine = {"And": b.Mul, "Or": b.Add, "Xor": b.Sub}[node.op_type]
    return b.Cast(combine(*(cast(b, value, _Type.FLOAT) for value in inputs(node))), to=_Type.BOOL.value)


@lowering("And", "Or")
def apply_de_morgan(b: Builder, node: ir.Node) -> Replacement:
    """x or y is not (not x and not y), and the other way round."""
    dual = counterpart(b, node, "And", "Or")
    return b.Not(dual(*map(b.Not, inputs(node))))


@lowering("Xor")
def lower_xor(b: Builder, node: ir.Node) -> Replacement:
    """Xor is true where either is, and not both."""
    x, y = inputs(node)
    return b.And(b.Or(x, y), b.Not(b.And(x, y)))


@lowering("Where")
def where_as_logic(b: Builder, node: ir.Node) -> Replacement:
    """A choice between booleans is (c and x) or (not c and y)."""
    flag, x, y = inputs(node)
    return b.Or(b.And(flag, x), b.And(b.Not(flag), y)) if b.dtype(x) == _Type.BOOL else None


@lowering("Where")
def where_as_arithmetic(b: Builder, node: ir.Node) -> Replacement:
    """A choice between integers or finite constants is c x + (1 - c) y. An infinity would turn that into NaN."""
    flag, x, y = inputs(node)
    dtype = known_type(b, x)
    largest = _Type.FLOAT16.max if b.wants(HALF_ARITHMETIC) else math.inf
    are_finite = dtype.is_floating_point() and all(
        (array := b.array(value)) is not None and (abs(array) < largest).all() for value in (x, y)
    )
    if not (dtype.is_integer() or are_finite):
        return None
    weight = cast(b, flag, dtype)
    return b.Add(b.Mul(weight, x), b.Mul(b.Sub(1, weight), y))


@lowering("Where")
def where_as_gather(b: Builder, node: ir.Node) -> Replacement:
    """Any choice gathers from its two operands, stacked, by the condition. It needs fixed sizes."""
    if (shape := dims.static(known_shape(b, node.outputs[0]))) is None:
        return b.decline("its lowering needs fixed sizes")
    flag, x, y = inputs(node)
    picks, if_true, if_false = (b.Expand(value, [1, *shape]) for value in (cast(b, flag, _Type.INT32), x, y))
    return b.Squeeze(b.GatherElements(b.Concat(if_false, if_true, axis=0), picks, axis=0), axes=[0])


@lowering("BitwiseNot")
def lower_bitwise_not(b: Builder, node: ir.Node) -> Replacement:
    """BitwiseNot takes x from the number whose bits are all set."""
    dtype = known_type(b, first(node))
    return b.Sub(-1 if dtype.is_signed() else int(dtype.max), first(node))


@lowering("BitShift")
def lower_bit_shift(b: Builder, node: ir.Node) -> Replacement:
    """A shift of unsigned numbers by constant counts multiplies or divides by powers of two."""
    x, counts, dtype = first(node), b.array(node.inputs[1]), known_type(b, first(node))
    if counts is None or dtype.is_signed() or (counts >= dtype.bitwidth).any():
        return b.decline("only a shift of unsigned numbers by a constant within their width is a product")
    scale = b.Mul if b.attribute(node, "direction") == "LEFT" else b.Div
    return scale(x, b.constant(np.left_shift(np.ones_like(counts), counts), dtype))


@lowering("BitwiseAnd")
def mask_as_remainder(b: Builder, node: ir.Node) -> Replacement:
    """A mask of the lowest bits is the remainder by a power of two."""
    for x, mask in sides(node):
        number = b.scalar(mask)
        if number is not None and 0 < number < known_type(b, x).max and not number & (number + 1):
            return b.Mod(x, b.Add(mask, 1))
    return None


@lowering("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def lower_bit_by_bit(b: Builder, node: ir.Node) -> Replacement:
    """On numbers from 0 to 65535, And sums the products of the bits. Or and Xor take it from x + y, once or twice."""
    ranges = [IntegerRanges(b).of(value) for value in inputs(node)]
    widths = [each.high.bit_length() for each in ranges if each and each.is_within(IntegerRange(0, 2**_MOST_BITS - 1))]
    if len(widths) < 2:
        return b.decline(f"nothing proves that its operands have at most {_MOST_BITS} bits and no sign")
    x, y = (cast(b, value, _Type.INT32) for value in inputs(node))

    def bit(value: ir.Value, place: int) -> ir.Value:
        return b.Sub(b.Div(value, 2**place), b.Mul(b.Div(value, 2 ** (place + 1)), 2))

    result = reduce(b.Add, (b.Mul(b.Mul(bit(x, place), bit(y, place)), 2**place) for place in range(min(widths) or 1)))
    if node.op_type != "BitwiseAnd":
        result = b.Sub(b.Add(x, y), result if node.op_type == "BitwiseOr" else b.Mul(result, 2))
    return cast(b, result, known_type(b, first(node)))
