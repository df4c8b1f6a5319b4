"""Takes a fixed size back out of a tensor that does not depend on the inputs, such as a mask or a class token."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.lanes import Lane, lanes, slice_windows
from onnxkit.analysis.operands import axis_of, first
from onnxkit.graph import traits, walk
from onnxkit.graph.tensors import Array
from onnxkit.passes.edit.dynamic.walker import Walker, built, padded, with_size
from onnxkit.shapes.polynomial import Dim, product

_DEEPEST = 100
Tables = Callable[[Array, Mapping[int, Dim]], ir.Value | None]
"""Rebuilds a constant for these sizes of its axes, if its entries follow a rule."""


class Unbaker:
    """Rebuilds such tensors. With a `size`, positions count on, as a Range's do. Without, all slices must be equal."""

    def __init__(self, walker: Walker, size: Dim | None = None, tables: Tables | None = None) -> None:
        self._walker, self._b, self._size, self._tables = walker, walker.b, size, tables
        self._done: dict[tuple[ir.Value, int], ir.Value | None] = {}

    def __call__(self, value: ir.Value, axis: int, depth: int = 0) -> ir.Value | None:
        """The value with one slice along the axis, or else with `size` of them. None if its slices are data."""
        shape = self._b.shape(value)
        if shape is None or depth > _DEEPEST:
            return None
        if padded(shape, axis)[axis] in (1, self._size):
            return value
        axis %= len(shape)
        if (value, axis) not in self._done:
            self._done[value, axis] = self._of_value(value, axis, depth)
        return self._done[value, axis]

    def _of_value(self, value: ir.Value, axis: int, depth: int) -> ir.Value | None:
        if (array := self._b.array(value)) is not None:
            return self._of_array(array, axis)
        node = value.producer()
        return self._of_node(node, axis, depth + 1) if node and len(node.outputs) == 1 else None

    def _of_array(self, array: Array, axis: int) -> ir.Value | None:
        if self._tables is not None and self._size is not None:
            return self._tables(array, {axis: self._size})
        start = array.take([0], axis)
        return self._b.constant(start) if np.array_equal(array, np.broadcast_to(start, array.shape)) else None

    def _of_node(self, node: ir.Node, axis: int, depth: int) -> ir.Value | None:
        op = walk.op_name(node)
        from_end = axis - len(self._walker.shape(node.outputs[0]))
        if op == "ConstantOfShape":
            return self._b.like(node, self._walker.patched(first(node), {axis: 1}))
        if op in ("Expand", "Tile") and node.inputs[1] is not None:
            return self._of_repetition(node, node.inputs[1], from_end, depth)
        if op in traits.RESHAPE_OPS:
            return self._of_reshape(node, axis, depth)
        for lane in lanes(self._b, node, self._b.shape):
            if lane.result_axis(0) in (axis, from_end) and op not in ("Slice", "Resize"):
                return self._along_lane(node, lane, depth)
        return self._counting_on(node, axis, depth)

    def _of_repetition(self, node: ir.Node, target: ir.Value, from_end: int, depth: int) -> ir.Value | None:
        length = (self._b.shape(target) or [0])[0]
        source = self(first(node), from_end, depth)
        if source is None or not isinstance(length, int) or (node.op_type == "Tile" and source is not first(node)):
            return None
        if -from_end <= length:
            target = self._walker.patched(target, {from_end: 1})
        return self._b.like(node, source, target)

    def _of_reshape(self, node: ir.Node, axis: int, depth: int) -> ir.Value | None:
        """The reshape of the unbaked source, if the source has the same axis."""
        shape = self._walker.shape(node.outputs[0])
        before = self._b.shape(first(node)) or ()
        wanted = shape[axis], product(shape[:axis])
        alike = (other for other, size in enumerate(before) if (size, product(before[:other])) == wanted)
        source_axis = next(alike, None)
        if source_axis is None or (source := self(first(node), source_axis, depth)) is None:
            return None
        if node.op_type == "Unsqueeze":
            return self._b.like(node, source, *node.inputs[1:])
        return self._walker.reshaped(source, with_size(shape, axis, self._walker.shape(source)[source_axis]))

    def _along_lane(self, node: ir.Node, lane: Lane, depth: int) -> ir.Value | None:
        """The node on its unbaked operands."""
        operands = list(node.inputs)
        unbaked: dict[int, ir.Value] = {}
        for position, value in enumerate(operands):
            if value is not None and position in lane.axes:
                if (new := self(value, lane.axes[position], depth)) is None:
                    return None
                unbaked[position] = new
        sizes = {
            padded(self._walker.shape(new), lane.axes[position])[lane.axes[position]]
            for position, new in unbaked.items()
        }
        for position, new in unbaked.items():
            if position not in lane.broadcasting and self._size in sizes:
                new = self._walker.expanded(new, lane.axes[position], self._size or 1)
            operands[position] = new
        return self._b.like(node, *operands)

    def _counting_on(self, node: ir.Node, axis: int, depth: int) -> ir.Value | None:
        """The node rebuilt for the new size, if it counts positions or cuts a table."""
        b, walker, size = self._b, self._walker, self._size
        if node.op_type == "Slice":
            windows = slice_windows(b, node, walker.shape(first(node))) or {}
            taken = windows.get(axis)
            ends = b.input(node, "ends")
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
