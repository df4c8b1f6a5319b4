"""Turns coordinates on several axes into offsets on one, so that a plain Gather or ScatterND can do the indexing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder
from onnxkit.rules.lowering.cutting import along, as_scalar, positions
from onnxkit.rules.lowering.sizes import Size, fixed_size, known_shape, known_type, product_of, size_of, sizes_of
from onnxkit.shapes import dims

Coordinate: TypeAlias = Array | ir.Value
"""Places on one axis, counted from the front. Those of several axes broadcast against each other."""


def index_type(b: Builder, *sizes: Size) -> ir.DataType:
    """int32 where it counts all the elements. It also does in an engine that has no int64 to address more with."""
    numbers = [size for size in sizes if isinstance(size, int)]
    is_bounded = len(numbers) == len(sizes) or len(sizes) == 1 or not b.runs("Add", ir.DataType.INT64)
    return ir.DataType.INT32 if is_bounded and math.prod(numbers) <= dims.LARGEST_SIZE else ir.DataType.INT64


def as_value(b: Builder, coordinate: Coordinate, dtype: ir.DataType) -> ir.Value:
    return b.Cast(coordinate, to=dtype) if isinstance(coordinate, ir.Value) else b.constant(coordinate, dtype)


def wrapped(b: Builder, indices: ir.Value, size: Size) -> ir.Value:
    """The indices, with the size added to each negative one."""
    return b.Where(b.Less(indices, 0), b.Add(indices, as_scalar(b, size, known_type(b, indices))), indices)


def from_front(b: Builder, indices: Coordinate, size: Size) -> Coordinate:
    """Indices that are within the axis, and may count from its end."""
    numbers = b.array(indices) if isinstance(indices, ir.Value) else indices
    if numbers is not None and isinstance(size, int):
        return np.where(numbers < 0, numbers.astype(np.int64) + size, numbers)
    if numbers is not None and numbers.min(initial=0) >= 0:
        return numbers
    return wrapped(b, as_value(b, indices, index_type(b, size)), size)


def every_place(b: Builder, size: Size, axis: int, rank: int) -> Coordinate:
    if isinstance(size, int):
        return along(np.arange(size), axis, rank)
    return positions(b, size, ir.DataType.INT64, rank - axis - 1)


def raveled(
    b: Builder, coordinates: Sequence[Coordinate], sizes: Sequence[Size], dtype: ir.DataType | None = None
) -> ir.Value:
    """The offsets in a tensor of these sizes. They are a constant if all the parts are."""
    dtype = dtype or index_type(b, *sizes)
    known: list[Array] = []
    terms: list[ir.Value] = []
    for axis, coordinate in enumerate(coordinates):
        stride = product_of(b, *sizes[axis + 1 :])
        if isinstance(stride, int) and not isinstance(coordinate, ir.Value):
            known.append(coordinate.astype(np.int64) * stride)
        else:
            term = as_value(b, coordinate, dtype)
            terms.append(term if stride == 1 else b.Mul(term, as_scalar(b, stride, dtype)))
    if known:
        terms.append(b.constant(sum(known), dtype))
    return reduce(b.Add, terms)


def element_offsets(b: Builder, data: ir.Value, indices: ir.Value, axis: int) -> ir.Value:
    """Where in the flattened data the indices of GatherElements or ScatterElements point."""
    sizes = sizes_of(b, data)
    coordinates = [
        from_front(b, indices, size) if place == axis else every_place(b, size_of(b, indices, place), place, len(sizes))
        for place, size in enumerate(sizes)
    ]
    return raveled(b, coordinates, sizes)


def row_offsets(b: Builder, data: ir.Value, indices: ir.Value, batch_dims: int = 0) -> tuple[ir.Value, int]:
    """The rows at which the indices of GatherND or ScatterND point, and how many leading axes make a row's number."""
    rank, depth = len(known_shape(b, indices)) - 1, fixed_size(b, indices, -1)
    sizes, numbers = sizes_of(b, data)[: batch_dims + depth], b.array(indices)
    coordinates = [every_place(b, sizes[axis], axis, rank) for axis in range(batch_dims)]
    narrow = indices if numbers is not None else b.Cast(indices, to=index_type(b, *sizes))
    for place, size in enumerate(sizes[batch_dims:]):
        column = b.Gather(narrow, place, axis=rank) if numbers is None else numbers[..., place]
        coordinates.append(from_front(b, column, size))
    return raveled(b, coordinates, sizes), len(sizes)
