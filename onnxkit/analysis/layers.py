"""Nodes whose weights can take in a scale and a shift of each output channel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.affine import cancels, swamps
from onnxkit.analysis.operands import first, inputs, sides
from onnxkit.analysis.rounding import is_trained
from onnxkit.graph import tensors
from onnxkit.graph.tensors import Array, Tensor
from onnxkit.rewrite import Builder

_NORMS = ("LayerNormalization", "RMSNormalization", "BatchNormalization", "InstanceNormalization")


@dataclass(frozen=True)
class Layer:
    """A node, or a MatMul and its Add, with one weight and perhaps a bias for each output channel."""

    axis: int
    """Of the channels in the output."""
    channels: int
    weight: ir.Value
    bias: ir.Value | None
    scale_weight: Callable[[Array, Array], Array]
    rebuild: Callable[[ir.Value, ir.Value | None], ir.Value]
    takes_bias: bool = True
    bias_factor: float = 1.0

    def then(self, b: Builder, scale: Array | None, shift: Array | None, may_cancel: bool = False) -> ir.Value | None:
        """The layer's output times `scale` plus `shift`, as one layer."""
        tensor, old = b.tensor(self.weight), b.array(self.bias)
        if tensor is None or (old is None) != (self.bias is None) or (shift is not None and not self.takes_bias):
            return None
        if scale is not None and (not b.affords(tensor.nbytes, [self.weight]) or overflows(tensor, scale)):
            return None
        if old is not None and not np.isfinite(old).all():
            return None
        bias = None if old is None else old.astype(np.float64) * self.bias_factor * (1 if scale is None else scale)
        if shift is not None:
            if bias is not None and not may_cancel and cancels(bias, shift):
                return None
            # Only designed weights give the exact zero that such an epsilon is there for.
            if bias is not None and not may_cancel and swamps(bias, shift) and not is_trained(tensor):
                return None
            bias = shift if bias is None else bias + shift
        if bias is not None and bias.size > self.channels and not b.affords(bias.nbytes, [self.bias]):
            return None
        weight = self.weight if scale is None else b.constant(self._scaled(tensor, scale))
        return self.rebuild(weight, None if bias is None else b.constant(bias, tensor.dtype))

    def _scaled(self, tensor: Tensor, scale: Array) -> Tensor:
        factors = scale.astype(tensor.dtype.numpy())
        shape = tensors.shape_of(tensor)
        return tensors.derived(lambda array: self.scale_weight(array, factors), [tensor], tensor.dtype, shape)


def overflows(weight: Tensor, scale: Array) -> bool:
    """The weight is read only if the scale could enlarge it."""
    if (largest := float(np.abs(scale).max())) <= 1:
        return False
    array = weight.numpy()
    return not max(float(array.max()), -float(array.min())) * largest < float(weight.dtype.max)


def layer_of(b: Builder, value: ir.Value) -> Layer | None:
    """The layer that computes the value, if nothing else reads it."""
    node = b.sole_producer(value, "Conv", "ConvTranspose", "Gemm", "MatMul", "Add", *_NORMS)
    if node is None or value.index() != 0:
        return None
    if node.op_type == "Add":
        return next(filter(None, (_matmul(b, product, bias) for product, bias in sides(node))), None)
    if node.op_type == "MatMul":
        return _matmul(b, value, None)
    if (tensor := b.tensor(node.inputs[1])) is None or not tensor.size or tensor.dtype != b.dtype(value):
        return None
    describe = _norm if node.op_type in _NORMS else _gemm if node.op_type == "Gemm" else _convolution
    return describe(b, node, tensors.shape_of(tensor))


def _along(axis: int) -> Callable[[Array, Array], Array]:
    return lambda weight, scale: weight * scale.reshape(-1, *[1] * (weight.ndim - 1 - axis % weight.ndim))


def _bias(node: ir.Node) -> ir.Value | None:
    return node.inputs[2] if len(node.inputs) > 2 else None


def _convolution(b: Builder, node: ir.Node, shape: tuple[int, ...]) -> Layer | None:
    data, weight, *_ = inputs(node)
    groups = b.attribute(node, "group")
    if len(shape) < 3 or groups < 1 or shape[0] % groups:
        return None

    def scale_transposed(array: Array, scale: Array) -> Array:
        return array.reshape(groups, -1, *shape[1:]) * scale.reshape(groups, 1, shape[1], *[1] * (len(shape) - 2))

    channels, scale_weight = (shape[0], _along(0)) if node.op_type == "Conv" else (shape[1] * groups, scale_transposed)
    return Layer(1, channels, weight, _bias(node), scale_weight, lambda *new: b.like(node, data, *new))


def _gemm(b: Builder, node: ir.Node, shape: tuple[int, ...]) -> Layer | None:
    data, weight, *_ = inputs(node)
    if len(shape) != 2:
        return None
    axis = 0 if b.attribute(node, "transB") else 1

    def rebuild(*new: ir.Value | None) -> ir.Value:
        return b.like(node, data, *new, beta=None)

    return Layer(1, shape[axis], weight, _bias(node), _along(axis), rebuild, bias_factor=b.attribute(node, "beta"))


def _matmul(b: Builder, product: ir.Value, bias: ir.Value | None) -> Layer | None:
    node = b.sole_producer(product, "MatMul")
    tensor = None if node is None else b.tensor(node.inputs[1])
    if node is None or tensor is None or len(tensor.shape) != 2 or not tensor.size:
        return None

    def rebuild(weight: ir.Value, new_bias: ir.Value | None) -> ir.Value:
        result = b.MatMul(first(node), weight)
        return result if new_bias is None else b.Add(result, new_bias)

    if bias is not None and (b.tensor(bias) is None or b.rank(bias) not in (0, 1)):
        return None
    return Layer(-1, tensors.shape_of(tensor)[1], inputs(node)[1], bias, _along(1), rebuild, bias is not None)


def _norm(b: Builder, node: ir.Node, shape: tuple[int, ...]) -> Layer | None:
    data, weight, *_ = inputs(node)
    is_last = node.op_type in ("LayerNormalization", "RMSNormalization")
    full = b.shape(data)
    if len(shape) != 1 or len(node.outputs) > 1 or not full or len(full) < 2 - is_last:
        return None
    if full[-1 if is_last else 1] != shape[0] or (is_last and b.attribute(node, "axis") not in (-1, len(full) - 1)):
        return None

    def rebuild(*new: ir.Value | None) -> ir.Value:
        return b.like(node, data, *new, *node.inputs[3:])

    return Layer(
        -1 if is_last else 1, shape[0], weight, _bias(node), _along(0), rebuild, node.op_type != "RMSNormalization"
    )
