"""What rules need to know about the numbers in a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.graph import tensors, traits
from onnxkit.rewrite import Builder

WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
"""Arithmetic is reordered only in these types: in narrower ones its order guards against overflow."""

_COPIES = traits.VIEW_OPS | {"Expand", "Tile", "Slice", "Gather", "Identity"}
_DEEPEST_COPY = 8
_LARGEST_UNIFORM = 1 << 22
_FORGETS_ZERO_SIGN = (
    traits.COMPARISON_OPS
    | traits.REDUCE_OPS - {"ReduceMax", "ReduceMin", "ReduceProd"}
    | traits.PRODUCT_OPS
    | traits.SOFTMAX_OPS
    | traits.SIZE_OPS
    | {"Attention"}
    | {"LayerNormalization", "BatchNormalization", "Exp", "Sigmoid", "Cos", "Abs", "Log", "IsNaN", "ArgMax", "ArgMin"}
)
"""Their result is the same for 0.0 and -0.0, or its sign already depends on the order of a sum."""
_PASSES_ZERO_SIGN = (
    _COPIES
    | traits.UNARY_OPS - {"Reciprocal", "Sign"}
    | {"Add", "Sub", "Mul", "Sum", "Max", "Min", "Where", "Concat", "Split", "Clip", "Pad", "Dropout", "MaxPool"}
    | {"AveragePool", "GlobalAveragePool", "Resize", "RMSNormalization", "RotaryEmbedding", "GatherND"}
)
_LONGEST_SIGN_SEARCH = 400


def uniform(b: Builder, value: ir.Value | None) -> Any:
    """The number that every element has, whatever the shape is at run time, or None."""
    for _ in range(_DEEPEST_COPY):
        if (tensor := b.tensor(value)) is not None:
            return _only_number(tensor)
        if (node := b.producer(value, "ConstantOfShape", "GreaterOrEqual", *_COPIES)) is None:
            return None
        if node.op_type == "GreaterOrEqual":
            return _is_past_start(b, node) or None
        if node.op_type == "ConstantOfShape":
            return 0.0 if (fill := b.attribute(node, "value")) is None else _only_number(fill)
        value = node.inputs[0]
    return None


def _is_past_start(b: Builder, comparison: ir.Node) -> bool:
    """`arange(n) >= 0`, which is how a mask that hides nothing is often written."""
    positions = comparison.inputs[0]
    bound = b.scalar(comparison.inputs[1])
    while (view := b.producer(positions, *traits.VIEW_OPS)) is not None:
        positions = view.inputs[0]
    if bound is None or (steps := b.producer(positions, "Range")) is None:
        return False
    start, delta = b.scalar(steps.inputs[0]), b.scalar(steps.inputs[2])
    return start is not None and delta is not None and start >= bound and delta > 0


def _only_number(tensor: tensors.Tensor) -> Any:
    if not 0 < tensor.size <= _LARGEST_UNIFORM or tensor.dtype == ir.DataType.STRING:
        return None
    if tensor.size == 1:
        return tensor.numpy().item()
    width = max(1, int(tensor.dtype.itemsize))
    if (sample := tensors.sample(tensor)) != sample[:width] * (len(sample) // width):
        return None
    array = np.ascontiguousarray(tensor.numpy()).ravel()
    bits = array.view(np.uint8).reshape(array.size, -1)
    return array[0].item() if (bits == bits[0]).all() else None


def ignores_zero_sign(b: Builder, value: ir.Value) -> bool:
    """Whether nothing downstream can tell 0.0 from -0.0, as a division by it would."""
    seen = {value}
    pending = [value]
    steps = 0
    while pending:
        value = pending.pop()
        steps += b.use_count(value)
        if steps > _LONGEST_SIGN_SEARCH or (b.is_returned(value) and not b.in_main_graph):
            return False
        readers = b.readers(value)
        if sum(node.inputs.count(value) for node in readers) + b.is_returned(value) < b.use_count(value):
            return False
        for node in readers:
            if node.domain or not (node.op_type in _FORGETS_ZERO_SIGN or _passes_zero_sign(b, node, value)):
                return False
            if node.op_type not in _FORGETS_ZERO_SIGN and not (node.op_type == "Pow" and b.scalar(node.inputs[1]) == 2):
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
    return True


def _passes_zero_sign(b: Builder, node: ir.Node, value: ir.Value) -> bool:
    if node.op_type == "Div":
        return node.inputs[1] is not value
    if node.op_type == "Pow":
        return (b.scalar(node.inputs[1]) or -1) > 0
    return node.op_type in _PASSES_ZERO_SIGN and b.dtype(node.outputs[0]) != ir.DataType.STRING


def is_tame(array: Any, dtype: ir.DataType) -> bool:
    """Whether factors are far enough from the type's limits for a product to be regrouped."""
    magnitudes = np.abs(np.asarray(array, np.float64))
    limit = 2.0**24 if dtype == ir.DataType.FLOAT else 2.0**200
    return bool(((magnitudes == 0) | ((magnitudes > 1 / limit) & (magnitudes < limit))).all())
