"""Sizes for lowerings, which are numbers where the graph fixes them and are measured at run time elsewhere."""

from __future__ import annotations

from itertools import groupby
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.rewrite import Builder
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.shapes import dims

Size: TypeAlias = int | ir.Value
"""A number, or an int64 vector of one element."""


def known_shape(b: Builder, value: ir.Value) -> dims.Shape:
    """The value's shape. Without one, the lowering declines."""
    if (shape := b.shape(value)) is None:
        raise UnbuildableError("the rank of an operand is unknown")
    return shape


def known_type(b: Builder, value: ir.Value) -> ir.DataType:
    """The value's type. Without one, the lowering declines."""
    if (dtype := b.dtype(value)) is None:
        raise UnbuildableError("the type of an operand is unknown")
    return dtype


def fixed_size(b: Builder, value: ir.Value, axis: int) -> int:
    """The size of an axis. If it is dynamic, the lowering declines."""
    if not isinstance(size := known_shape(b, value)[axis], int):
        raise UnbuildableError("its lowering needs fixed sizes")
    return size


def in_shape(b: Builder, value: ir.Value, shape: dims.Shape) -> ir.Value:
    """The value reshaped to symbolic sizes. Those are read from the first tensors that have them, so views can go."""
    if (result := size_builder.reshape(b, value, shape)) is None:
        raise UnbuildableError("its lowering needs fixed sizes")
    return result


def positions_along(b: Builder, value: ir.Value, axis: int) -> ir.Value:
    """The int64 numbers 0, 1, 2... in a shape that broadcasts along that axis of the value."""
    size, later = size_of(b, value, axis), len(known_shape(b, value)) - 1 - axis
    if isinstance(size, int):
        return b.constant(np.arange(size, dtype=np.int64).reshape(size, *[1] * later))
    positions = b.Range(0, b.Squeeze(size, axes=[0]), 1)
    return b.Unsqueeze(positions, axes=list(range(1, later + 1))) if later else positions


def size_of(b: Builder, value: ir.Value, axis: int) -> Size:
    shape = known_shape(b, value)
    if isinstance(size := shape[axis], int):
        return size
    return b.Gather(b.Shape(value), [axis % len(shape)])


def sizes_of(b: Builder, value: ir.Value) -> list[Size]:
    return [size_of(b, value, axis) for axis in range(len(known_shape(b, value)))]


def product_of(b: Builder, *factors: Size) -> Size:
    number = int(np.prod([factor for factor in factors if isinstance(factor, int)], dtype=np.int64))
    measured = [factor for factor in factors if not isinstance(factor, int)]
    if not measured:
        return number
    product = measured[0] if number == 1 else b.Mul(measured[0], number)
    for factor in measured[1:]:
        product = b.Mul(product, factor)
    return product


def size_vector(b: Builder, *sizes: Size) -> ir.Value:
    parts: list[ir.Value] = []
    for are_numbers, run in groupby(sizes, key=lambda size: isinstance(size, int)):
        if are_numbers:
            parts.append(b.constant(list(run), ir.DataType.INT64))
        else:
            parts += [size for size in run if isinstance(size, ir.Value)]
    if len(parts) > 1:
        return b.Concat(*parts, axis=0)
    return parts[0] if parts else b.constant([], ir.DataType.INT64)


def reshaped(b: Builder, value: ir.Value, *sizes: Size) -> ir.Value:
    return b.Reshape(value, size_vector(b, *sizes))
