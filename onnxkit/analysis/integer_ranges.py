"""Proves that a tensor holds only whole numbers between two bounds, on every run that succeeds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs
from onnxkit.graph import traits
from onnxkit.graph.tensors import Tensor
from onnxkit.rewrite import Builder
from onnxkit.shapes.polynomial import Dim, bounds, symbols

LARGEST_COUNT = 2**29
"""No size that is measured at run time is taken to be larger, so that a few of them add up within int32.

A float tensor of so many elements takes 2 GiB, which is more than an engine without int64 can address.
"""

_Type = ir.DataType
_SIGNIFICAND_BITS = {_Type.BFLOAT16: 8, _Type.FLOAT16: 11, _Type.FLOAT: 24, _Type.DOUBLE: 53}
_LARGEST_READ = 1 << 22
_LARGEST_STRIDE = 1 << 12
"""A larger multiple of a size, as in a hash, is not taken for a count of elements."""
_DEEPEST_SEARCH = 48
_KEEPS_ALL = traits.VIEW_OPS | {"Identity"}
_KEEPS_SOME = _KEEPS_ALL | {
    *("Slice", "Split", "Expand", "Tile", "Compress", "Gather", "GatherElements", "GatherND"),
    *("DepthToSpace", "SpaceToDepth", "ReverseSequence", "TopK", "Floor", "Ceil", "Round"),
}
_INDEXES_AXIS = ("Gather", "GatherElements", "ScatterElements")


@dataclass(frozen=True)
class IntegerRange:
    """The whole numbers from `low` to `high`, both included."""

    low: int
    high: int

    @classmethod
    def of_type(cls, dtype: ir.DataType | None) -> IntegerRange | None:
        """The whole numbers that a type holds without a gap."""
        if dtype == _Type.BOOL:
            return cls(0, 1)
        if dtype in _SIGNIFICAND_BITS:
            return cls(-(2 ** _SIGNIFICAND_BITS[dtype]), 2 ** _SIGNIFICAND_BITS[dtype])
        return cls(int(dtype.min), int(dtype.max)) if dtype is not None and dtype.is_integer() else None

    @classmethod
    def around(cls, numbers: Iterable[int]) -> IntegerRange:
        listed = list(numbers)
        return cls(min(listed), max(listed))

    @property
    def ends(self) -> tuple[int, int]:
        return self.low, self.high

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def is_within(self, other: IntegerRange | None) -> bool:
        return other is not None and other.low <= self.low and self.high <= other.high

    def fits(self, dtype: ir.DataType | None) -> bool:
        return self.is_within(IntegerRange.of_type(dtype))


class IntegerRanges:
    """The ranges of values near one node. It does not follow edits, so a rule makes its own."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._known: dict[ir.Value, IntegerRange | None] = {}
        self._depth = 0

    def of(self, value: ir.Value) -> IntegerRange | None:
        """None where the value may hold a fraction. An integer about which nothing is known has its type's range."""
        if value not in self._known:
            dtype, found = self._b.dtype(value), self.before_wrapping(value)
            if found is None or not found.fits(dtype):
                found = None if dtype in _SIGNIFICAND_BITS else IntegerRange.of_type(dtype)
            if found is not None and not found.fits(_Type.INT32):
                found = self._as_indices(value) or found
            self._known[value] = found
        return self._known[value]

    def before_wrapping(self, value: ir.Value) -> IntegerRange | None:
        """What the value's node would give if its type had no limits."""
        b = self._b
        if (tensor := b.tensor(value)) is not None:
            return _of_tensor(tensor)
        if (elements := b.elements(value)) and (sizes := _hull(map(_of_size, elements))) is not None:
            return sizes
        node = value.producer()
        if node is None or b.schema(node) is None or self._depth >= _DEEPEST_SEARCH:
            return None
        self._depth += 1
        found = self._result(node, value)
        self._depth -= 1
        return found

    def _as_indices(self, value: ir.Value) -> IntegerRange | None:
        """A run fails if an index is out of range. A reader in a branch proves nothing, since it may not run."""
        b, source = self._b, value.producer()
        graph = value.graph if source is None else source.graph
        for reader in (node for node in b.readers(value) if node.graph is graph):
            if reader.op_type in _INDEXES_AXIS and not reader.domain and reader.inputs[1] is value:
                length = self._length(first(reader), [b.attribute(reader, "axis")])
                return IntegerRange(-length, length - 1)
            is_view = reader.op_type in _KEEPS_ALL and not reader.domain and reader.inputs[0] is value
            if is_view and (found := self._as_indices(reader.outputs[0])) is not None:
                return found
        return None

    def _length(self, value: ir.Value, axes: Sequence[int] | None) -> int:
        """The most elements along these axes together, or along all."""
        if not (shape := self._b.shape(value)):
            return LARGEST_COUNT
        sizes = [shape[axis % len(shape)] for axis in axes] if axes else shape
        most = math.prod(int(min(bounds(size)[1], LARGEST_COUNT)) for size in sizes)
        return most if all(isinstance(size, int) for size in sizes) else min(most, LARGEST_COUNT)

    def _result(self, node: ir.Node, value: ir.Value) -> IntegerRange | None:
        b, op = self._b, node.op_type
        if b.dtype(value) == _Type.BOOL:
            return IntegerRange(0, 1)
        if op in ("ArgMax", "ArgMin") or (op == "TopK" and value.index() == 1):
            return IntegerRange(0, self._length(first(node), [b.attribute(node, "axis")]) - 1)
        if op in ("NonZero", "Shape", "Size"):
            return IntegerRange(0, self._length(first(node), None))
        if op == "ConstantOfShape":
            return IntegerRange(0, 0) if (fill := b.attribute(node, "value")) is None else _of_tensor(fill)
        if op in _KEEPS_SOME or op in ("Cast", "ReduceMax", "ReduceMin"):
            return self.of(first(node))
        if op in ("Concat", "Where", "Range"):
            rivals = {"Concat": inputs(node), "Where": inputs(node)[1:], "Range": inputs(node)[:2]}
            return _hull(map(self.of, rivals[op]))
        if op in ("ScatterND", "ScatterElements") and b.attribute(node, "reduction", "none") == "none":
            return _hull(map(self.of, inputs(node)[::2]))
        if op in ("Trilu", "Pad"):
            fill = b.input(node, "constant_value")
            return (
                _hull([self.of(first(node)), self.of(fill) if fill else IntegerRange(0, 0)]) if b.opset > 10 else None
            )
        if op in ("CumSum", "ReduceSum"):
            return self._sum(node)
        if op == "Clip":
            return self._clipped(node)
        if op in ("Div", "Mod") and b.dtype(value) in _SIGNIFICAND_BITS:
            return None
        if op in traits.ELEMENTWISE_OPS:
            operands = [found for operand in inputs(node) if (found := self.of(operand)) is not None]
            return _arithmetic(op, operands) if len(operands) == len(node.inputs) else None
        return None

    def _sum(self, node: ir.Node) -> IntegerRange | None:
        b, data = self._b, first(node)
        if (terms := self.of(data)) is None:
            return None
        axis = b.scalar(node.inputs[1]) if node.op_type == "CumSum" else None
        count = self._length(data, b.axes(node, b.rank(data)) if axis is None else [axis])
        return IntegerRange.around([0, terms.low * count, terms.high * count])

    def _clipped(self, node: ir.Node) -> IntegerRange | None:
        found = None if self._b.attributes(node) else self.of(first(node))
        for name, op in (("min", "Max"), ("max", "Min")):
            if found is not None and (given := self._b.input(node, name)) is not None:
                bound = self.of(given)
                found = bound and _arithmetic(op, [found, bound])
        return found


def _hull(ranges: Iterable[IntegerRange | None]) -> IntegerRange | None:
    ends: list[int] = []
    for each in ranges:
        if each is None:
            return None
        ends += each.ends
    return IntegerRange.around(ends)


def _of_tensor(tensor: Tensor) -> IntegerRange | None:
    if IntegerRange.of_type(tensor.dtype) is None or tensor.size > _LARGEST_READ:
        return None
    if not tensor.size:
        return IntegerRange(0, 0)
    array = tensor.numpy()
    if tensor.dtype in _SIGNIFICAND_BITS:
        array = array.astype(np.float64)
        if not (np.isfinite(array) & (array == np.rint(array))).all():
            return None
    return IntegerRange(int(array.min()), int(array.max()))


def _of_size(size: Dim) -> IntegerRange | None:
    """A symbol that may be negative stands for data, and not for a size."""
    if isinstance(size, int):
        return IntegerRange(size, size)
    if any(symbol.low < 0 for symbol in symbols(size)):
        return None
    constant = size.terms.get((), 0)
    if any(atoms and abs(factor) > _LARGEST_STRIDE for atoms, factor in size.terms.items()):
        return None
    low, high = bounds(size - constant)
    return IntegerRange(constant + int(max(low, -LARGEST_COUNT)), constant + int(min(high, LARGEST_COUNT)))


def _arithmetic(op: str, operands: list[IntegerRange]) -> IntegerRange | None:
    left, right = operands[0], operands[-1]
    lows, highs = zip(*(operand.ends for operand in operands), strict=True)
    match op:
        case "Add" | "Sum":
            return IntegerRange(sum(lows), sum(highs))
        case "Sub":
            return IntegerRange(left.low - right.high, left.high - right.low)
        case "Mul":
            return IntegerRange.around(one * other for one in left.ends for other in right.ends)
        case "Div":
            return IntegerRange(0 if min(lows) >= 0 else -left.magnitude, left.magnitude)
        case "Mod":
            return IntegerRange(0 if min(lows) >= 0 else -right.magnitude, right.magnitude)
        case "Max":
            return IntegerRange(max(lows), max(highs))
        case "Min":
            return IntegerRange(min(lows), min(highs))
        case "Neg":
            return IntegerRange(-left.high, -left.low)
        case "Abs":
            return IntegerRange(0, left.magnitude)
        case "Relu":
            return IntegerRange(max(left.low, 0), max(left.high, 0))
        case "Sign":
            return IntegerRange(-1, 1)
    return None
