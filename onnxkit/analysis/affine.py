"""Recognises nodes that scale and shift a value by constants, and says when such steps may be regrouped."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs, keeps_shape
from onnxkit.analysis.value_ranges import WIDE_FLOATS, is_tame
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder

AFFINE_OPS = ("Mul", "Div", "Add", "Sub", "Neg", "BatchNormalization")

_LARGEST_OPERAND = 1 << 16
_LARGEST_SHIFT = 2.0**15
"""A larger one may be there to round, or to mask."""
_CANCELLATION = 16
_SWAMPING = 2.0**13


@dataclass(frozen=True)
class Affine:
    """`value * scale + shift`, in float64. The arrays broadcast against the value, and do not enlarge it."""

    value: ir.Value
    scale: Array | None
    shift: Array | None
    constants: tuple[ir.Value, ...]

    def along(self, axis: int, rank: int, length: int) -> tuple[Array | None, Array | None] | None:
        """The scale and the shift as vectors, if they vary along this axis only."""
        vectors: list[Array | None] = []
        for array in (self.scale, self.shift):
            if array is not None:
                shape = (1,) * (rank - array.ndim) + array.shape
                if shape[axis] != array.size or array.size not in (1, length):
                    return None
            vectors.append(None if array is None else np.broadcast_to(array.ravel(), length))
        return vectors[0], vectors[1]


def may_be_affine(b: Builder, node: ir.Node | None) -> bool:
    """A quick test that reads no constant."""
    return node is not None and (node.op_type == "Neg" or any(b.tensor(operand) is not None for operand in node.inputs))


def as_affine(b: Builder, node: ir.Node | None) -> Affine | None:
    """The node as a scale and a shift, if it computes in float32 or wider and its constants are far from overflow."""
    if node is None or (dtype := b.dtype(node.outputs[0])) not in WIDE_FLOATS or dtype is None:
        return None
    with np.errstate(all="ignore"):
        found = _batch_norm(b, node) if node.op_type == "BatchNormalization" else _arithmetic(b, node)
    if found is None or (found.shift is not None and not (np.abs(found.shift) <= _LARGEST_SHIFT).all()):
        return None
    if found.scale is None or is_tame(found.scale, dtype):
        return found
    # Trained networks have dead channels, whose tiny scales are harmless.
    return found if node.op_type == "BatchNormalization" and is_tame(np.abs(found.scale).max(), dtype) else None


def _arithmetic(b: Builder, node: ir.Node) -> Affine | None:
    if node.op_type == "Neg":
        return Affine(first(node), np.array(-1.0), None, ())
    left, right = inputs(node)
    value, constant = (right, left) if b.tensor(right) is None else (left, right)
    tensor = b.tensor(constant)
    if tensor is None or not 0 < tensor.size <= _LARGEST_OPERAND or not keeps_shape(b, value, constant):
        return None
    array = tensor.numpy().astype(np.float64)
    match node.op_type, value is left:
        case "Mul", _:
            return Affine(value, array, None, (constant,))
        case "Div", True:
            return Affine(value, np.asarray(1 / array), None, (constant,))
        case "Add", _:
            return Affine(value, None, array, (constant,))
        case "Sub", True:
            return Affine(value, None, np.asarray(-array), (constant,))
        case "Sub", False:
            return Affine(value, np.array(-1.0), array, (constant,))
    return None


def _batch_norm(b: Builder, node: ir.Node) -> Affine | None:
    value, *statistics = inputs(node)
    arrays = [array.astype(np.float64) for statistic in statistics if (array := b.array(statistic)) is not None]
    is_training = len(node.outputs) > 1 or b.attribute(node, "training_mode") or b.attribute(node, "spatial") == 0
    if is_training or len(arrays) < 4 or (rank := b.rank(value)) is None or rank < 2:
        return None
    if {array.shape for array in arrays} != {(arrays[0].size,)} or not arrays[0].size:
        return None
    gamma, beta, mean, variance = (array.reshape(-1, *[1] * (rank - 2)) for array in arrays)
    scale = gamma / np.sqrt(variance + b.attribute(node, "epsilon"))
    return Affine(value, scale, beta - mean * scale, tuple(statistics))


def cancels(first: Array, second: Array) -> bool:
    """Whether a shift is mostly taken back, as in `(x + 12582912) - 12582912`, which rounds x on purpose.

    Or whether one of the two is lost beside the other throughout.
    """
    before, after = np.abs(first), np.abs(first + second)
    if 0 < min(before.max(), np.abs(second).max()) < after.max() / _SWAMPING:
        return True
    overall = before.max() > _CANCELLATION * after.max()
    return bool(overall or (before > _CANCELLATION * np.maximum(after, 1)).any())


def swamps(first: Array, second: Array) -> bool:
    """Whether the second shift is lost in some channel, as the epsilon of `(x - 1) + 1e-8` would be."""
    return bool(((second != 0) & (np.abs(second) < np.abs(first) / _SWAMPING)).any())
