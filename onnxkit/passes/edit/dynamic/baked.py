"""Takes a fixed size back out of a tensor that does not depend on the inputs, such as a mask or a class token."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.lanes import lanes, slice_windows
from onnxkit.analysis.operands import axis_of, first
from onnxkit.graph import traits, walk
from onnxkit.graph.tensors import Array
from onnxkit.passes.edit.dynamic.walker import Walker, built, padded, with_size
from onnxkit.shapes.polynomial import Dim, product

_DEEPEST = 100
Tables = Callable[[Array, Mapping[int, Dim]], ir.Value | None]
"""Rebuilds a constant for these sizes of its axes, if its entries follow a rule."""


class Unbaker:
    """With a `size`, positions count on, as those of a Range do. Without one, all slices must be equal."""

    def __init__(self, walker: Walker, size: Dim | None = None, tables: Tables | None = None) -> None:
        self._walker, self._b, self._size, self._tables = walker, walker.b, size, tables
        self._done: dict[tuple[ir.Value, int], ir.Value | None] = {}

    def __call__(self, value: ir.Value, axis: int, depth: int = 0) -> ir.Value | None:
        """The value with one slice along the axis, or else with `size` of them. None if its slices are data."""
        if (shape := self._b.shape(value)) is None or depth > _DEEPEST:
            return None
        if padded(shape, axis)[axis] in (1, self._size):
            return value
        if (key := (value, axis % len(shape))) not in self._done:
            array, node = self._b.array(value), value.producer()
            if array is not None:
                self._done[key] = self._of_array(array, key[1])
            else:
                self._done[key] = self._of_node(node, key[1], depth + 1) if node and len(node.outputs) == 1 else None
        return self._done[key]

    def _of_array(self, array: Array, axis: int) -> ir.Value | None:
        if self._tables is not None and self._size is not None:
            return self._tables(array, {axis: self._size})
        start = array.take([0], axis)
        return self._b.constant(start) if np.array_equal(array, np.broadcast_to(start, array.shape)) else None

    def _of_node(self, node: ir.Node, axis: int, depth: int) -> ir.Value | None:
        b, walker, op = self._b, self._walker, walk.op_name(node)
        shape = walker.shape(node.outputs[0])
        back = axis - len(shape)
        if op == "ConstantOfShape":
            return b.like(node, walker.patched(first(node), {axis: 1}))
        if op in ("Expand", "Tile") and node.inputs[1] is not None:
            length = (b.shape(node.inputs[1]) or [0])[0]
            source = self(first(node), back, depth)
            if source is None or not isinstance(length, int) or (op == "Tile" and source is not first(node)):
                return None
            return b.like(
                node, source, walker.patched(node.inputs[1], {back: 1}) if -back <= length else node.inputs[1]
            )
        if op in traits.RESHAPE_OPS:
            before, outer = b.shape(first(node)) or (), product(shape[:axis])
            alike = (at for at, size in enumerate(before) if (size, product(before[:at])) == (shape[axis], outer))
            if (at := next(alike, None)) is None or (source := self(first(node), at, depth)) is None:
                return None
            if op == "Unsqueeze":
                return b.like(node, source, *node.inputs[1:])
            return walker.reshaped(source, with_size(shape, axis, walker.shape(source)[at]))
        for lane in lanes(b, node, b.shape):
            if lane.result_axis(0) in (axis, back) and op not in ("Slice", "Resize"):
                given = {at: it for at, it in enumerate(node.inputs) if it is not None and at in lane.axes}
                found = {at: new for at, it in given.items() if (new := self(it, lane.axes[at], depth)) is not None}
                if len(found) < len(given):
                    return None
                sizes = {padded(walker.shape(it), lane.axes[at])[lane.axes[at]] for at, it in found.items()}
                for at in (at for at in found if at not in lane.broadcasting and self._size in sizes):
                    found[at] = walker.expanded(found[at], lane.axes[at], self._size or 1)
                return b.like(node, *(found.get(at, it) for at, it in enumerate(node.inputs)))
        return self._counting_on(node, axis, depth)

    def _counting_on(self, node: ir.Node, axis: int, depth: int) -> ir.Value | None:
        b, walker, size = self._b, self._walker, self._size
        if node.op_type == "Slice":
            windows = slice_windows(b, node, walker.shape(first(node))) or {}
            taken, ends = windows.get(axis), b.input(node, "ends")
            is_start_of_table = taken and (taken.first, taken.step) == (0, 1) and b.tensor(first(node)) is not None
            if size is not None and ends is not None and is_start_of_table:
                new = b.like(node, *node.inputs, ends=walker.patched(ends, {list(windows).index(axis): size}))
                return walker.known(new, with_size(walker.shape(node.outputs[0]), axis, size))
            source = self(first(node), axis, depth) if axis not in windows else None
            return source and b.like(node, source, *node.inputs[1:])
        if size is None:
            return None
        if node.op_type == "GatherElements" and axis_of(b, node, b.rank(first(node))) == axis:
            indices = self(built(node.inputs[1]), axis, depth)
            return indices and b.like(node, first(node), indices)
        if node.op_type == "Trilu" and (source := self(first(node), axis, depth)) is not None:
            return b.like(node, walker.expanded(source, axis, size), *node.inputs[1:])
        if node.op_type == "Range" and b.scalar(node.inputs[2]) == 1 and (dtype := b.dtype(first(node))):
            length = b.Cast(b.Squeeze(walker.sizes([size]), axes=[0]), to=dtype.value)
            return walker.known(b.Range(first(node), b.Add(first(node), length), node.inputs[2]), [size])
        return None
