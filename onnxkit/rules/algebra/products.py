"""Other spellings of a matrix product. They take more nodes, and apply only where the target asks for them."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.operands import inputs, reads_quantized
from onnxkit.analysis.rounding import regroups
from onnxkit.graph import tensors
from onnxkit.rewrite import Builder, Replacement, op, rule
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import product


@rule(lambda x, w, rows, bias: op.named(rows, x @ w) + bias, late=True)
@regroups
def linear_as_gemm(b: Builder, x: ir.Value, w: ir.Value, rows: ir.Value, bias: ir.Value) -> Replacement:
    """A product of many rows with a weight, plus a bias, is a Gemm between a flattening and its undoing."""
    shape = b.shape(rows)
    weight = b.tensor(w)
    if not b.wants("linear_as_gemm") or not shape or len(shape) < 3 or weight is None or not weight.size:
        return None
    if len(weight.shape) != 2 or b.shape(bias) != shape[-1:] or reads_quantized(b, b.producer(rows) or b.node):
        return None
    return size_builder.reshape(b, b.Gemm(b.Flatten(x, axis=len(shape) - 1), w, bias), shape)


@rule("Gemm", late=True)
@regroups
def linear_as_matmul(b: Builder, node: ir.Node) -> Replacement:
    """A Gemm that scales nothing, with a weight that need not be stored twice, is a MatMul and an Add."""
    x, w, *bias = inputs(node)
    if not b.wants("linear_as_matmul") or (weight := b.tensor(w)) is None or reads_quantized(b, node):
        return None
    if [b.attribute(node, name) for name in ("transA", "alpha", "beta")] != [0, 1, 1]:
        return None
    if b.attribute(node, "transB"):
        if not b.is_exclusive(w):
            return None
        w = b.constant(tensors.transposed(weight))
    return b.Add(b.MatMul(x, w), *bias) if bias else b.MatMul(x, w)


@rule("Conv", late=True)
@regroups
def pointwise_as_matmul(b: Builder, node: ir.Node) -> Replacement:
    """A Conv of one group with a kernel of one pixel, and no stride or padding, is a MatMul over all pixels."""
    x, w, *bias = inputs(node)
    shape = b.shape(x)
    result = b.shape(node.outputs[0])
    weight = b.tensor(w)
    if not b.wants("pointwise_as_matmul") or not shape or not result or weight is None or reads_quantized(b, node):
        return None
    filters, channels, *kernel = tensors.shape_of(weight)
    is_dense = {*kernel, *(b.attribute(node, "strides") or ()), b.attribute(node, "group")} == {1}
    if not is_dense or any(b.attribute(node, "pads") or ()) or not weight.size or not b.is_exclusive(w):
        return None
    pixels = size_builder.reshape(b, x, (*shape[:2], product(shape[2:])))
    if pixels is None or not all(map(dims.is_nonzero, shape[2:])):
        return None
    mixed = b.MatMul(b.Reshape(w, [filters, channels]), pixels)
    return size_builder.reshape(b, b.Add(mixed, b.Reshape(bias[0], [filters, 1])) if bias else mixed, result)
