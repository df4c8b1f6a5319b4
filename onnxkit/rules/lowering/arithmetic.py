"""Sums, signs, powers, remainders and roundings, in plainer arithmetic."""

from __future__ import annotations

import math
from functools import reduce
from itertools import combinations, permutations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs, keeps_shape
from onnxkit.analysis.value_ranges import uniform
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.numbers import cast, counterpart, float_type, is_blamed, keeps_numbers, widened
from onnxkit.rules.lowering.sizes import fixed_size, in_shape, known_shape, known_type
from onnxkit.targets.target import HALF_ARITHMETIC

_HIGHEST_MULTIPLIED_POWER = 16
_LARGEST_DETERMINANT = 4
_DIGITS_OF_A_QUOTIENT = 3
_FIRST_WITHOUT_FRACTIONS = {ir.DataType.FLOAT: 2**23, ir.DataType.FLOAT16: 2**10, ir.DataType.BFLOAT16: 2**7}


@lowering("Sum")
def lower_sum(b: Builder, node: ir.Node) -> Replacement:
    """Sum is a chain of Adds."""
    return reduce(b.Add, inputs(node))


@lowering("Mean")
def lower_mean(b: Builder, node: ir.Node) -> Replacement:
    """Mean adds up the operands, each divided by their number so that the sum cannot overflow."""
    count = len(node.inputs)
    return reduce(b.Add, (b.Div(value, count) for value in inputs(node)))


@lowering("Max", "Min")
def pair_extremes(b: Builder, node: ir.Node) -> Replacement:
    """A Max or Min of any other number of operands is a chain of those with two."""
    return None if len(node.inputs) == 2 else reduce(getattr(b, node.op_type), inputs(node))


@lowering("Max", "Min")
def extreme_as_clip(b: Builder, node: ir.Node) -> Replacement:
    """A Max or Min of floats with one number is a Clip whose other bound is infinite."""
    if len(node.inputs) != 2 or not known_type(b, first(node)).is_floating_point():
        return None
    for x, bound in permutations(inputs(node)):
        if (number := b.scalar(bound)) is not None and not math.isnan(number) and keeps_shape(b, x, bound):
            low, high = (number, math.inf) if node.op_type == "Max" else (-math.inf, number)
            return b.Clip(x, min=float(low), max=float(high))
    return None


@lowering("Max", "Min")
def extreme_as_choice(b: Builder, node: ir.Node) -> Replacement:
    """A Max or Min of two is a choice by a comparison. A NaN in either operand still gives NaN."""
    if len(node.inputs) != 2:
        return None
    beats = b.Greater if node.op_type == "Max" else b.Less
    for x, other in permutations(inputs(node)):
        array = b.array(other)
        if not known_type(b, x).is_floating_point() or (array is not None and not np.isnan(array).any()):
            return b.Where(beats(other, x), other, x)
    x, other = inputs(node)
    return b.Where(b.Greater(b.Abs(other), -1), b.Where(beats(other, x), other, x), other)


@lowering("Neg")
def lower_neg(b: Builder, node: ir.Node) -> Replacement:
    """Neg multiplies by -1."""
    return b.Mul(first(node), -1)


@lowering("Sub")
def lower_sub(b: Builder, node: ir.Node) -> Replacement:
    """x - y is x + -y."""
    x, y = inputs(node)
    return b.Add(x, b.Neg(y))


@lowering("Abs")
def lower_abs(b: Builder, node: ir.Node) -> Replacement:
    """Abs is the greater of x and -x. An unsigned number is its own."""
    x = first(node)
    return b.Max(x, b.Neg(x)) if known_type(b, x).is_signed() else x


@lowering("Sign")
def lower_sign(b: Builder, node: ir.Node) -> Replacement:
    """Sign chooses 1 above 0 and -1 below it. A zero or a NaN is its own."""
    x = first(node)
    rest = b.Where(b.Less(x, 0), -1, x) if known_type(b, x).is_signed() else x
    return b.Where(b.Greater(x, 0), 1, rest)


@lowering("Reciprocal")
def lower_reciprocal(b: Builder, node: ir.Node) -> Replacement:
    """Reciprocal is 1 / x."""
    return b.Div(1, first(node))


@lowering("Sqrt")
def lower_sqrt(b: Builder, node: ir.Node) -> Replacement:
    """Sqrt is the power of 0.5."""
    return b.Pow(first(node), b.constant(0.5, known_type(b, first(node))))


@lowering("Pow")
def match_exponent_type(b: Builder, node: ir.Node) -> Replacement:
    """An exponent takes the type of the base, if that holds its numbers."""
    base, exponent = inputs(node)
    dtype, own = known_type(b, base), known_type(b, exponent)
    if dtype == own or not is_blamed(b, node, own.name.lower()) or not keeps_numbers(b, exponent, dtype):
        return None
    return b.Pow(base, cast(b, exponent, dtype))


@lowering("Pow")
def multiply_out_power(b: Builder, node: ir.Node) -> Replacement:
    """A small whole power is a product, and the power of 0.5 is Sqrt. A negative one is that of 1 / x."""
    base, exponent = inputs(node)
    power, is_float = uniform(b, exponent), known_type(b, base).is_floating_point()
    if not power or not keeps_shape(b, base, exponent) or not (is_float or power >= 1):
        return None
    if abs(power) == 0.5:
        return b.Sqrt(base) if power > 0 else b.Div(1, b.Sqrt(base))
    if not abs(power) <= _HIGHEST_MULTIPLIED_POWER or power != int(power):
        return None
    result = factor = base if power > 0 else b.Div(1, base)
    for bit in f"{int(abs(power)):b}"[1:]:
        result = b.Mul(result, result)
        if bit == "1":
            result = b.Mul(result, factor)
    return result


@lowering("Pow")
def power_as_exponential(b: Builder, node: ir.Node) -> Replacement:
    """x^y is Exp(y Log(x)), for a constant x above 0 but for 1, or a constant y with no whole number in it."""
    base, exponent = inputs(node)
    dtype, bases, powers = float_type(b, base), b.array(base), b.array(exponent)
    is_positive = bases is not None and ((bases > 0) & (bases != 1) & np.isfinite(bases)).all()
    if not is_positive and (powers is None or (powers == np.rint(powers)).any()):
        return b.decline("its base may be negative")
    logarithm = b.Log(widened(b, base))
    return cast(b, b.Exp(b.Mul(logarithm, cast(b, exponent, known_type(b, logarithm)))), dtype)


@lowering("Mod")
def lower_mod(b: Builder, node: ir.Node) -> Replacement:
    """Mod is what a truncating division leaves. Without `fmod`, a remainder of the wrong sign gains the divisor.

    In float32 it is exact for quotients below 2^33.
    """
    x, divisor = inputs(node)
    dtype = known_type(b, x)
    if dtype.is_floating_point():
        rest = cast(b, _float_remainder(b, widened(b, x), widened(b, divisor)), dtype)
    else:
        rest = b.Sub(x, b.Mul(b.Div(x, divisor), divisor))
    if b.attribute(node, "fmod") or not dtype.is_signed():
        return rest
    return b.Where(b.Less(b.Mul(rest, b.Sign(divisor)), 0), b.Add(rest, divisor), rest)


def _float_remainder(b: Builder, x: ir.Value, divisor: ir.Value) -> ir.Value:
    """Long division, with digits so short that each product with a half of the divisor's bits is exact."""
    if b.wants(HALF_ARITHMETIC) and b.tensor(divisor) is None:
        raise UnbuildableError("in float16 its divisor must be a constant")
    half = (known_type(b, x).mantissa_bitwidth + 2) // 2
    size, step = b.Abs(x), b.Abs(divisor)
    spread = b.Mul(step, 2.0**half + 1)  # Veltkamp's splitting
    high = b.Sub(spread, b.Sub(spread, step))
    parts, rest = (step, high, b.Sub(step, high)), size
    for place in reversed(range(_DIGITS_OF_A_QUOTIENT)):
        unit, high, low = (b.Mul(part, 2.0 ** (place * (half - 1))) for part in parts)
        digit = b.Floor(b.Div(rest, unit))
        less = b.Sub(b.Sub(rest, b.Mul(digit, high)), b.Mul(digit, low))
        # The quotient is rounded, so the digit may be one too many or too few.
        less = b.Where(b.Less(less, 0), b.Add(less, unit), b.Where(b.Less(less, unit), less, b.Sub(less, unit)))
        rest = b.Where(b.Less(rest, unit), rest, less)
    return b.Where(b.Less(size, step), x, b.Mul(rest, b.Sign(x)))


@lowering("Round")
def lower_round(b: Builder, node: ir.Node) -> Replacement:
    """Round adds 1 to Floor if more than a half is left, or if a half is left and Floor is odd."""
    x = first(node)
    floor = b.Floor(x)
    rest = b.Sub(x, floor)
    even = b.Mul(b.Floor(b.Mul(b.Add(floor, 1), 0.5)), 2)
    return b.Where(b.Greater(rest, 0.5), b.Add(floor, 1), b.Where(b.Equal(rest, 0.5), even, floor))


@lowering("Ceil", "Floor")
def mirror_rounding(b: Builder, node: ir.Node) -> Replacement:
    """Ceil(x) is -Floor(-x), and the other way round."""
    mirrored = counterpart(b, node, "Ceil", "Floor")
    return b.Neg(mirrored(b.Neg(first(node))))


@lowering("Floor", "Ceil")
def round_by_cast(b: Builder, node: ir.Node) -> Replacement:
    """Floor and Ceil are a Cast to int32 and back, and a step where that passed x. Large floats are whole already."""
    x, dtype = first(node), known_type(b, first(node))
    if dtype not in _FIRST_WITHOUT_FRACTIONS:
        return b.decline("int32 does not hold its whole part")
    whole = b.Cast(b.Cast(x, to=ir.DataType.INT32.value), to=dtype.value)
    has_passed, step = (b.Greater(whole, x), -1) if node.op_type == "Floor" else (b.Less(whole, x), 1)
    rounded = b.Where(has_passed, b.Add(whole, step), whole)
    return b.Where(b.Less(b.Abs(x), _FIRST_WITHOUT_FRACTIONS[dtype]), rounded, x)


@lowering("Det")
def lower_det(b: Builder, node: ir.Node) -> Replacement:
    """The determinant of a matrix of up to four rows is a signed sum of products, one for each permutation."""
    x = widened(b, first(node))
    size, batch = fixed_size(b, x, -1), known_shape(b, x)[:-2]
    if not 0 < size <= _LARGEST_DETERMINANT:
        return b.decline(f"its matrices have more than {_LARGEST_DETERMINANT} rows")
    entries, orders = in_shape(b, x, (*batch, size * size)), list(permutations(range(size)))
    factors = (b.Gather(entries, [row * size + order[row] for order in orders], axis=len(batch)) for row in range(size))
    signs = [(-1) ** sum(left > right for left, right in combinations(order, 2)) for order in orders]
    total = b.ReduceSum(b.Mul(reduce(b.Mul, factors), signs), axes=[len(batch)], keepdims=0)
    return cast(b, total, known_type(b, first(node)))
