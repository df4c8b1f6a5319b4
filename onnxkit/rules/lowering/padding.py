"""Pad in plainer forms, or as the parts that it joins."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.cutting import (
    TO_THE_END,
    as_scalar,
    constant_like,
    filled,
    joined,
    padded,
    positions,
    sizes_argument,
    sliced,
    sum_of,
    viewed,
)
from onnxkit.rules.lowering.sizes import Size, known_shape, sizes_of
from onnxkit.shapes import dims


def _widths(b: Builder, node: ir.Node) -> dict[int, tuple[Size, Size]]:
    """What goes before and after each axis that is padded."""
    rank, pads = len(known_shape(b, first(node))), sizes_argument(b, node, "pads")
    if (axes := b.axes(node, rank, range(rank))) is None or len(pads) != 2 * len(axes):
        raise UnbuildableError("its axes are not constant")
    return {
        axis: pair for axis, pair in zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True) if any(pair)
    }


def _cropped(b: Builder, node: ir.Node) -> tuple[ir.Value, dict[int, tuple[int, int]]]:
    """The input without what negative widths take off, and the widths that are left to add."""
    result, left = first(node), {}
    for axis, (before, after) in _widths(b, node).items():
        if not isinstance(before, int) or not isinstance(after, int):
            raise UnbuildableError("its widths are not constant")
        size = known_shape(b, result)[axis]
        if max(before, after) > 0 > min(before, after) and not dims.at_least(size, -min(before, after)):
            raise UnbuildableError("it may crop more than the axis holds")
        result = sliced(b, result, axis, max(-before, 0), after if after < 0 else TO_THE_END)
        if before > 0 or after > 0:
            left[axis] = max(before, 0), max(after, 0)
    return result, left


def _fill(b: Builder, node: ir.Node) -> ir.Value:
    if (given := b.input(node, "constant_value")) is not None:
        return viewed(b, given)
    if b.dtype(first(node)) == ir.DataType.STRING:
        raise UnbuildableError("it pads strings")
    return constant_like(b, b.attribute(node, "value", 0), first(node))


@lowering("Pad")
def lower_pad_to_plain(b: Builder, node: ir.Node) -> Replacement:
    """A Pad with constant widths is a Slice for the negative ones, and a Pad without `axes` for the others."""
    x, widths = _cropped(b, node)
    mode = b.attribute(node, "mode")
    fill = None if mode != "constant" else b.input(node, "constant_value") or b.attribute(node, "value")
    return b.if_legal(lambda: padded(b, x, widths, fill, mode))


@lowering("Pad")
def lower_pad_to_concat(b: Builder, node: ir.Node) -> Replacement:
    """A Pad with constant widths joins margins to each axis: filled ones, or slices of an axis that is long enough."""
    result, widths = _cropped(b, node)
    mode = b.attribute(node, "mode")
    for axis, (before, after) in widths.items():
        needed = {"wrap": max(before, after), "reflect": max(before, after) + 1}.get(mode, 0)
        if not dims.at_least(known_shape(b, result)[axis], needed):
            return None
        head = [_margin(b, node, result, axis, before, is_head=True)] if before else []
        tail = [_margin(b, node, result, axis, after, is_head=False)] if after else []
        result = joined(b, [*head, result, *tail], axis)
    return result


def _margin(b: Builder, node: ir.Node, x: ir.Value, axis: int, width: int, is_head: bool) -> ir.Value:
    mode = b.attribute(node, "mode")
    if mode == "wrap":
        return sliced(b, x, axis, -width, TO_THE_END) if is_head else sliced(b, x, axis, 0, width)
    if mode == "reflect":
        return sliced(b, x, axis, width, 0, -1) if is_head else sliced(b, x, axis, -2, -2 - width, -1)
    sizes = sizes_of(b, x)
    sizes[axis] = width
    if mode == "constant":
        return filled(b, _fill(b, node), *sizes)
    edge = sliced(b, x, axis, 0, 1) if is_head else sliced(b, x, axis, -1, TO_THE_END)
    return edge if width == 1 else filled(b, edge, width, *[1] * (len(sizes) - axis - 1))


@lowering("Pad")
def lower_pad_to_gather(b: Builder, node: ir.Node) -> Replacement:
    """Any Pad is a Gather on each axis, whatever its widths and sizes are. The constant is joined to the axis first."""
    result, mode = first(node), b.attribute(node, "mode")
    for axis, (before, after) in _widths(b, node).items():
        sizes = sizes_of(b, result)
        size = sizes[axis]
        if mode == "constant":
            result = b.Concat(result, filled(b, _fill(b, node), *sizes[:axis], 1, *sizes[axis + 1 :]), axis=axis)
        if mode != "constant" and isinstance(size, int) and isinstance(before, int) and isinstance(after, int):
            kept = np.arange(max(-before, 0), size - max(-after, 0))
            if not kept.size:
                return b.decline("it crops the whole axis")
            places = b.constant(np.pad(kept, (max(before, 0), max(after, 0)), mode))
        else:
            places = _source_places(b, mode, size, before, after)
        result = b.Gather(result, places, axis=axis)
    return result


def _source_places(b: Builder, mode: str, size: Size, before: Size, after: Size) -> ir.Value:
    """Where each element of the padded axis comes from. The constant lies just past the end."""
    head, tail, end = (as_scalar(b, number, ir.DataType.INT32) for number in (before, after, size))
    places = b.Sub(positions(b, sum_of(b, size, before, after), ir.DataType.INT32), head)
    if mode == "constant":
        return b.Where(b.Less(places, 0), end, b.Min(places, end))
    start = b.Max(b.Neg(head), 0)
    kept, places = b.Sub(b.Add(end, b.Min(tail, 0)), start), b.Sub(places, start)
    last = b.Sub(kept, 1)
    if mode == "edge":
        return b.Add(b.Min(b.Max(places, 0), last), start)
    if mode == "wrap":
        return b.Add(b.Mod(places, kept), start)
    within_period = b.Mod(places, b.Max(b.Mul(last, 2), 1))
    return b.Add(b.Min(within_period, b.Sub(b.Mul(last, 2), within_period)), start)
