"""Rotary position embeddings, in the spellings that exporters use."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.analysis.slices import Part, part_of, slice_windows
from onnxkit.analysis.views import View, chain_above, rearranged, shortest, view_of
from onnxkit.graph import tensors, traits
from onnxkit.rewrite import Builder, Replacement, op, rule
from onnxkit.rewrite.pattern.language import Pattern
from onnxkit.rules.fusion.activations import lacks
from onnxkit.shapes import dims

_DEEPEST = 16


def _stacked(left: Pattern, right: Pattern, axis: Pattern, attributes: Pattern, target: Pattern) -> Pattern:
    """Two tensors woven together along their last axis."""
    columns = (op.Unsqueeze(half, axes=[-1]) | op.Unsqueeze(half, axes=[4]) for half in (left, right))
    return op.Reshape(op.Concat(*columns, axis=axis), target, attributes=attributes)


@rule(lambda x, cos, sin, low, high, axis: x * cos + op.Concat(-high, low, axis=axis) * sin, late=True)
def fuse_rotary(
    b: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, low: ir.Value, high: ir.Value, axis: int
) -> Replacement:
    """x * cos + rotate_half(x) * sin is RotaryEmbedding from opset 23, if cos and sin provably have equal halves."""
    if axis not in (-1, 3) or _whole(b, low, high, woven=False) is not x:
        return None
    return _rotary(b, x, _half(b, cos, woven=False), _half(b, sin, woven=False), woven=False)


@rule(
    lambda x, cos, sin, even, odd, axis, rest, target: x * cos + _stacked(-odd, even, axis, rest, target) * sin,
    late=True,
)
def fuse_interleaved_rotary(
    b: Builder, x: ir.Value, cos: ir.Value, sin: ir.Value, even: ir.Value, odd: ir.Value, axis: int
) -> Replacement:
    """The same, for pairs of neighbouring elements, when cos and sin provably hold each number twice."""
    if axis not in (-1, 4) or _whole(b, even, odd, woven=True) is not x or b.shape(b.node.outputs[0]) != b.shape(x):
        return None
    return _rotary(b, x, _half(b, cos, woven=True), _half(b, sin, woven=True), woven=True)


@rule(
    lambda low, high, cos, sin, axis, pair_axis, rest, target: (
        op.Concat(low * cos - high * sin, high * cos + low * sin, axis=axis)
        | _stacked(low * cos - high * sin, high * cos + low * sin, pair_axis, rest, target)
    ),
    late=True,
)
def fuse_pairwise_rotary(
    b: Builder, low: ir.Value, high: ir.Value, cos: ir.Value, sin: ir.Value, axis: int | None, pair_axis: int | None
) -> Replacement:
    """The rotation written out for each half, (a * cos - b * sin, b * cos + a * sin), is RotaryEmbedding too."""
    woven = axis is None
    x = _whole(b, low, high, woven) if axis in (-1, 3) or pair_axis in (-1, 4) else None
    return None if x is None or b.shape(x) != b.shape(b.node.outputs[0]) else _rotary(b, x, cos, sin, woven)


def _whole(b: Builder, one: ir.Value, other: ir.Value, woven: bool) -> ir.Value | None:
    """The tensor whose last axis the two values share out: as halves, or as even and odd elements."""
    part = part_of(b, one)
    if part is None or (shape := b.shape(part.whole)) is None or len(shape) != 4 or shape[3] != 2 * part.length:
        return None
    expected = Part(part.whole, 3, 0, part.length, 2 if woven else 1)
    return (
        part.whole
        if (part, part_of(b, other)) == (expected, replace(expected, start=1 if woven else part.length))
        else None
    )


def _half(b: Builder, value: ir.Value, woven: bool, depth: int = _DEEPEST) -> ir.Value | None:
    """The value with one copy of each number on its last axis, which provably holds all of them twice."""
    shape = b.shape(value)
    if not shape or not isinstance(width := shape[-1], int) or width % 2 or not width or not depth:
        return None
    if (tensor := b.tensor(value)) is not None:
        pairs = tensor.numpy().reshape(-1, *((width // 2, 2) if woven else (2, width // 2)))
        one, other = np.moveaxis(pairs, 2 if woven else 1, 0)
        halved = one.reshape(*tensors.shape_of(tensor)[:-1], width // 2)
        return b.constant(halved.copy()) if np.array_equal(one, other) else None
    node = b.producer(value, "Concat", "Mul", "Gather", "Slice", "Expand", "Tile", *traits.UNARY_OPS, *traits.VIEW_OPS)
    if node is None:
        return None
    if node.op_type == "Concat":
        is_doubled = (
            not woven and node.inputs == (node.inputs[0],) * 2 and axis_of(b, node, len(shape)) == len(shape) - 1
        )
        return first(node) if is_doubled else None
    if node.op_type == "Gather" and axis_of(b, node, b.rank(first(node))) == (b.rank(first(node)) or 0) - 1:
        indices = _half(b, inputs(node)[1], woven, depth - 1)
        return indices and b.like(node, first(node), indices)
    if node.op_type in ("Expand", "Tile", *traits.VIEW_OPS):
        return _half_of_view(b, value, shape, woven, depth)
    operands = inputs(node)
    index = int(node.op_type == "Mul" and b.scalar(operands[0]) is not None)
    if node.op_type == "Mul" and b.scalar(operands[1 - index]) is None:
        return None
    if node.op_type == "Slice" and ((windows := slice_windows(b, node)) is None or len(shape) - 1 in windows):
        return None
    if (inner := _half(b, operands[index], woven, depth - 1)) is None:
        return None
    return b.like(node, *node.inputs[:index], inner, *node.inputs[index + 1 :])


def _half_of_view(b: Builder, value: ir.Value, shape: dims.Shape, woven: bool, depth: int) -> ir.Value | None:
    chain = chain_above(b, value, traits.VIEW_OPS | {"Expand", "Tile"})
    source = first(chain[0])
    width = dims.floor_divide(shape[-1], 2)
    view = view_of(b, source, chain)
    axes = view and view.reshaped((*shape[:-1], *((width, 2) if woven else (2, width)))).axes()
    if axes and axes[-1 if woven else -2] == [(2, 0)]:
        del axes[-1 if woven else -2]
        runs = [run for runs in axes for run in runs]
        return shortest(b, [(source, View.from_runs(runs, (*shape[:-1], width)))])
    last = chain[-1]
    before = b.shape(first(last)) or ()
    if last.op_type == "Transpose" and (perm := b.attribute(last, "perm")) and perm[-1] != len(perm) - 1:
        return None
    if before[-1:] != shape[-1:] or (last.op_type == "Transpose" and not b.attribute(last, "perm")):
        return None
    if (inner := _half(b, first(last), woven, depth - 1)) is None:
        return None
    if last.op_type in ("Transpose", "Tile"):
        return b.like(last, inner, *last.inputs[1:])
    if last.op_type != "Expand":
        return size_builder.reshape(b, inner, (*shape[:-1], width))
    target = size_builder.size_list(b, [*shape[:-1], 1])
    return target and b.Expand(inner, target)


def _rotary(b: Builder, x: ir.Value, cos: ir.Value | None, sin: ir.Value | None, woven: bool) -> Replacement:
    shape = b.shape(x)
    angles = None if cos is None else b.shape(cos)
    if cos is None or sin is None or shape is None or angles is None or angles != b.shape(sin) or len(angles) > 4:
        return None
    batch, first_axis, second_axis, width = angles = (1,) * (4 - len(angles)) + angles
    heads_axis = 1 if first_axis == 1 else 2 if second_axis == 1 else None
    if heads_axis is None or width * 2 != shape[3] or b.shape(b.node.outputs[0]) != shape:
        return None
    if not b.runs("RotaryEmbedding", b.dtype(x)):
        return lacks(b, "RotaryEmbedding", x, 23, "rotary embedding(s)")
    heads, length, positions = shape[heads_axis], shape[3 - heads_axis], angles[3 - heads_axis]
    tables = [rearranged(b, table, lambda view: view.reshaped((batch, positions, width))) for table in (cos, sin)]
    if (batch, positions) != (shape[0], length):  # the op does not broadcast them
        target = size_builder.size_list(
            b, [1 if batch == shape[0] else shape[0], 1 if positions == length else length, 1]
        )
        tables = [table and target and b.Expand(table, target) for table in tables]
    if None in tables:
        return None
    if heads_axis == 1:
        return b.RotaryEmbedding(x, *tables, interleaved=int(woven) or None)
    flat = rearranged(b, x, lambda view: view.reshaped((*shape[:2], heads * shape[3])))
    if flat is None or not isinstance(heads, int):
        return None
    return size_builder.reshape(
        b, b.RotaryEmbedding(flat, *tables, interleaved=int(woven) or None, num_heads=heads), shape
    )


@rule(
    lambda front, tables, settings, rest, axis: op.Concat(
        op.RotaryEmbedding(front, op.many(tables), attributes=settings), rest, axis=axis
    ),
    late=True,
)
def widen_rotary(
    b: Builder, front: ir.Value, tables: list[ir.Value], settings: dict[str, int], rest: ir.Value, axis: int
) -> Replacement:
    """A rotary embedding of the front of each head, joined with the rest, becomes one with `rotary_embedding_dim`."""
    head, tail = part_of(b, front), part_of(b, rest)
    if head is None or tail is None or settings.get("rotary_embedding_dim") or (b.rank(front), axis % 4) != (4, 3):
        return None
    is_whole = (head, tail) == (Part(head.whole, 3, 0, head.length), Part(head.whole, 3, head.length, tail.length))
    if not is_whole or b.shape(head.whole) != b.shape(b.node.outputs[0]):
        return None
    return b.RotaryEmbedding(head.whole, *tables, **{**settings, "rotary_embedding_dim": head.length})
