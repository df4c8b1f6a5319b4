"""The choice between MatMul and Gemm, by which takes fewer nodes or fewer bytes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.operands import first, inputs, keeps_shape, permutation, reads_quantized
from onnxkit.analysis.rounding import regroups
from onnxkit.analysis.views import rearranged
from onnxkit.graph import tensors
from onnxkit.graph.tensors import Tensor
from onnxkit.rewrite import Builder, Replacement, op, rule
from onnxkit.shapes import dims
from onnxkit.shapes.polynomial import product

_SMALLEST_TIED_WEIGHT = 1 << 14
_MOST_LOOKALIKES = 8


def _is_matrix_product(b: Builder, node: ir.Node) -> bool:
    """Runtimes leave a Gemm's result unset when the inner size is 0, so that must be ruled out."""
    left, right = (b.shape(value) for value in inputs(node)[:2])
    if left is None or right is None or len(left) != 2 or len(right) != 2 or reads_quantized(b, node):
        return False
    if node.op_type == "MatMul" and b.wants("linear_as_matmul"):
        return False
    return node.op_type == "Gemm" or dims.is_nonzero(left[1]) or dims.is_nonzero(right[0])


@rule(lambda x, w, product, rest, bias: op.named(product, x @ w | op.Gemm(x, w, attributes=rest)) + bias)
@regroups
def fuse_gemm(b: Builder, x: ir.Value, w: ir.Value, product: ir.Value, bias: ir.Value) -> Replacement:
    """A product of two matrices plus a bias that does not enlarge it is a Gemm, for the types that Gemm runs on."""
    if (node := b.producer(product)) is None or bias is product or not _is_matrix_product(b, node):
        return None
    return b.Gemm(x, w, bias, **{**b.attributes(node), "beta": None}) if keeps_shape(b, product, bias) else None


@rule("MatMul", "Gemm")
def transpose_into_gemm(b: Builder, node: ir.Node) -> Replacement:
    """A transposed operand of a product of two matrices becomes Gemm's `transA` or `transB`."""
    if not _is_matrix_product(b, node) or (b.opset < 11 and node.op_type == "MatMul"):
        return None
    operands = list(node.inputs)
    flags = {}
    for index, name in enumerate(("transA", "transB")):
        inner = b.sole_producer(operands[index], "Transpose")
        if inner is not None and permutation(b, inner) == [1, 0] and not reads_quantized(b, inner):
            operands[index], flags[name] = first(inner), int(not b.attribute(node, name))
    return b.Gemm(*operands, **{**b.attributes(node), **flags}) if flags else None


@rule("Reshape", late=True)
@regroups
def unwrap_gemm(b: Builder, node: ir.Node) -> Replacement:
    """A Gemm between a flattening and its undoing is a MatMul and an Add, when that saves a node."""
    gemm = b.sole_producer(node.inputs[0], "Gemm")
    shape = b.shape(node.outputs[0])
    if gemm is None or not shape or b.attribute(gemm, "transA") or b.wants("linear_as_gemm"):
        return None
    data, weight, *bias = inputs(gemm)
    rows = b.shape(data)
    result = b.shape(gemm.outputs[0])
    tensor = b.tensor(weight)
    if tensor is None or not rows or not result or shape[-1] != result[1] or product(shape[:-1]) != rows[0]:
        return None
    if (b.attribute(gemm, "alpha"), b.attribute(gemm, "beta")) != (1, 1) or any(
        b.rank(term) not in (0, 1) for term in bias
    ):
        return None
    if b.attribute(gemm, "transB"):
        if not b.affords(tensor.nbytes, [weight]):
            return None
        weight = b.constant(tensors.transposed(tensor))
    if (unflattened := rearranged(b, data, lambda view: view.reshaped((*shape[:-1], rows[1])))) is None:
        return None
    rebuilt = b.MatMul(unflattened, weight)
    rebuilt = b.Add(rebuilt, *bias) if bias else rebuilt
    return rebuilt if b.saves(rebuilt) > 0 else None


@rule("MatMul", "Gemm", late=True)
def share_tied_weight(b: Builder, node: ir.Node) -> Replacement:
    """A large weight that is stored a second time, transposed, is read from the first through `transB`."""
    data, copy, *bias = inputs(node)
    tensor = b.tensor(copy)
    shape = b.shape(data)
    result = b.shape(node.outputs[0])
    if tensor is None or len(tensor.shape) != 2 or tensor.size < _SMALLEST_TIED_WEIGHT:
        return None
    if not b.is_exclusive(copy) and not (
        b.is_mirrored(copy) and all(_is_plain_product(b, reader, copy) for reader in b.all_readers(copy))
    ):
        return None
    lookalikes = b.constants_like(tensor.dtype, tensors.shape_of(tensor)[::-1])
    if len(lookalikes) > _MOST_LOOKALIKES or not shape or result is None or not b.runs("Gemm", tensor.dtype):
        return None
    original = next(
        (
            other
            for other in lookalikes
            if other is not copy and b.is_used(other) and _are_transposes(b.tensor(other), tensor)
        ),
        None,
    )
    if original is None:
        return None
    if node.op_type == "Gemm":
        return b.like(node, data, original, *bias, transB=int(not b.attribute(node, "transB")))
    if len(shape) > 2 and b.runs("com.microsoft::FusedMatMul", tensor.dtype):
        return b.domain("com.microsoft").FusedMatMul(data, original, transB=1)
    if (rows := size_builder.reshape(b, data, (product(shape[:-1]), shape[-1]))) is None:
        return None
    return size_builder.reshape(b, b.Gemm(rows, original, 0.0 if b.opset < 11 else None, transB=1), result)


def _is_plain_product(b: Builder, node: ir.Node, weight: ir.Value) -> bool:
    return node.inputs[1] is weight and bool(b.shape(first(node))) and b.shape(node.outputs[0]) is not None


def _are_transposes(first_tensor: Tensor | None, second: Tensor) -> bool:
    """Bit for bit. They are read only if their first elements agree."""
    if first_tensor is None or tensors.head(first_tensor) != tensors.head(second):
        return False
    bits = f"u{int(second.dtype.itemsize)}"
    whole = tensors.glimpse(first_tensor).view(bits)
    blocks = tensors.row_blocks(second)
    return all(_equal_in_strips(whole[:, start : start + len(rows)], rows.view(bits).T) for start, rows in blocks)


def _equal_in_strips(left: tensors.Array, right: tensors.Array) -> bool:
    """Strips keep the transposed side in the cache."""
    return all(np.array_equal(left[row : row + 256], right[row : row + 256]) for row in range(0, len(left), 256))
