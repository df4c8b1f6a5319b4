"""Cutting, padding and moving single axes, for lowerings. Sizes may be fixed or measured at run time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.graph import tensors
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.sizes import Size, known_shape, known_type, product_of, size_vector
from onnxkit.shapes import dims

TO_THE_END = dims.LARGEST_SIZE
MOST_PARTS = 64
"""The most slices into which a lowering cuts one tensor."""
LARGEST_TABLE = 1 << 22
"""The most elements of a constant, or of a comparison of all pairs, that a lowering adds."""


def known_axis(b: Builder, node: ir.Node, rank: int, name: str = "axis") -> int:
    """The node's axis, counted from the front. If it is variable, the lowering declines."""
    if (axis := b.attribute(node, name)) is None or not -rank <= (axis := int(np.ravel(axis)[0])) < rank:
        raise UnbuildableError(f"its {name} is not a constant within the rank")
    return int(axis % rank)


def sizes_argument(b: Builder, node: ir.Node, name: str) -> list[Size]:
    """Each integer of a list that the node takes as an attribute or an input."""
    known, given = b.sizes(node, name), b.input(node, name)
    if (numbers := dims.static(known)) is not None:
        return list(numbers)
    if given is None or (shape := dims.static(b.shape(given))) is None or len(shape) != 1:
        raise UnbuildableError(f"the length of its {name} is unknown")
    vector = b.Cast(given, to=ir.DataType.INT64)
    return [
        size if known and isinstance(size := known[place], int) else b.Gather(vector, [place])
        for place in range(shape[0])
    ]


def sum_of(b: Builder, *terms: Size) -> Size:
    number = sum(term for term in terms if isinstance(term, int))
    measured = [term for term in terms if not isinstance(term, int)]
    if not measured:
        return number
    total = b.Add(measured[0], number) if number else measured[0]
    for term in measured[1:]:
        total = b.Add(total, term)
    return total


def difference_of(b: Builder, size: Size, less: Size) -> Size:
    return sum_of(b, size, -less) if isinstance(less, int) else b.Sub(size, less)


def quotient_of(b: Builder, size: Size, divisor: int) -> Size:
    """Rounded towards zero, as Div does."""
    if isinstance(size, int):
        return size // divisor if size >= 0 else -(-size // divisor)
    return b.Div(size, divisor)


def as_scalar(b: Builder, size: Size, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
    if isinstance(size, int):
        return b.constant(size, dtype)
    return b.Cast(b.Squeeze(size, axes=[0]), to=dtype)


def constant_like(b: Builder, numbers: Any, value: ir.Value) -> ir.Value:
    return b.constant(numbers, known_type(b, value))


def along(numbers: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along that axis."""
    return numbers.reshape(-1, *[1] * (rank - axis - 1))


def positions(b: Builder, size: Size, dtype: ir.DataType, trailing: int = 0) -> ir.Value:
    """The numbers from 0 to below the size, along an axis that `trailing` axes of size 1 follow."""
    if isinstance(size, int):
        return b.constant(along(np.arange(size), 0, trailing + 1), dtype)
    numbers = b.Cast(b.Range(0, as_scalar(b, size), 1), to=dtype)
    return b.Unsqueeze(numbers, axes=range(1, trailing + 1)) if trailing else numbers


def sliced(b: Builder, value: ir.Value, axis: int, start: Size, end: Size, step: int = 1) -> ir.Value:
    if start == 0 and step == 1 and end in (TO_THE_END, known_shape(b, value)[axis]):
        return value
    if b.opset < 10 and step != 1:
        raise UnbuildableError(f"opset {b.opset} has no Slice with steps")
    starts, ends = ([bound] if isinstance(bound, int) else bound for bound in (start, end))
    return b.Slice(value, starts=starts, ends=ends, axes=[axis], steps=[step] if b.opset >= 10 else None)


def joined(b: Builder, parts: Sequence[ir.Value], axis: int) -> ir.Value:
    return parts[0] if len(parts) == 1 else b.Concat(*parts, axis=axis)


def padded(
    b: Builder, value: ir.Value, widths: Mapping[int, tuple[Size, Size]], fill: Any = None, mode: str | None = None
) -> ir.Value:
    """`widths` holds what to add before and after, by axis. A negative width crops."""
    rank = len(known_shape(b, value))
    pads = [widths.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(rank)]
    if all(width == 0 for width in pads):
        return value
    if b.opset < 11:
        return b.Pad(value, pads=pads, mode=mode, value=None if fill is None else float(fill))
    return b.Pad(value, size_vector(b, *pads), fill, mode=mode)


def permuted(b: Builder, value: ir.Value, order: Sequence[int]) -> ir.Value:
    return value if list(order) == sorted(order) else b.Transpose(value, perm=list(order))


def moved(b: Builder, value: ir.Value, source: int, destination: int) -> ir.Value:
    """One axis takes another place, and the others keep their order."""
    rank = len(known_shape(b, value))
    order = [axis for axis in range(rank) if axis != source % rank]
    order.insert(destination % rank, source % rank)
    return permuted(b, value, order)


def viewed(b: Builder, value: ir.Value, *sizes: Size) -> ir.Value:
    """A Reshape, unless the value has these sizes. A weight stays a constant, and is not read."""
    if b.shape(value) == sizes:
        return value
    numbers = [size for size in sizes if isinstance(size, int)]
    if (weight := b.tensor(value)) is not None and len(numbers) == len(sizes):
        return b.constant(tensors.reshaped(weight, numbers))
    # Without allowzero, a measured size of 0 would copy the input's size.
    may_be_empty = 0 in numbers or (len(numbers) < len(sizes) and b.opset >= 14)
    target = size_vector(b, *sizes)
    exact = b.if_legal(lambda: b.Reshape(value, target, allowzero=1)) if may_be_empty and b.opset >= 14 else None
    return exact or b.Reshape(value, target)


def grouped(b: Builder, value: ir.Value, *groups: Sequence[Size]) -> ir.Value:
    """A Reshape to one axis for each group of sizes."""
    return viewed(b, value, *(product_of(b, *group) for group in groups))


def filled(b: Builder, fill: ir.Value, *sizes: Size) -> ir.Value:
    return b.Expand(fill, size_vector(b, *sizes))


def lowest(dtype: ir.DataType) -> float:
    """The number that no other of the type is below."""
    return -np.inf if dtype.is_floating_point() else int(np.iinfo(dtype.numpy()).min)


def highest(dtype: ir.DataType) -> float:
    """The number that no other of the type is above."""
    return np.inf if dtype.is_floating_point() else int(np.iinfo(dtype.numpy()).max)
