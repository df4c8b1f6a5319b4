"""Exponential, trigonometric and hyperbolic functions, in forms that neither cancel near 0 nor overflow early."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.numbers import float_type

_ERF_REACH = 4
"""From here on, erf is 1 in float32."""
_ERF = (4.5135171, 6.57721942, -0.196427709, -10.1546745, 22.9745186, -23.7782865, 9.52292812)
"""A minimax fit of atanh(erf(4 t)) by odd powers of t, which gives erf within a relative 1e-7."""
_ATAN = (
    1,
    -0.3333314528,
    0.1999355085,
    -0.1420889944,
    0.1065626393,
    -0.07528964,
    0.0429096138,
    -0.0161657367,
    0.0028662257,
)
"""Of the odd powers, for atan from 0 to 1 within 2e-8 (Abramowitz and Stegun, 4.4.49)."""
_SERIES_REACH = 1 / 7
_ONLY_SINGLE = "its series has only the precision of float32"


def _odd_polynomial(b: Builder, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    square = b.Mul(x, x)
    total = b.Mul(square, coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = b.Mul(b.Add(total, coefficient), square)
    return b.Mul(b.Add(total, coefficients[0]), x)


def _atanh_series(b: Builder, x: ir.Value, factor: int) -> ir.Value:
    """A multiple of atanh(x), exact up to rounding within `_SERIES_REACH`."""
    terms = 10 if b.dtype(x) == ir.DataType.DOUBLE else 4
    return _odd_polynomial(b, x, [factor / (2 * power + 1) for power in range(terms)])


def log1p(b: Builder, x: ir.Value) -> ir.Value:
    """log(1 + x), at any opset. Near 0, where the sum would lose x, it is 2 atanh(x / (2 + x))."""
    ratio = b.Div(x, b.Add(x, 2))
    return b.Where(b.Less(b.Abs(ratio), _SERIES_REACH), _atanh_series(b, ratio, 2), b.Log(b.Add(x, 1)))


@lowering("Log1p")
def lower_log1p(b: Builder, node: ir.Node) -> Replacement:
    """Log1p is a series near 0, and Log(1 + x) elsewhere."""
    return log1p(b, first(node))


@lowering("Expm1")
def lower_expm1(b: Builder, node: ir.Node) -> Replacement:
    """Expm1 is Tanh(x / 2) (Exp(x) + 1)."""
    x = first(node)
    return b.Mul(b.Tanh(b.Mul(x, 0.5)), b.Add(b.Exp(x), 1))


@lowering("Erf")
def lower_erf(b: Builder, node: ir.Node) -> Replacement:
    """Erf is the Tanh of a polynomial, to the precision of float32."""
    if float_type(b, first(node)) == ir.DataType.DOUBLE:
        return b.decline(_ONLY_SINGLE)
    scaled = b.Clip(b.Mul(first(node), 1 / _ERF_REACH), min=-1.0, max=1.0)
    return b.Tanh(_odd_polynomial(b, scaled, _ERF))


@lowering("Tan")
def lower_tan(b: Builder, node: ir.Node) -> Replacement:
    """Tan is Sin / Cos."""
    return b.Div(b.Sin(first(node)), b.Cos(first(node)))


@lowering("Cos")
def lower_cos(b: Builder, node: ir.Node) -> Replacement:
    """Cos is 1 - 2 Sin(x / 2)^2. A shift by a quarter turn would round a large angle."""
    sine = b.Sin(b.Mul(first(node), 0.5))
    return b.Sub(1, b.Mul(b.Mul(sine, sine), 2))


@lowering("Atan")
def lower_atan(b: Builder, node: ir.Node) -> Replacement:
    """Atan is a polynomial in x or in 1 / x, whichever is smaller, to the precision of float32."""
    x = first(node)
    if b.dtype(x) == ir.DataType.DOUBLE:
        return b.decline(_ONLY_SINGLE)
    size = b.Abs(x)
    angle = _odd_polynomial(b, b.Div(b.Min(size, 1), b.Max(size, 1)), _ATAN)
    return b.Mul(b.Sign(x), b.Where(b.Greater(size, 1), b.Sub(math.pi / 2, angle), angle))


@lowering("Asin")
def lower_asin(b: Builder, node: ir.Node) -> Replacement:
    """Asin is 2 Atan(x / (1 + sqrt(1 - x^2)))."""
    x = first(node)
    cosine = b.Sqrt(b.Mul(b.Sub(1, x), b.Add(x, 1)))
    return b.Mul(b.Atan(b.Div(x, b.Add(cosine, 1))), 2)


@lowering("Acos")
def lower_acos(b: Builder, node: ir.Node) -> Replacement:
    """Acos is 4 Atan(sqrt(1 - x) / (sqrt(2) + sqrt(1 + x)))."""
    x = first(node)
    return b.Mul(b.Atan(b.Div(b.Sqrt(b.Sub(1, x)), b.Add(b.Sqrt(b.Add(x, 1)), math.sqrt(2)))), 4)


@lowering("Cosh")
def lower_cosh(b: Builder, node: ir.Node) -> Replacement:
    """Cosh is (h^2 + 1 / h^2) / 2, where h is Exp(|x| / 2), and so overflows no sooner than its result."""
    root = b.Exp(b.Mul(b.Abs(first(node)), 0.5))
    half = b.Mul(b.Mul(root, 0.5), root)
    return b.Add(half, b.Div(0.25, half))


@lowering("Sinh")
def lower_sinh(b: Builder, node: ir.Node) -> Replacement:
    """Sinh is Tanh times Cosh."""
    return b.Mul(b.Tanh(first(node)), b.Cosh(first(node)))


@lowering("Asinh")
def lower_asinh(b: Builder, node: ir.Node) -> Replacement:
    """Asinh is log(x + sqrt(x^2 + 1)), with a large x taken out before it is squared."""
    x = first(node)
    size = b.Abs(x)
    large, small = b.Max(size, 1), b.Min(size, 1)
    ratio = b.Div(small, large)
    square = b.Mul(ratio, ratio)
    excess = b.Add(small, b.Div(square, b.Add(b.Sqrt(b.Add(square, 1)), 1)))
    return b.Mul(b.Sign(x), b.Add(b.Log(large), log1p(b, excess)))


@lowering("Acosh")
def lower_acosh(b: Builder, node: ir.Node) -> Replacement:
    """Acosh is Log(x) + Log(1 + sqrt(1 - 1 / x^2))."""
    x = first(node)
    inverse = b.Div(1, x)
    return b.Add(b.Log(x), b.Log(b.Add(b.Sqrt(b.Mul(b.Sub(1, inverse), b.Add(inverse, 1))), 1)))


@lowering("Atanh")
def lower_atanh(b: Builder, node: ir.Node) -> Replacement:
    """Atanh is a series near 0, and Log((1 + x) / (1 - x)) / 2 elsewhere."""
    x = first(node)
    far = b.Mul(b.Log(b.Div(b.Add(x, 1), b.Sub(1, x))), 0.5)
    return b.Where(b.Less(b.Abs(x), _SERIES_REACH), _atanh_series(b, x, 1), far)
