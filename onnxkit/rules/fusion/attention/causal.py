"""Proves that a mask is a triangle."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.analysis import kernels
from onnxkit.analysis.operands import first, inputs
from onnxkit.analysis.slices import slice_windows
from onnxkit.analysis.value_ranges import uniform
from onnxkit.graph import traits
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim, lone_atom

_DEEPEST = 12
_LARGEST_CONSTANT = 1 << 24
_MAPS = ("Cast", "Not", "And", "Or", "Where", "Add", "Sub", "Mul", "Neg", "Equal")
_STRICTNESS = {"Less": (1, 1), "LessOrEqual": (1, 0), "Greater": (-1, 1), "GreaterOrEqual": (-1, 0)}
"""For each comparison, the sign and the number that make it `sign * (left - right) + number <= 0`."""


@dataclass(frozen=True)
class Triangle:
    """Each matrix of the tensor holds `numbers[0]` where `column <= row + offset`, and `numbers[1]` elsewhere."""

    rows: Dim
    columns: Dim
    offset: Dim
    numbers: Array

    def is_causal(self, queries: Dim, past: Dim) -> bool:
        return self.offset == past and _is_size(self.rows, queries) and _is_size(self.columns, past + queries)


def _is_size(size: Dim, wanted: Dim) -> bool:
    """A slice of a table has the size `min(n, 1024)`, which broadcasts against n only when it is n."""
    atom = lone_atom(size)
    is_capped = atom and atom.function == "min" and wanted in atom.arguments
    return size == wanted or bool(
        atom and is_capped and any(argument != wanted and dims.at_least(argument, 2) for argument in atom.arguments)
    )


def triangle_of(b: Builder, value: ir.Value, depth: int = _DEEPEST) -> Triangle | None:
    if (tensor := b.tensor(value)) is not None:
        return _of_array(tensor.numpy()) if tensor.size <= _LARGEST_CONSTANT else None
    node = b.producer(value, "Trilu", "Slice", "Expand", "Tile", *_MAPS, *_STRICTNESS, *traits.RESHAPE_OPS)
    shape = b.shape(value)
    if node is None or shape is None or len(shape) < 2 or not depth:
        return None
    if node.op_type == "Trilu":
        found = _of_trilu(b, node, shape)
    elif node.op_type in _STRICTNESS:
        found = _of_comparison(b, node)
    elif node.op_type in _MAPS:
        found = _mapped(b, node, depth)
    else:
        found = triangle_of(b, first(node), depth - 1)
        found = _sliced(b, node, found, len(shape)) if found and node.op_type == "Slice" else found
    return found if found and (found.rows, found.columns) == shape[-2:] else None


def _of_array(array: Array) -> Triangle | None:
    if array.ndim < 2 or not array.size or min(array.shape[-2:]) < 2 or array.dtype.kind == "O":
        return None
    rows, columns = array.shape[-2:]
    top = array.reshape(-1, columns)[0]
    offset = int(np.count_nonzero(top == top[0])) - 1
    numbers = top[[0, -1]]
    expected = np.where(np.tri(rows, columns, offset, dtype=bool), *numbers)
    return Triangle(rows, columns, offset, numbers) if (array == expected).all() else None


def _of_trilu(b: Builder, node: ir.Node, shape: dims.Shape) -> Triangle | None:
    fill = uniform(b, node.inputs[0])
    shift = b.sizes(node, "k", [0])
    dtype = b.dtype(node.outputs[0])
    if fill is None or not shift or dtype is None:
        return None
    if b.attribute(node, "upper"):
        return Triangle(shape[-2], shape[-1], shift[0] - 1, np.array([0, fill], dtype.numpy()))
    return Triangle(shape[-2], shape[-1], shift[0], np.array([fill, 0], dtype.numpy()))


def _sliced(b: Builder, node: ir.Node, whole: Triangle, rank: int) -> Triangle | None:
    if (windows := slice_windows(b, node)) is None or any(window.step != 1 for window in windows.values()):
        return None
    down, across = windows.get(rank - 2), windows.get(rank - 1)
    offset = whole.offset + (down.first if down else 0) - (across.first if across else 0)
    return Triangle(
        down.length if down else whole.rows, across.length if across else whole.columns, offset, whole.numbers
    )


def _mapped(b: Builder, node: ir.Node, depth: int) -> Triangle | None:
    """An elementwise op on one triangle, whose other operands are the same everywhere."""
    found: list[Triangle] = []
    arrays: list[Any] = []
    for value in inputs(node):
        if (dtype := b.dtype(value)) is None or dtype == ir.DataType.STRING:
            return None
        if (number := uniform(b, value)) is not None:
            arrays.append(np.array(number, dtype.numpy()))
        elif not found and (triangle := triangle_of(b, value, depth - 1)) is not None:
            found.append(triangle)
            arrays.append(triangle.numbers)
        else:
            return None
    if not found or (result := b.dtype(node.outputs[0])) is None or result == ir.DataType.STRING:
        return None
    kernel = kernels.MOVES.get(node.op_type) or kernels.ARITHMETIC[node.op_type]
    try:
        with np.errstate(all="ignore"):
            return replace(found[0], numbers=kernel(kernels.KernelArgs({}, (2,), result.numpy()), *arrays))
    except ValueError:  # a Cast out of range
        return None


@dataclass(frozen=True)
class _Ramp:
    """A tensor of integers that is `base` plus a multiple of each index. Axes count from the last, -1."""

    base: Dim
    slopes: dict[int, tuple[int, Dim]]
    """The multiple, and the length of the axis."""

    def plus(self, other: _Ramp, sign: int) -> _Ramp | None:
        if self.slopes.keys() & other.slopes.keys():
            return None
        added = {axis: (slope * sign, length) for axis, (slope, length) in other.slopes.items()}
        return _Ramp(self.base + other.base * sign, self.slopes | added)


def _of_comparison(b: Builder, node: ir.Node) -> Triangle | None:
    left, right = (_ramp(b, value, _DEEPEST) for value in inputs(node))
    gap = left.plus(right, -1) if left and right else None
    if gap is None or gap.slopes.keys() != {-1, -2}:
        return None
    sign, strictness = _STRICTNESS[node.op_type]
    (down, rows), (across, columns), base = gap.slopes[-2], gap.slopes[-1], gap.base * sign + strictness
    if (down * sign, across * sign) == (-1, 1):  # column - row + base <= 0
        return Triangle(rows, columns, -base, np.array([True, False]))
    if (down * sign, across * sign) == (1, -1):  # row - column + base <= 0
        return Triangle(rows, columns, base - 1, np.array([False, True]))
    return None


def _ramp(b: Builder, value: ir.Value, depth: int) -> _Ramp | None:
    shape = b.shape(value)
    elements = b.elements(value)
    if shape is None or b.dtype(value) != ir.DataType.INT64 or not depth:
        return None
    if elements is not None and len(elements) == 1:
        return _Ramp(elements[0], {})
    if (node := b.producer(value, "Range", "Add", "Sub", *traits.RESHAPE_OPS)) is None:
        return None
    if node.op_type == "Range":
        start = b.sizes(node, "start")
        step = dims.static(b.sizes(node, "delta"))
        return _Ramp(start[0], {-1: (step[0], shape[0])}) if start and step else None
    if node.op_type in ("Add", "Sub"):
        left, right = (_ramp(b, operand, depth - 1) for operand in inputs(node))
        return left.plus(right, 1 if node.op_type == "Add" else -1) if left and right else None
    inner = _ramp(b, first(node), depth - 1)
    before = b.shape(first(node)) or ()
    old, new = ([axis - len(sizes) for axis, size in enumerate(sizes) if size != 1] for sizes in (before, shape))
    if (
        inner is None
        or [before[axis] for axis in old] != [shape[axis] for axis in new]
        or not inner.slopes.keys() <= set(old)
    ):
        return None
    return _Ramp(inner.base, {new[old.index(axis)]: slope for axis, slope in inner.slopes.items()})
