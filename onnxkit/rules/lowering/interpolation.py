"""The neighbours of a coordinate that is computed at run time, and their weights."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.rewrite import Builder
from onnxkit.rules.lowering.cutting import as_scalar
from onnxkit.rules.lowering.sizes import Size, known_type


def coordinate_type(dtype: ir.DataType) -> ir.DataType:
    """float16 cannot tell the pixels of a large image apart."""
    return dtype if dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT


def neighbours(b: Builder, coordinate: ir.Value, cubic: float | None = None) -> list[tuple[ir.Value, ir.Value]]:
    """Each whole place near the coordinate, with its weight. It is linear, unless `cubic` gives Keys' coefficient."""
    below = b.Floor(coordinate)
    fraction = b.Sub(coordinate, below)
    rest = b.Sub(1.0, fraction)
    if cubic is None:
        return [(below, rest), (b.Add(below, 1.0), fraction)]

    def inner(distance: ir.Value) -> ir.Value:
        return b.Add(b.Mul(b.Sub(b.Mul(distance, cubic + 2), cubic + 3), b.Mul(distance, distance)), 1.0)

    outer = b.Mul(b.Mul(fraction, rest), cubic)
    return [
        (b.Sub(below, 1.0), b.Mul(outer, rest)),
        (below, inner(fraction)),
        (b.Add(below, 1.0), inner(rest)),
        (b.Add(below, 2.0), b.Mul(outer, fraction)),
    ]


def clamped(b: Builder, coordinate: ir.Value, low: int, high: Size) -> ir.Value:
    if isinstance(high, int):
        return b.Clip(coordinate, min=float(low), max=float(high))
    return b.Min(b.Max(coordinate, float(low)), as_scalar(b, high, known_type(b, coordinate)))
