"""Scales, biases and transposes go into the weights of convolutions, matrix products and norms."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.affine import AFFINE_OPS, Affine, as_affine
from onnxkit.analysis.layers import layer_of, overflows
from onnxkit.analysis.operands import first, inputs
from onnxkit.analysis.rounding import regroups
from onnxkit.analysis.value_ranges import is_tame
from onnxkit.graph import schemas, tensors
from onnxkit.rewrite import Builder, Replacement, rule

_LONGEST_PATH = 8


def _into_layer(b: Builder, node: ir.Node, may_cancel: bool) -> ir.Value | None:
    if not any(b.tensor(value) is not None for value in node.inputs) and node.op_type != "Neg":
        return None
    layers = ((value, layer_of(b, value)) for value in inputs(node)[:2])
    value, layer = next(((value, layer) for value, layer in layers if layer), (None, None))
    affine = None if layer is None else as_affine(b, node)
    if layer is None or affine is None or affine.value is not value:
        return None
    rank = b.rank(affine.value) or 1
    vectors = affine.along(layer.axis, rank, layer.channels) if layer.axis < rank else None
    return None if vectors is None else layer.then(b, *vectors, may_cancel)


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
    if (layer := layer_of(b, value)) is not None:
        return layer.then(b, np.full(layer.channels, factor), None)
    node = b.sole_producer(value, "MatMul", "Mul", "Div", *schemas.VIEW_OPS)
    if node is None or not steps:
        return None
    if node.op_type in ("Mul", "Div"):
        affine, dtype = as_affine(b, node), b.dtype(value)
        if affine is None or affine.scale is None or dtype is None or not is_tame(affine.scale * factor, dtype):
            return None
        return b.Mul(affine.value, b.constant(affine.scale * factor, dtype))
    operands = list(node.inputs)
    for index, operand in enumerate(inputs(node)[: 2 if node.op_type == "MatMul" else 1]):
        if (scaled := _scaled(b, operand, factor, steps - 1)) is not None:
            operands[index] = scaled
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
    shape, scale = tensors.shape_of(tensor), affine.scale.reshape(-1)
    if scale.size > 1:
        is_plain_conv = node.op_type == "Conv" and b.attribute(node, "group") == 1
        if not is_plain_conv or affine.along(1, len(shape), shape[1]) is None:
            return None
        scale = scale.reshape(-1, *[1] * (len(shape) - 2))
    if not tensor.size or overflows(tensor, scale):
        return None
    factors = scale.astype(tensor.dtype.numpy())
    scaled = tensors.derived(lambda array: array * factors, [tensor], tensor.dtype, shape)
    return b.like(node, affine.value, b.constant(scaled), *node.inputs[2:])
