"""Scales, biases and transposes go into the weights of convolutions, matrix products and norms."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.affine import AFFINE_OPS, Affine, as_affine, cancels, may_be_affine, swamps
from onnxkit.analysis.layers import NORMS, Layer, layer_at, overflows
from onnxkit.analysis.operands import first, inputs, sides
from onnxkit.analysis.rounding import is_trained, regroups
from onnxkit.analysis.value_ranges import is_tame
from onnxkit.graph import tensors, traits
from onnxkit.graph.tensors import Array, scaled
from onnxkit.rewrite import Builder, Replacement, rule
from onnxkit.shapes import dims
from onnxkit.targets.onnxruntime import ONLY_ONNXRUNTIME

_LONGEST_PATH = 8
_LONGEST_UNTILED = 4096


def _layer_of(b: Builder, value: ir.Value) -> Layer | None:
    """The layer that computes the value, if nothing else reads it. A MatMul and its Add count as one."""
    node = b.sole_producer(value, "Conv", "ConvTranspose", "Gemm", "MatMul", "Add", *NORMS)
    if node is None or value.index() != 0:
        return None
    if node.op_type != "Add":
        layer = None if _guards_long_activation(b, node) else layer_at(b, node)
        return layer if layer is not None and layer.tensor.dtype == b.dtype(value) else None
    for product, bias in sides(node):
        matmul = b.sole_producer(product, "MatMul") if b.tensor(bias) is not None and b.rank(bias) in (0, 1) else None
        if matmul is not None and (layer := layer_at(b, matmul)) is not None:
            return replace(layer, bias=bias)
    return None


def _guards_long_activation(b: Builder, node: ir.Node) -> bool:
    """Whether it is an InstanceNormalization along one long axis, as wav2vec 2.0 begins with.

    At many lengths QNN's compiler runs out of memory on the Gelu that follows, unless the Mul stands between them.
    """
    if node.op_type != "InstanceNormalization" or b.wants(ONLY_ONNXRUNTIME):
        return False
    shape = b.shape(first(node)) or ()
    return len(shape) == 3 and not dims.at_least(_LONGEST_UNTILED, shape[2])


def _then(
    b: Builder, layer: Layer, scale: Array | None, shift: Array | None, may_cancel: bool = False
) -> ir.Value | None:
    """The layer's result times `scale` plus `shift`, as one layer."""
    node = layer.result.producer()
    tensor = layer.tensor
    old = b.array(layer.bias)
    takes_bias = layer.bias is not None or layer.op not in ("MatMul", "RMSNormalization")
    if node is None or (old is None) != (layer.bias is None) or (shift is not None and not takes_bias):
        return None
    if scale is not None and (not b.affords(tensor.nbytes, [layer.weight]) or overflows(tensor, scale)):
        return None
    if old is not None and not np.isfinite(old).all():
        return None
    bias = (
        None if old is None else old.astype(np.float64) * b.attribute(node, "beta", 1) * (1 if scale is None else scale)
    )
    if shift is not None:
        # Only designed weights give the exact zero that an epsilon is there for.
        if (
            bias is not None
            and not may_cancel
            and (cancels(bias, shift) or (swamps(bias, shift) and not is_trained(tensor)))
        ):
            return None
        bias = shift if bias is None else bias + shift
    if bias is not None and bias.size > layer.shape[0] and not b.affords(bias.nbytes, [layer.bias]):
        return None
    weight = layer.weight if scale is None else b.constant(scaled(tensor, layer.along_outputs(scale)))
    new_bias = None if bias is None else b.constant(bias, tensor.dtype)
    if layer.op != "MatMul":
        return b.like(node, layer.input, weight, new_bias, *node.inputs[3:], beta=None)
    return b.MatMul(layer.input, weight) if new_bias is None else b.Add(b.MatMul(layer.input, weight), new_bias)


def _into_layer(b: Builder, node: ir.Node, may_cancel: bool) -> ir.Value | None:
    if not may_be_affine(b, node):
        return None
    if node.op_type == "Add" and any(b.producer(value, "MatMul") for value in node.inputs):
        return None  # it is the bias already
    layers = ((value, _layer_of(b, value)) for value in inputs(node)[:2])
    value, layer = next(((value, layer) for value, layer in layers if layer), (None, None))
    affine = None if layer is None else as_affine(b, node)
    if layer is None or affine is None or affine.value is not value:
        return None
    rank = b.rank(affine.value) or 1
    vectors = affine.along(layer.axis, rank, layer.shape[0]) if layer.axis < rank else None
    return None if vectors is None else _then(b, layer, *vectors, may_cancel)


@rule("BatchNormalization")
@regroups
def fold_batch_norm(b: Builder, node: ir.Node) -> Replacement:
    """BatchNormalization goes into the Conv, ConvTranspose or Gemm before it, in float32 or wider.

    The weights must be constant, and nothing else may read the result from before the norm.
    """
    return _into_layer(b, node, may_cancel=True)


@rule("Mul", "Div", "Add", "Sub", "Neg")
@regroups
def fold_scale_and_bias(b: Builder, node: ir.Node) -> Replacement:
    """A constant scale or bias per channel goes into the convolution, matrix product or norm before it.

    Only in float32 or wider, and not where the constants cancel or could overflow.
    """
    return _into_layer(b, node, may_cancel=False)


@rule("Mul", "Div", late=True)
@regroups
def hoist_scale(b: Builder, node: ir.Node) -> Replacement:
    """A scalar factor travels up through layout ops and matrix products, into a weight or another factor."""
    affine = as_affine(b, node)
    if affine is None or affine.scale is None or affine.scale.size != 1:
        return None
    return _scaled(b, affine.value, affine.scale.item(), _LONGEST_PATH)


def _scaled(b: Builder, value: ir.Value, factor: float, steps: int) -> ir.Value | None:
    """The value times the factor, at the cost of no node."""
    if (layer := _layer_of(b, value)) is not None:
        return _then(b, layer, np.full(layer.shape[0], factor), None)
    node = b.sole_producer(value, "MatMul", "Mul", "Div", *traits.VIEW_OPS)
    if node is None or not steps:
        return None
    if node.op_type in ("Mul", "Div"):
        affine = as_affine(b, node)
        dtype = b.dtype(value)
        if affine is None or affine.scale is None or dtype is None or not is_tame(affine.scale * factor, dtype):
            return None
        return b.Mul(affine.value, b.constant(affine.scale * factor, dtype))
    operands = list(node.inputs)
    for index, operand in enumerate(inputs(node)[: 2 if node.op_type == "MatMul" else 1]):
        if (absorbing := _scaled(b, operand, factor, steps - 1)) is not None:
            operands[index] = absorbing
            return b.like(node, *operands)
    return None


@rule("MatMul", late=True)
@regroups
def merge_operand_scales(b: Builder, node: ir.Node) -> Replacement:
    """Scalar factors on both operands of a MatMul become one."""
    left, right = (_scale_before(b, value) for value in inputs(node))
    if left is None or right is None or left.scale is None or right.scale is None:
        return None
    if left.scale.size != 1 or right.scale.size != 1:
        return None
    return b.MatMul(b.Mul(left.value, left.scale.item() * right.scale.item()), right.value)


def _scale_before(b: Builder, value: ir.Value) -> Affine | None:
    affine = as_affine(b, b.sole_producer(value, *AFFINE_OPS))
    return affine if affine is not None and affine.shift is None else None


@rule("Conv", "MatMul", "Gemm", late=True)
@regroups
def fold_input_scale(b: Builder, node: ir.Node) -> Replacement:
    """A scalar factor on a layer's input goes into its weights, and so does one per channel before a plain Conv.

    The last factor of a product stays: runtimes look for it when they fuse an activation such as Gelu.
    """
    weight = node.inputs[1]
    if (tensor := b.tensor(weight)) is None or (affine := _scale_before(b, first(node))) is None:
        return None
    if affine.scale is None or b.producer(affine.value, "Mul") or not b.affords(tensor.nbytes, [weight]):
        return None
    shape = tensors.shape_of(tensor)
    scale = affine.scale.reshape(-1)
    if scale.size > 1:
        is_plain_conv = node.op_type == "Conv" and b.attribute(node, "group") == 1
        if not is_plain_conv or affine.along(1, len(shape), shape[1]) is None:
            return None
        scale = scale.reshape(-1, *[1] * (len(shape) - 2))
    if not tensor.size or overflows(tensor, scale):
        return None
    return b.like(node, affine.value, b.constant(scaled(tensor, scale)), *node.inputs[2:])
