"""Running sums and products, as prefix scans of elementwise ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rules.lowering.numbers import cast, is_blamed, widened
from onnxkit.rules.lowering.reductions import nearest_finite
from onnxkit.rules.lowering.sizes import fixed_size, known_shape, known_type
from onnxkit.shapes import dims

_NEUTRAL = {"CumSum": 0, "CumProd": 1}


def _axis(b: Builder, node: ir.Node) -> int:
    axis = b.scalar(node.inputs[1]) if node.op_type in _NEUTRAL else b.attribute(node, "axis")
    if axis is None:
        raise UnbuildableError("its axis is not constant")
    return int(axis) % len(known_shape(b, first(node)))


def _part(b: Builder, x: ir.Value, axis: int, start: int, end: int = dims.LARGEST_SIZE) -> ir.Value:
    return b.Slice(x, starts=[start], ends=[end], axes=[axis])


def _shifted(b: Builder, node: ir.Node, x: ir.Value) -> ir.Value:
    """x moved one step in the node's direction, which makes an exclusive scan of an inclusive one."""
    axis, rank, is_reversed = _axis(b, node), len(known_shape(b, x)), b.attribute(node, "reverse")
    pads = [0] * 2 * rank
    pads[axis + rank if is_reversed else axis] = 1
    padded = b.Pad(x, pads=pads, constant_value=_NEUTRAL[node.op_type])
    return _part(b, padded, axis, 1) if is_reversed else _part(b, padded, axis, 0, -1)


@lowering(*_NEUTRAL)
def scan_inclusively(b: Builder, node: ir.Node) -> Replacement:
    """An exclusive scan is the inclusive one of the input, moved by one step."""
    if not b.attribute(node, "exclusive") or not is_blamed(b, node, "exclusive"):
        return None
    return b.like(node, _shifted(b, node, first(node)), node.inputs[1], exclusive=0)


@lowering(*_NEUTRAL)
def scan_forwards(b: Builder, node: ir.Node) -> Replacement:
    """A reverse scan is the forward one, between two reversals of the axis."""
    if not b.attribute(node, "reverse") or not is_blamed(b, node, "reverse"):
        return None
    flip = partial(b.Slice, starts=[-1], ends=[-dims.LARGEST_SIZE], axes=[_axis(b, node)], steps=[-1])
    return flip(b.like(node, flip(first(node)), node.inputs[1], reverse=0))


@lowering(*_NEUTRAL, "LogCumSumExp")
def scan_by_doubling(b: Builder, node: ir.Node) -> Replacement:
    """Along an axis of a fixed size, each element is combined with the one 1, 2, 4... steps before it."""
    x, axis = widened(b, first(node)), _axis(b, node)
    size, step = fixed_size(b, x, axis), 1
    combiners: dict[str, Callable[..., ir.Value]] = {"CumSum": b.Add, "CumProd": b.Mul}
    combine = combiners.get(node.op_type, partial(_log_add_exp, b))
    if b.attribute(node, "exclusive"):
        x = _shifted(b, node, x)
    while step < size:
        combined = combine(_part(b, x, axis, 0, size - step), _part(b, x, axis, step, size))
        if b.attribute(node, "reverse"):
            x = b.Concat(combined, _part(b, x, axis, size - step, size), axis=axis)
        else:
            x = b.Concat(_part(b, x, axis, 0, step), combined, axis=axis)
        step *= 2
    return cast(b, x, known_type(b, first(node)))


def _log_add_exp(b: Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    high = b.Max(x, y)
    return b.Add(high, b.Log(b.Add(b.Exp(b.Sub(b.Min(x, y), nearest_finite(b, high))), 1)))
