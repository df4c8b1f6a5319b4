"""The ops that work on equal groups of channels: fused attention, rotary embeddings and grouped convolutions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.graph import walk
from onnxkit.rewrite import Builder
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import Dim, exact_quotient


@dataclass(frozen=True)
class Groups:
    """Under grouped attention, a group is a key head with all its query heads."""

    count: int
    operands: Mapping[int, int]
    """By position, the axis along which the groups lie, unless the operand is broadcast there."""
    axis: int
    """Of the result."""
    counters: Sequence[str]
    """The attributes that are in proportion to the count."""
    source: int | None = None
    """The operand whose zeros make a group's result zero."""
    packed: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """For operands that hold queries, keys and values in turn, the length of each."""


def groups_of(b: Builder, node: ir.Node) -> Groups | None:
    """None also for attention with a cache, whose heads are the caller's business."""
    given = {at for at, it in enumerate(node.inputs) if it is not None}
    shapes = [b.shape(it) if it is not None else () for it in node.inputs]
    if None in shapes or any(map(b.is_used, node.outputs[1:])) or not (node.domain or b.schema(node)):
        return None
    axes = {at: 1 if len(it) == 4 else -1 for at, it in enumerate(shapes[:3]) if it}
    match walk.op_name(node):
        case "Conv" if (count := b.attribute(node, "group")) > 1:
            return Groups(count, {0: 1, 1: 0, 2: 0}, 1, ["group"], 0)
        case "Attention" if given.isdisjoint({4, 5}):
            count = _heads(b, node.inputs[1], b.attribute(node, "kv_num_heads"))
            return Groups(count, {**axes, 3: -3}, axes[0], ["q_num_heads", "kv_num_heads"], 2)
        case "RotaryEmbedding" | "com.microsoft::RotaryEmbedding":
            return Groups(_heads(b, first(node), _rotated_heads(b, node)), {0: axes[0]}, axes[0], ["num_heads"], 0)
        case "com.microsoft::MultiHeadAttention" if {0, 1, 2} <= given <= {*range(6)}:
            widths = dims.static(_width(b, it) for it in (first(node), first(node), node.outputs[0])) or []
            operands, source = {**axes, 3: 0, 5: 1}, None if 3 in given else 2
            return Groups(b.attribute(node, "num_heads", 0), operands, -1, ["num_heads"], source, {3: widths})
        case "com.microsoft::GroupQueryAttention" if given <= {0, 1, 2, 5, 6, 7, 8, 9, 10}:
            queries, keys = (b.attribute(node, name, 0) for name in ("num_heads", "kv_num_heads"))
            size = dims.static([dims.floor_divide(_width(b, node.outputs[0]), queries or 1)]) or [0]
            packed = {} if 1 in given else {0: [it * size[0] for it in (queries, keys, keys)]}
            return Groups(keys, {**axes, 10: 1}, -1, ["num_heads", "kv_num_heads"], None if packed else 2, packed)
        case "com.microsoft::Attention" if given <= {0, 1, 2, 3, 5}:
            widths = b.attribute(node, "qkv_hidden_sizes") or (dims.static([_width(b, node.outputs[0])]) or []) * 3
            counters, packed = ["num_heads", "qkv_hidden_sizes"], {1: widths, 2: widths}
            return Groups(b.attribute(node, "num_heads", 0), {1: 1, 2: 0, 5: 1}, -1, counters, None, packed)
    return None


def _width(b: Builder, value: ir.Value | None) -> Dim:
    return shape[-1] if value is not None and (shape := b.shape(value)) else 0


def _heads(b: Builder, value: ir.Value | None, stated: Dim | None) -> int:
    """0 if their count is no number."""
    count = shape[1] if value is not None and len(shape := b.shape(value) or ()) == 4 else stated
    return count if isinstance(count, int) else 0


def _rotated_heads(b: Builder, node: ir.Node) -> Dim | None:
    """onnxruntime's op takes the size of a head from its table, if it is given no count."""
    if not (stated := b.attribute(node, "num_heads")) and node.domain:
        return exact_quotient(_width(b, first(node)), 2 * _width(b, node.inputs[2]) or 1)
    return stated if isinstance(stated, int) else None
