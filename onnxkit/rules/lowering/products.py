"""Matrix products, as one another."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxkit.analysis.operands import inputs
from onnxkit.graph import tensors
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.cutting import LARGEST_TABLE, filled, grouped, moved, viewed
from onnxkit.rules.lowering.offsets import every_place, raveled
from onnxkit.rules.lowering.sizes import known_shape, known_type, size_of, sizes_of
from onnxkit.shapes import dims


def _transposed(b: Builder, matrix: ir.Value) -> ir.Value:
    tensor = b.tensor(matrix)
    return b.Transpose(matrix, perm=[1, 0]) if tensor is None else b.constant(tensors.transposed(tensor))


@lowering("Gemm")
def lower_gemm(b: Builder, node: ir.Node) -> Replacement:
    """Gemm is a MatMul, scaled, plus the scaled bias. Integers must have whole factors."""
    left, right, *bias = inputs(node)
    alpha, beta = b.attribute(node, "alpha"), b.attribute(node, "beta")
    if not known_type(b, left).is_floating_point() and (alpha % 1 or beta % 1):
        return b.decline("it scales integers by a fraction")
    left = _transposed(b, left) if b.attribute(node, "transA") else left
    right = _transposed(b, right) if b.attribute(node, "transB") else right
    # A factor goes where it makes nothing larger than the result is.
    product = b.MatMul(b.Mul(left, alpha) if abs(alpha) < 1 else left, right)
    if abs(alpha) >= 1 and alpha != 1:
        product = b.Mul(product, alpha)
    if not bias or beta == 0:
        return product
    return b.Add(product, bias[0] if beta == 1 else b.Mul(bias[0], beta))


@lowering("MatMul")
def lower_vector_product(b: Builder, node: ir.Node) -> Replacement:
    """A vector in a MatMul is a matrix of one row, or of one column."""
    left, right = inputs(node)
    is_row, is_column = len(known_shape(b, left)) == 1, len(known_shape(b, right)) == 1
    if not is_row and not is_column:
        return None
    product = b.MatMul(
        viewed(b, left, 1, *sizes_of(b, left)) if is_row else left,
        viewed(b, right, *sizes_of(b, right), 1) if is_column else right,
    )
    rank = len(known_shape(b, product))
    return b.Squeeze(product, axes=[axis for axis, is_added in ((rank - 2, is_row), (rank - 1, is_column)) if is_added])


@lowering("MatMul")
def lower_batched_product(b: Builder, node: ir.Node) -> Replacement:
    """A MatMul's batch axes join the rows if the right side is one matrix, and otherwise are broadcast and merged."""
    left, right = inputs(node)
    shapes = known_shape(b, left), known_shape(b, right)
    if min(map(len, shapes)) < 2 or max(map(len, shapes)) < 3:
        return None
    (*own_batch, rows, depth), (*other_batch, _, columns) = sizes_of(b, left), sizes_of(b, right)
    if all(size == 1 for size in other_batch):
        product = b.MatMul(grouped(b, left, [*own_batch, rows], [depth]), viewed(b, right, *sizes_of(b, right)[-2:]))
        return viewed(b, product, *[1] * (len(other_batch) - len(own_batch)), *own_batch, rows, columns)
    if shapes[0][:-2] != shapes[1][:-2]:
        left = left if shapes[0][:-2] == known_shape(b, node.outputs[0])[:-2] else filled(b, left, *other_batch, 1, 1)
        right = filled(b, right, *own_batch, 1, 1)
    elif len(own_batch) == 1:
        return None
    batch = sizes_of(b, left)[:-2]
    product = b.MatMul(grouped(b, left, batch, [rows], [depth]), grouped(b, right, batch, [depth], [columns]))
    return viewed(b, product, *batch, rows, columns)


@lowering("MatMul")
def lower_product_to_gemm(b: Builder, node: ir.Node) -> Replacement:
    """A MatMul of two matrices is a Gemm."""
    left, right = inputs(node)
    return b.if_legal(lambda: b.Gemm(left, right)) if b.rank(left) == b.rank(right) == 2 and b.opset >= 11 else None


@lowering("MatMul")
def lower_product_to_sum(b: Builder, node: ir.Node) -> Replacement:
    """A MatMul of small fixed sizes is a broadcast Mul and a ReduceSum."""
    left, right = inputs(node)
    result, shapes = dims.static(b.shape(node.outputs[0])), (known_shape(b, left), known_shape(b, right))
    if min(map(len, shapes)) < 2:
        return None
    if result is None or not isinstance(depth := shapes[0][-1], int) or math.prod(result) * depth > LARGEST_TABLE:
        return b.decline("it has too many terms to hold them all")
    terms = b.Mul(b.Unsqueeze(left, axes=[len(shapes[0])]), b.Unsqueeze(right, axes=[len(shapes[1]) - 2]))
    return b.ReduceSum(terms, axes=[len(result) - 1], keepdims=0)


@lowering("GroupedMatMul")
def lower_grouped_product(b: Builder, node: ir.Node) -> Replacement:
    """GroupedMatMul multiplies each row with every group's weights, and gathers the chosen results."""
    x, weights, chosen, *bias = inputs(node)
    if b.attribute(node, "transB"):
        products = moved(b, b.MatMul(weights, b.Transpose(x, perm=[1, 0])), 1, 2)
    else:
        products = b.MatMul(x, weights)
    groups, rows, columns = size_of(b, weights, 0), size_of(b, x, 0), size_of(b, products, 2)
    offsets = raveled(b, [chosen, every_place(b, rows, 0, 2)], [groups, rows])
    result = b.Gather(grouped(b, products, [groups, rows], [columns]), offsets)
    return b.Add(result, b.Gather(bias[0], chosen)) if bias else result
