"""What the graph shows of the numbers in a tensor: those that a node can give, and those that its readers expect."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, traits, walk
from onnxkit.graph.tensors import Tensor
from onnxkit.shapes.facts import Facts

_LARGEST_READ = 1 << 16
_MOVES_FIRST_INPUT = traits.VIEW_OPS | {
    *("Identity", "Dropout", "Slice", "Split", "Expand", "Tile", "Compress", "Gather", "GatherElements", "GatherND"),
    *("ReduceMax", "ReduceMin", "TopK", "MaxPool", "GlobalMaxPool", "DepthToSpace", "SpaceToDepth", "ReverseSequence"),
}
_CASTS = frozenset({"Cast", "CastLike"})
_ROUNDINGS = frozenset({"Floor", "Ceil", "Round"})
_INDEXES_AXIS = frozenset({"Gather", "GatherElements", "ScatterElements", "com.microsoft::GatherBlockQuantized"})
_PASSES_INDICES_ON = _MOVES_FIRST_INPUT | _CASTS | _ROUNDINGS | {"Concat", "Pad", "Where", "Add", "Sub", "Min", "Max"}


@dataclass(frozen=True)
class Extent:
    """Bounds on the numbers. An infinite one says nothing."""

    low: float = -math.inf
    high: float = math.inf
    is_whole: bool = False

    @classmethod
    def of_type(cls, dtype: ir.DataType | None) -> Extent:
        if dtype == ir.DataType.BOOL:
            return cls(0, 1, True)
        return cls(int(dtype.min), int(dtype.max), True) if dtype is not None and dtype.is_integer() else cls()

    @classmethod
    def around(cls, extents: Iterable[Extent]) -> Extent:
        lows, highs, wholes = zip(*((part.low, part.high, part.is_whole) for part in extents), strict=True)
        return cls(min(lows), max(highs), all(wholes))

    def within(self, other: Extent) -> Extent:
        return Extent(max(self.low, other.low), min(self.high, other.high), self.is_whole or other.is_whole)


_FIXED = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), Extent(0, 1)),
    **dict.fromkeys(("Tanh", "Sin", "Cos", "Erf", "Softsign", "LpNormalization"), Extent(-1, 1)),
    **dict.fromkeys(("Hardmax", "EyeLike", "Bernoulli"), Extent(0, 1, True)),
    "Sign": Extent(-1, 1, True),
}


def given_extents(facts: Facts) -> dict[ir.Value, Extent]:
    """For each tensor that a node computes, what it can hold. Its type's own limits do not count."""
    found: dict[ir.Value, Extent] = {}

    def extent(value: ir.Value | None) -> Extent:
        if value is None:
            return Extent()
        if value not in found:
            tensor = constants.tensor_of(value)
            dtype = facts[value].dtype
            found[value] = _unknown(dtype) if tensor is None else _of_tensor(tensor)
        return found[value]

    for node in walk.nodes(facts.root):
        for value in node.outputs:
            dtype = facts[value].dtype
            if node.op_type == "If" and not node.domain:
                own = Extent.around(extent(body.outputs[value.index() or 0]) for body in walk.subgraphs(node))
            elif node.inputs and facts.schema(node) is not None:
                own = _result(facts, node, value, [extent(operand) for operand in node.inputs])
            else:
                own = extent(value)
            found[value] = own.within(_unknown(dtype))
    return found


def largest_indices(facts: Facts) -> dict[ir.Value, int]:
    """For each tensor whose numbers pick entries of a table of known length, the last entry."""
    found: dict[ir.Value, int] = {}

    def expect(value: ir.Value | None, index: int) -> None:
        if value is not None:
            found[value] = max(index, found.get(value, 0))

    for node in reversed(list(walk.nodes(facts.root))):
        for value, length in _tables(facts, node):
            expect(value, length - 1)
        op = walk.op_name(node)
        expected = [found[value] for value in node.outputs if value in found]
        if expected and op in _PASSES_INDICES_ON:
            for value in _data_of(node):
                expect(value, max(expected))
    return found


def _tables(facts: Facts, node: ir.Node) -> list[tuple[ir.Value | None, int]]:
    """The inputs that are indices, each with the length of the axis that it indexes."""
    op = walk.op_name(node)
    if op == "OneHot" and (depth := node.inputs[1]) is not None and (tensor := constants.tensor_of(depth)):
        return [(node.inputs[0], int(tensor.numpy().item()))]
    if op in _INDEXES_AXIS:
        uses = [(1, 0, node.attributes.get_int("gather_axis" if node.domain else "axis", 0))]
    elif op == "com.microsoft::EmbedLayerNormalization":
        uses = [(0, 2, 0), (1, 4, 0), (8, 3, 0)]
    elif op.endswith("RotaryEmbedding"):
        uses = [(1, 2, 0)] if node.domain else [(3, 1, 0)]
    else:
        return []
    inputs = dict(enumerate(node.inputs))
    found = []
    for indices, table, axis in uses:
        shape = None if (value := inputs.get(table)) is None else facts[value].shape
        if shape and -len(shape) <= axis < len(shape) and isinstance(length := shape[axis], int):
            found.append((inputs.get(indices), length))
    return found


def _data_of(node: ir.Node) -> tuple[ir.Value | None, ...]:
    if node.op_type == "Where":
        return tuple(node.inputs[1:])
    return tuple(node.inputs if node.op_type in ("Concat", "Add", "Sub", "Min", "Max") else node.inputs[:1])


def _unknown(dtype: ir.DataType | None) -> Extent:
    """An integer of 32 or more bits says nothing of its size."""
    extent = Extent.of_type(dtype)
    return extent if dtype is None or not dtype.is_integer() or dtype.bitwidth < 32 else Extent(is_whole=True)


def _of_tensor(tensor: Tensor) -> Extent:
    if not 0 < tensor.size <= _LARGEST_READ or not (tensor.dtype.is_integer() or tensor.dtype.is_floating_point()):
        return _unknown(tensor.dtype)
    array = tensor.numpy().astype(np.float64)
    if not np.isfinite(array).all():
        return Extent()
    return Extent(float(array.min()), float(array.max()), bool((array == np.rint(array)).all()))


def _result(facts: Facts, node: ir.Node, value: ir.Value, operands: list[Extent]) -> Extent:
    op, first = node.op_type, operands[0]
    if op in ("ArgMax", "ArgMin") or (op == "TopK" and value.index() == 1):
        return _positions(facts, node, [node.attributes.get_int("axis", -1 if op == "TopK" else 0)])
    if op == "NonZero":
        return _positions(facts, node, None)
    if op in _FIXED:
        return _FIXED[op]
    if (op in _MOVES_FIRST_INPUT and (op == "Split" or value.index() == 0)) or op in _CASTS:
        return Extent(0, 1, True) if facts[value].dtype == ir.DataType.BOOL else first
    if op in _ROUNDINGS:
        return Extent(float(np.floor(first.low)), float(np.ceil(first.high)), True)
    if op in ("Concat", "Where"):
        return Extent.around(operands[1:] if op == "Where" else operands)
    if op == "Clip":
        return _clipped(node, operands)
    if op in ("Max", "Min", "Relu"):
        rivals = [*operands, Extent(0, 0, True)] if op == "Relu" else operands
        pick = min if op == "Min" else max
        lows = [rival.low for rival in rivals]
        highs = [rival.high for rival in rivals]
        return Extent(pick(lows), pick(highs), Extent.around(rivals).is_whole)
    if op in ("Add", "Sub", "Mul", "Div"):
        return _arithmetic(op, first, operands[1])
    return Extent()


def _positions(facts: Facts, node: ir.Node, axes: list[int] | None) -> Extent:
    shape = None if node.inputs[0] is None else facts[node.inputs[0]].shape
    if not shape:
        return Extent(0, math.inf, True)
    sizes = shape if axes is None else [shape[axis % len(shape)] for axis in axes]
    return Extent(0, max(size - 1 if isinstance(size, int) else math.inf for size in sizes), True)


def _clipped(node: ir.Node, operands: list[Extent]) -> Extent:
    data, floor, ceiling = [*operands, Extent(), Extent()][:3]
    low = node.attributes.get_float("min", floor.low)
    high = node.attributes.get_float("max", ceiling.high)
    has_whole_limits = all(math.isinf(limit) or float(limit).is_integer() for limit in (low, high))
    return Extent(min(max(data.low, low), high), min(max(data.high, low), high), data.is_whole and has_whole_limits)


def _arithmetic(op: str, left: Extent, right: Extent) -> Extent:
    is_whole = left.is_whole and right.is_whole and op != "Div"
    if op == "Div" and right.low <= 0 <= right.high:
        return Extent()
    compute = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}[op]
    with np.errstate(all="ignore"):
        corners = compute.outer(np.array([left.low, left.high], float), np.array([right.low, right.high], float))
    if np.isnan(corners).any():
        return Extent(is_whole=is_whole)
    return Extent(float(corners.min()), float(corners.max()), is_whole)
