"""The ops that choose the best elements, in plainer forms."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.cutting import highest, joined, known_axis, lowest, moved, positions, sliced
from onnxkit.rules.lowering.sizes import known_shape, known_type, size_of

_MOST_PICKS = 16


def _top_k(b: Builder, node: ir.Node, x: ir.Value, **attributes: int) -> tuple[ir.Value, ...]:
    if b.opset < 10:
        return b.TopK(x, k=b.attribute(node, "k"), outputs=2, **attributes)
    return b.TopK(x, node.inputs[1], outputs=2, **attributes)


@lowering("TopK")
def lower_top_k_to_plain(b: Builder, node: ir.Node) -> Replacement:
    """TopK sorts the largest along the last axis, between Transposes. The smallest floats are the largest, negated."""
    x, is_largest = first(node), b.attribute(node, "largest", 1)
    rank = len(known_shape(b, x))
    axis = known_axis(b, node, rank)
    if not is_largest and not known_type(b, x).is_floating_point():
        return None
    keys = moved(b, x if is_largest else b.Neg(x), axis, -1)
    if (found := b.if_legal(lambda: _top_k(b, node, keys, axis=rank - 1))) is None:
        return None
    values, indices = found
    return moved(b, values if is_largest else b.Neg(values), -1, axis), moved(b, indices, -1, axis)


@lowering("TopK")
def lower_top_k_to_arg_max(b: Builder, node: ir.Node) -> Replacement:
    """A TopK of at most 16 takes the first best element that it has not yet taken, again and again."""
    x, count = first(node), b.attribute(node, "k") or b.scalar(b.input(node, "K"))
    if count is None or not 0 < count <= _MOST_PICKS:
        return b.decline(f"its K is not a constant from 1 to {_MOST_PICKS}")
    rank, is_largest = len(known_shape(b, x)), b.attribute(node, "largest", 1)
    axis, worst = known_axis(b, node, rank), (lowest if is_largest else highest)(known_type(b, x))
    best_of, place_of = (b.ReduceMax, b.ArgMax) if is_largest else (b.ReduceMin, b.ArgMin)
    values, indices = [best_of(x, axes=[axis])], [place_of(x, axis=axis)]
    places = positions(b, size_of(b, x, axis), ir.DataType.INT32, rank - axis - 1)
    is_taken = None
    while len(values) < count:
        is_latest = b.Equal(places, b.Cast(indices[-1], to=ir.DataType.INT32))
        is_taken = is_latest if is_taken is None else b.Or(is_taken, is_latest)
        values.append(best_of(b.Where(is_taken, worst, x), axes=[axis]))
        # An element that is left may be as bad as the filler of those that are taken.
        is_best = b.And(b.Equal(x, values[-1]), b.Not(is_taken))
        indices.append(b.ArgMax(b.Cast(is_best, to=ir.DataType.FLOAT), axis=axis))
    return joined(b, values, axis), joined(b, indices, axis)


@lowering("NonMaxSuppression")
def lower_centred_boxes(b: Builder, node: ir.Node) -> Replacement:
    """NonMaxSuppression takes the corners of boxes that are given by their centres and sizes."""
    if not b.attribute(node, "center_point_box"):
        return None
    centres, halves = sliced(b, first(node), 2, 0, 2), b.Mul(sliced(b, first(node), 2, 2, 4), 0.5)
    corners = b.Concat(b.Sub(centres, halves), b.Add(centres, halves), axis=2)
    return b.like(node, corners, *node.inputs[1:], center_point_box=None)
