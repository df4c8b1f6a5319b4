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
class GroupedOp:
    """Under grouped attention, a group is a key head with all its query heads."""

    count: int
    operand_axes: Mapping[int, int]
    """By position, the axis along which the groups lie, unless the operand is broadcast there."""
    result_axis: int
    counters: Sequence[str]
    """The attributes that are in proportion to the count."""
    source: int | None = None
    """The operand whose zeros make a group's result zero."""
    packed: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """For operands that hold queries, keys and values in turn, the length of each."""


def grouped_op(b: Builder, node: ir.Node) -> GroupedOp | None:
    """None also for attention with a cache, whose heads are the caller's business."""
    given = {position for position, value in enumerate(node.inputs) if value is not None}
    shapes = [() if value is None else b.shape(value) for value in node.inputs]
    if None in shapes or any(map(b.is_used, node.outputs[1:])) or not (node.domain or b.schema(node)):
        return None
    head_axes = {position: 1 if len(shape) == 4 else -1 for position, shape in enumerate(shapes[:3]) if shape}
    match walk.op_name(node):
        case "Conv" if b.attribute(node, "group") > 1:
            return GroupedOp(b.attribute(node, "group"), {0: 1, 1: 0, 2: 0}, 1, ["group"], source=0)
        case "Attention" if given.isdisjoint({4, 5}):
            count = _heads(b, node.inputs[1], b.attribute(node, "kv_num_heads"))
            return GroupedOp(count, {**head_axes, 3: -3}, head_axes[0], ["q_num_heads", "kv_num_heads"], source=2)
        case "RotaryEmbedding" | "com.microsoft::RotaryEmbedding":
            count = _heads(b, first(node), _rotated_heads(b, node))
            return GroupedOp(count, {0: head_axes[0]}, head_axes[0], ["num_heads"], source=0)
        case "com.microsoft::MultiHeadAttention" if {0, 1, 2} <= given <= set(range(6)):
            return _multi_head_attention(b, node, head_axes, has_bias=3 in given)
        case "com.microsoft::GroupQueryAttention" if given <= {0, 1, 2, 5, 6, 7, 8, 9, 10}:
            return _group_query_attention(b, node, head_axes, is_packed=1 not in given)
        case "com.microsoft::Attention" if given <= {0, 1, 2, 3, 5}:
            return _attention_with_weights(b, node)
    return None


def _multi_head_attention(b: Builder, node: ir.Node, head_axes: Mapping[int, int], has_bias: bool) -> GroupedOp:
    query_width, value_width = _width(b, first(node)), _width(b, node.outputs[0])
    return GroupedOp(
        count=b.attribute(node, "num_heads", 0),
        operand_axes={**head_axes, 3: 0, 5: 1},
        result_axis=-1,
        counters=["num_heads"],
        source=None if has_bias else 2,
        packed={3: dims.static([query_width, query_width, value_width]) or []},
    )


def _group_query_attention(b: Builder, node: ir.Node, head_axes: Mapping[int, int], is_packed: bool) -> GroupedOp:
    queries, keys = b.attribute(node, "num_heads", 0), b.attribute(node, "kv_num_heads", 0)
    (head_size,) = dims.static([dims.floor_divide(_width(b, node.outputs[0]), queries or 1)]) or [0]
    return GroupedOp(
        count=keys,
        operand_axes={**head_axes, 10: 1},
        result_axis=-1,
        counters=["num_heads", "kv_num_heads"],
        source=None if is_packed else 2,
        packed={0: [heads * head_size for heads in (queries, keys, keys)]} if is_packed else {},
    )


def _attention_with_weights(b: Builder, node: ir.Node) -> GroupedOp:
    widths = b.attribute(node, "qkv_hidden_sizes") or dims.static([_width(b, node.outputs[0])] * 3) or []
    return GroupedOp(
        count=b.attribute(node, "num_heads", 0),
        operand_axes={1: 1, 2: 0, 5: 1},
        result_axis=-1,
        counters=["num_heads", "qkv_hidden_sizes"],
        packed={1: widths, 2: widths},
    )


def _width(b: Builder, value: ir.Value | None) -> Dim:
    shape = None if value is None else b.shape(value)
    return shape[-1] if shape else 0


def _heads(b: Builder, value: ir.Value | None, stated: Dim | None) -> int:
    """The count of heads in a tensor of rank 4, or else the stated one. It is 0 if it is no number."""
    shape = None if value is None else b.shape(value)
    count = shape[1] if shape and len(shape) == 4 else stated
    return count if isinstance(count, int) else 0


def _rotated_heads(b: Builder, node: ir.Node) -> Dim | None:
    """onnxruntime's op takes the size of a head from its table, if it is given no count."""
    stated = b.attribute(node, "num_heads")
    if not stated and node.domain:
        return exact_quotient(_width(b, first(node)), 2 * _width(b, node.inputs[2]) or 1)
    return stated if isinstance(stated, int) else None
