"""Follows an axis of a tensor, or one slice along it, back to the nodes that computed it."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from math import prod
from typing import NamedTuple

import onnx_ir as ir

from onnxkit.graph import constants, traits, walk
from onnxkit.shapes import dims
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.facts import Facts

COPIES = frozenset({"Identity", "Cast", "CastLike", "Dropout", "QuantizeLinear", "DequantizeLinear"})
"""Ops whose result holds the numbers of their first input, up to rounding."""
_RESIZES = frozenset({"Resize", "Upsample", "Pad", "Tile"})
ARITHMETIC = traits.ELEMENTWISE_OPS | _RESIZES | {"Expand"}
"""Ops that leave each axis its meaning."""
DROPS_AXES = traits.REDUCE_OPS | {"Gather"}
"""Ops that take some axes away, and leave the others their meaning."""
CONVOLUTIONS = traits.CONVOLUTION_OPS | frozenset({"ConvInteger", "QLinearConv", "DeformConv"})
CHANNELS_FIRST = (
    CONVOLUTIONS
    | traits.POOL_OPS
    | traits.CHANNEL_NORM_OPS
    | {"MaxUnpool", "LRN", "DepthToSpace", "SpaceToDepth", "GridSample", "RoiAlign"}
)
"""Ops whose first input and result have their channels on axis 1."""
CHANNELS_LAST = (
    frozenset({"MatMul", "Gemm", "MatMulInteger", "QLinearMatMul", "com.microsoft::MatMulNBits"})
    | traits.LAST_AXES_NORM_OPS
    | traits.RECURRENT_OPS
)


class Place(NamedTuple):
    value: ir.Value
    axis: int | None
    """The axis that is followed, or None once a Reshape has mixed it with others."""
    position: int | None = None
    """The slice along the axis, or None for all of them."""

    @property
    def op(self) -> str:
        """The op that computes the value. An input or a weight has none."""
        node = self.value.producer()
        return "" if node is None else walk.op_name(node)


def origins(facts: Facts, start: Place, through: Collection[str] = ()) -> set[Place]:
    """Where the numbers at `start` come from, behind the ops that only move data and the ops in `through`."""
    found: set[Place] = set()
    seen = {start}
    pending = [start]
    while pending:
        place = pending.pop()
        earlier = list(_one_step_back(facts, place, through))
        if not earlier:
            found.add(place)
        pending += [source for source in earlier if source not in seen]
        seen.update(earlier)
    return found


def is_channel_axis(facts: Facts, place: Place) -> bool:
    """Whether a layer computes the value, and puts its channels or classes on that axis."""
    node = place.value.producer()
    rank = len(facts[place.value].shape or ())
    if node is None or not rank:
        return False
    if place.op in traits.SOFTMAX_OPS:
        default = -1 if facts.opset >= 13 else 1
        return place.axis == node.attributes.get_int("axis", default) % rank
    if place.op in CHANNELS_FIRST:
        return place.axis == 1
    if place.op == "MatMul" and rank > 1 and _has_weight_first(node):
        return place.axis == rank - 2
    return place.op in CHANNELS_LAST and place.axis == rank - 1


def _has_weight_first(product: ir.Node) -> bool:
    is_constant = [value is not None and constants.tensor_of(value) is not None for value in product.inputs]
    return is_constant == [True, False]


def reshaped_axis(shape: Shape, axis: int, other: Shape) -> int | None:
    """The axis of `other` that a Reshape between the two shapes makes of this one, if it keeps it whole."""
    before, after = prod(shape[:axis]), prod(shape[axis + 1 :])
    for candidate, size in enumerate(other):
        is_aligned = prod(other[:candidate]) == before or prod(other[candidate + 1 :]) == after
        if size == shape[axis] and is_aligned:
            return candidate
    return None


def _one_step_back(facts: Facts, place: Place, through: Collection[str]) -> Iterator[Place]:
    node = place.value.producer()
    op = place.op
    if node is None or facts.schema(node) is None or not node.inputs or (data := node.inputs[0]) is None:
        return
    if op in COPIES:
        yield place._replace(value=data)
    elif op in traits.VIEW_OPS:
        yield _before_view(facts, place, node, data)
    elif op == "Concat":
        yield from _before_concat(facts, place, node)
    elif op in ("Split", "Slice"):
        yield Place(data, place.axis, _position_before_cut(facts, place, node, data))
    elif op in through and op in _RESIZES:
        yield Place(data, place.axis)
    elif op in through and op in DROPS_AXES:
        yield from _before_dropped_axes(facts, place, node, data)
    elif op in through:
        yield from _before_arithmetic(facts, place, node)


def _before_view(facts: Facts, place: Place, node: ir.Node, data: ir.Value) -> Place:
    shape, earlier = facts[place.value].shape, facts[data].shape
    if place.axis is None or shape is None or earlier is None:
        return Place(data, None)
    if node.op_type == "Transpose":
        perm = node.attributes.get_ints("perm") or range(len(shape))[::-1]
        return Place(data, perm[place.axis], place.position)
    axis = reshaped_axis(shape, place.axis, earlier)
    return Place(data, axis, None if axis is None else place.position)


def _before_dropped_axes(facts: Facts, place: Place, node: ir.Node, data: ir.Value) -> Iterator[Place]:
    """The same axis before a reduction, or before a Gather of one slice."""
    shape, earlier = facts[place.value].shape, facts[data].shape
    if place.axis is None or not shape or not earlier:
        return
    if node.op_type == "Gather":
        dropped = [node.attributes.get_int("axis", 0)] if len(shape) < len(earlier) else []
    else:
        dropped = list(dims.static(facts.sizes_argument(node, "axes")) or ())
    kept = [axis for axis in range(len(earlier)) if axis not in dropped and axis - len(earlier) not in dropped]
    if dropped and len(kept) == len(shape):
        yield Place(data, kept[place.axis], place.position)
    elif dropped and place.axis in kept:  # with keepdims
        yield place._replace(value=data)


def _before_concat(facts: Facts, place: Place, node: ir.Node) -> Iterator[Place]:
    pieces = [value for value in node.inputs if value is not None]
    if not _is_along(facts, place, node):
        yield from (place._replace(value=piece) for piece in pieces)
        return
    lengths = _lengths(facts, pieces, place.axis)
    position = place.position
    if lengths is None or position is None:
        yield from (Place(piece, place.axis) for piece in pieces)
        return
    for piece, length in zip(pieces, lengths, strict=True):
        if 0 <= position < length:
            yield Place(piece, place.axis, position)
        position -= length


def _position_before_cut(facts: Facts, place: Place, node: ir.Node, data: ir.Value) -> int | None:
    if place.axis is None or place.position is None or (shape := facts[data].shape) is None:
        return None
    if node.op_type == "Split":
        if not _is_along(facts, place, node):
            return place.position
        lengths = _lengths(facts, list(node.outputs[: place.value.index()]), place.axis)
        return None if lengths is None else sum(lengths) + place.position
    starts = dims.static(facts.sizes_argument(node, "starts"))
    if starts is None or not isinstance(length := shape[place.axis], int):
        return None
    axes = dims.static(facts.sizes_argument(node, "axes", range(len(starts))))
    steps = dims.static(facts.sizes_argument(node, "steps", [1] * len(starts)))
    if axes is None or steps is None:
        return None
    for axis, start, step in zip(axes, starts, steps, strict=False):
        if axis % len(shape) == place.axis:
            first, _, _ = slice(start, None, step).indices(length)
            return first + step * place.position
    return place.position


def _before_arithmetic(facts: Facts, place: Place, node: ir.Node) -> Iterator[Place]:
    """The computed operands, without those that are only broadcast along the axis."""
    shape = facts[place.value].shape
    for operand in node.inputs[:1] if node.op_type in ("Clip", "Expand") else node.inputs:
        if operand is None or constants.tensor_of(operand) is not None:
            continue
        own = facts[operand].shape
        if place.axis is None or shape is None or own is None:
            yield Place(operand, None)
            continue
        axis = place.axis - len(shape) + len(own)
        if axis >= 0 and (own[axis] != 1 or shape[place.axis] == 1):
            yield Place(operand, axis, place.position)


def _is_along(facts: Facts, place: Place, node: ir.Node) -> bool:
    """Whether a Concat or a Split works along the place's axis."""
    rank = len(facts[place.value].shape or ())
    return rank > 0 and place.axis == node.attributes.get_int("axis", 0) % rank


def _lengths(facts: Facts, values: list[ir.Value], axis: int | None) -> list[int] | None:
    shapes = [facts[value].shape for value in values]
    if axis is None or None in shapes:
        return None
    lengths = dims.static([shape[axis] for shape in shapes if shape is not None])
    return None if lengths is None else list(lengths)
