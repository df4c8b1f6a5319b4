"""Rebuilds a constant with an entry for each position, such as a mask, a ramp or a grid, for any size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.graph import traits
from onnxkit.graph.tensors import Array, shape_of
from onnxkit.passes.edit.dynamic import patterns
from onnxkit.passes.edit.dynamic.evidence import constant_behind
from onnxkit.passes.edit.dynamic.exports import MOST_FORMULAS
from onnxkit.passes.edit.dynamic.reader import Number, SizeReader, tolerance_of
from onnxkit.passes.edit.dynamic.walker import built, padded, with_size
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim

_Type = ir.DataType


def follow_the_exports(reader: SizeReader, node: ir.Node, position: int) -> bool:
    """Rebuild an operand if it is a constant whose shape differs between the exports. Returns whether it was."""
    operands = [node.inputs[position], *(twin.inputs[position] for _, twin in reader.evidence.twins(node))]
    shapes = [shape_of(tensor) for operand in operands if (tensor := constant_behind(operand)) is not None]
    if len(shapes) < len(operands) or len(set(shapes)) == 1:
        return False
    name = getattr(node.inputs[position], "name", "")
    sizes: dict[int, Dim] = {}
    if len(set(map(len, shapes))) == 1:
        for axis, lengths in enumerate(zip(*shapes, strict=True)):
            if len(set(lengths)) > 1:
                sizes[axis] = reader.read(node, Number(f"length in {name!r}", lengths, _beside(reader, node, lengths)))
    table = PositionTable(reader, node, reader.evidence.arrays(node, position), sizes) if sizes else None
    if table is None or (new := table.rebuilt() or table.cut_from_the_longest()) is None:
        reader.refuse(node, f"reads {name!r}, whose values follow the size in no simple way, or are other weights")
    reader.set_input(node, position, new)
    return True


def doubt_kept_table(reader: SizeReader, node: ir.Node, position: int) -> None:
    """A constant that meets no free axis may still be made for the size: a filler, a grid, or positions."""
    b = reader.b
    evidence = reader.evidence
    operand = built(node.inputs[position])
    op = node.op_type
    shape = dims.static(b.shape(operand))
    others = [b.shape(value) or () for value in inputs(node) if value in reader.data]
    if not shape or not others or op not in ("Concat", "GridSample", *traits.BROADCAST_OPS):
        return
    free = [size for other in others for size in other if evidence.is_free(size)]
    if op == "Concat":
        axis = axis_of(b, node, len(shape)) or 0
        is_doubtful = shape[axis] > 2 and any(
            evidence.is_free(other[axis]) for other in others if len(other) == len(shape)
        )
        is_doubtful = is_doubtful and _is_filler(reader, operand)
    elif op == "GridSample":
        is_doubtful = bool(free)
    else:
        stretching = (
            size
            for axis, size in enumerate(shape, -len(shape))
            if all(padded(other, axis)[axis] == 1 for other in others)
        )
        free = [size for length in stretching if length > 2 for size in evidence.seen_as(length)]
        is_doubtful = bool(free)
    if is_doubtful and not reader.is_shown(node, free):
        reader.doubts.add(node, f"reads {operand.name!r}, whose shape {shape} is kept, but may follow from the size")


def _is_filler(reader: SizeReader, value: ir.Value) -> bool:
    """Whether it has one number throughout, which learnt tokens have not."""
    if (source := reader.b.producer(value, "Expand", "Cast")) is not None:
        return _is_filler(reader, first(source))
    if (tensor := constant_behind(value)) is None:
        return reader.b.producer(value, "ConstantOfShape") is not None
    return len(np.unique(tensor.numpy())) == 1


def _beside(reader: SizeReader, node: ir.Node, lengths: Sequence[int]) -> Dim:
    """A free size of one of the node's operands: the one with these lengths, if there is one."""
    evidence = reader.evidence
    shapes = (reader.b.shape(value) or () for value in node.inputs if value is not None)
    free = [size for shape in shapes for size in shape if evidence.is_free(size)]
    return max(free, key=lambda size: evidence.values(size) == list(lengths), default=0)


class PositionTable:
    """One constant as each export has it, and the sizes that some of its axes are to get."""

    def __init__(self, reader: SizeReader, node: ir.Node, arrays: Sequence[Array], sizes: Mapping[int, Dim]) -> None:
        self._reader, self._b, self._node, self._sizes = reader, reader.b, node, sizes
        self._dtype = _Type.from_numpy(arrays[0].dtype)
        self._tolerance = tolerance_of(self._dtype)
        self._shape = [sizes.get(axis, length) for axis, length in enumerate(arrays[0].shape)]
        self._arrays = patterns.without_repeats(arrays)
        self._axes = sorted(axis for axis in sizes if any(array.shape[axis] > 1 for array in self._arrays))
        """The free axes along which the values change."""

    def rebuilt(self, may_broadcast: bool = False) -> ir.Value | None:
        """The table for the new sizes, or None if its values follow no simple rule."""
        if any(self._reader.evidence.was(size) == 1 for size in self._sizes.values()):
            self._doubt("a single entry")
        if not self._axes:
            new = self._numbers(self._arrays, self._dtype)
        elif self._b.opset < 11:
            new = None
        else:
            new = self._as_plane() or self._by_diagonals() or self._by_parts() or self._unflattened()
        return new and self._repeated(new, may_broadcast)

    def cut_from_the_longest(self) -> ir.Value | None:
        """The start of the longest export's table, if each export holds a start of that."""
        reader = self._reader
        longest = max(self._arrays, key=np.size)
        starts = (longest[tuple(map(slice, array.shape))] for array in self._arrays)
        if not self._axes or not all(map(self._is_close, starts, self._arrays)):
            return None
        sizes = [self._sizes[axis] for axis in self._axes]
        for size, axis in zip(sizes, self._axes, strict=True):
            limit = f"{reader.doubts.spelled(size)} up to {longest.shape[axis]}"
            readings = [size, dims.minimum(size, longest.shape[axis])]
            reader.doubts.add(self._node, f"reads a table that the exports hold only for {limit}", readings)
        cut = self._b.Slice(
            self._b.constant(longest), starts=[0] * len(sizes), ends=reader.sizes(sizes), axes=self._axes
        )
        return self._repeated(self._known(cut), may_broadcast=False)

    def _repeated(self, value: ir.Value, may_broadcast: bool) -> ir.Value:
        """The value repeated along the axes whose slices are equal. Those that it may broadcast along stay short."""
        for axis, size in enumerate(self._shape):
            if not (may_broadcast and axis in self._sizes):
                value = self._reader.expanded(value, axis, size)
        return value

    @property
    def _changing_shape(self) -> list[Dim]:
        return [self._sizes[axis] if axis in self._axes else size for axis, size in enumerate(self._arrays[0].shape)]

    def _known(self, value: ir.Value) -> ir.Value:
        return self._reader.known(value, self._changing_shape)

    def _doubt(self, what: str) -> None:
        if not self._reader.evidence.varies(self._sizes.values(), len(self._arrays)):
            self._reader.doubts.add(self._node, f"reads {what} that is kept, but may follow from the size")

    def _as_plane(self) -> ir.Value | None:
        """The table as a start plus a step for each position along each axis, if it is one."""
        planes = [plane for array in self._arrays if (plane := patterns.plane(array, self._axes, self._tolerance))]
        if len(planes) < len(self._arrays):
            return None
        wide = _Type.DOUBLE if self._dtype == _Type.DOUBLE else _Type.FLOAT
        if self._dtype.is_integer():
            wide = _Type.INT64
        starts, *steps = zip(*planes, strict=True)
        total = self._numbers(starts, wide)
        for axis, step in zip(self._axes, steps, strict=True):
            if total is None or (factor := self._numbers(step, wide)) is None:
                return None
            positions = self._reader.cast(self._positions(axis, len(self._shape)), wide)
            total = self._b.Add(total, positions if self._b.scalar(factor) == 1 else self._b.Mul(positions, factor))
        is_counting = np.abs(starts[0]).max() <= 2 and all(np.isin(step[0], (0, 1)).all() for step in steps)
        if not is_counting:
            self._doubt("a ramp")
        return total and self._reader.cast(total, self._dtype)

    def _by_diagonals(self) -> ir.Value | None:
        """The table as a function of column less row: a causal or banded mask, or a bias by distance."""
        rank = len(self._shape)
        b = self._b
        rule = patterns.Diagonals.of(self._arrays, self._tolerance) if self._axes == [rank - 2, rank - 1] else None
        if rule is None:
            return None
        if not rule.is_triangle:
            self._doubt("a band or a slope")
        distances = b.Sub(self._positions(-1, 2), self._positions(-2, 2))
        # Where runs on integers in more runtimes than Clip, Min and Max do.
        below = b.Where(b.Less(distances, rule.low), b.Sub(rule.low, distances), 0)
        above = b.Where(b.Greater(distances, rule.high), b.Sub(distances, rule.high), 0)
        inside = b.Sub(b.Add(distances, below), above)
        values = b.Gather(b.constant(rule.band), b.Sub(inside, rule.low), axis=rank - 2)
        for slope, steps in zip(rule.slopes, (below, above), strict=True):
            if slope.any():
                values = b.Add(values, b.Mul(self._reader.cast(steps, self._dtype), b.constant(slope, self._dtype)))
        return self._known(values)

    def _by_parts(self) -> ir.Value | None:
        """The table rebuilt in the parts that its axis was joined of, as a detector's anchors are of its levels."""
        evidence, axis = self._reader.evidence, self._axes[0]
        ways = evidence.joined.get(self._sizes[axis], {})
        for parts in ways:
            lengths = np.array([evidence.values(part) for part in parts])
            cuts = [np.split(array, lengths[:-1, index].cumsum(), axis) for index, array in enumerate(self._arrays)]
            pieces = []
            for part, arrays in zip(parts, zip(*cuts, strict=True), strict=True):
                sizes = {index: self._sizes[index] for index in self._axes[1:]} | {axis: part}
                pieces.append(self._inner(arrays, sizes))
            if None not in pieces:
                self._doubt_order(len(ways))
                return self._known(self._b.Concat(*pieces, axis=axis))
        return None

    def _unflattened(self) -> ir.Value | None:
        """The table rebuilt as a grid, along an axis that was merged of rows and columns."""
        evidence, axis = self._reader.evidence, self._axes[0]
        ways = evidence.merged.get(self._sizes[axis], {})
        for factors in ways:
            arrays = [
                array.reshape(
                    *array.shape[:axis], *(evidence.values(size)[index] for size in factors), *array.shape[axis + 1 :]
                )
                for index, array in enumerate(self._arrays)
            ]
            later = {index + len(factors) - 1: self._sizes[index] for index in self._axes[1:]}
            if (grid := self._inner(arrays, dict(enumerate(factors, axis)) | later)) is not None:
                self._doubt_order(len(ways))
                return self._reader.reshaped(grid, self._changing_shape)
        return None

    def _inner(self, arrays: Sequence[Array], sizes: Mapping[int, Dim]) -> ir.Value | None:
        free = {axis: size for axis, size in sizes.items() if not isinstance(size, int)}
        return PositionTable(self._reader, self._node, arrays, free).rebuilt()

    def _doubt_order(self, ways: int) -> None:
        if ways > 1:
            self._doubt("an order of cells")

    def _positions(self, axis: int, rank: int) -> ir.Value:
        """The numbers 0, 1, 2 and so on, along this axis."""
        reader, size = self._reader, self._shape[axis]
        counting = reader.known(self._b.Range(0, self._b.Squeeze(reader.sizes([size]), axes=[0]), 1), [size])
        return reader.reshaped(counting, with_size([1] * rank, axis, size))

    def _numbers(self, arrays: Sequence[Array], dtype: ir.DataType) -> ir.Value | None:
        """A constant of one shape, whose elements are the same in each export or follow from the sizes."""
        if all(self._is_close(array, arrays[0]) for array in arrays[1:]):
            return self._b.constant(arrays[0], dtype)
        is_short = arrays[0].size <= MOST_FORMULAS and arrays[0].dtype.kind in "iuf"
        if not is_short or any(array.shape != arrays[0].shape for array in arrays):
            return None
        return self._reader.numbers_of(self._node, arrays, list(self._sizes.values()), dtype, self._tolerance)

    def _is_close(self, one: Array, other: Array) -> bool:
        return patterns.is_close(one, other, self._tolerance)
