"""Fusions that pay only on some runtimes, and apply where the target lists them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs, sides
from onnxkit.analysis.rounding import regroups
from onnxkit.analysis.slices import split
from onnxkit.graph import tensors
from onnxkit.rewrite import Builder, Replacement, rule

_SKIP_NORMS = {"LayerNormalization": "SkipLayerNormalization", "RMSNormalization": "SkipSimplifiedLayerNormalization"}
_MOST_PROJECTIONS = 4


@rule(*_SKIP_NORMS, late=True)
@regroups
def fuse_skip_norm(b: Builder, node: ir.Node) -> Replacement:
    """A residual Add and the norm that reads it become onnxruntime's skip-norm, with the bias before them."""
    total, scale, *shift = inputs(node)
    name = _SKIP_NORMS[node.op_type]
    shape = b.shape(total)
    residual = b.producer(total, "Add")
    if residual is None or not shape or len(shape) != 3 or not b.runs(f"com.microsoft::{name}", b.dtype(total)):
        return None
    is_last_axis = b.attribute(node, "axis") in (-1, 2) and all(
        b.shape(parameter) == shape[2:] for parameter in (scale, *shift)
    )
    if not is_last_axis or len(node.outputs) > 1 or any(b.shape(value) != shape for value in inputs(residual)):
        return None
    if b.dtype(scale) != b.dtype(total):
        return None
    left, right = inputs(residual)
    x, skip, bias = next(
        ((found[0], other, found[1]) for one, other in sides(residual) if (found := _biased(b, one, shape[2:]))),
        (left, right, None),
    )
    beta = [shift[0] if shift else None] if node.op_type == "LayerNormalization" else []
    fuse = getattr(b.domain("com.microsoft"), name)
    epsilon = b.attribute(node, "epsilon")
    if b.is_exclusive(total):
        return fuse(x, skip, scale, *beta, bias, epsilon=epsilon)  # type: ignore[no-any-return]
    normalized, mean, deviation, summed = fuse(x, skip, scale, *beta, bias, epsilon=epsilon, outputs=4)
    mean.name = deviation.name = ""
    return {node.outputs[0]: normalized, total: summed}


def _biased(b: Builder, value: ir.Value, width: tuple[object, ...]) -> tuple[ir.Value, ir.Value] | None:
    node = b.sole_producer(value, "Add")
    if node:
        for source, bias in sides(node):
            if b.tensor(bias) is not None and b.shape(bias) == width and b.shape(source) == b.shape(value):
                return source, bias
    return None


@rule("LayerNormalization", "ReduceMean", late=True)
def shield_residual(b: Builder, node: ir.Node) -> Replacement:
    """A residual Add that only a layer norm reads, fused or not, is a Sum where the target asks, and otherwise an Add.

    onnxruntime would fuse an Add and the norm as it loads the model, into a kernel that is slower than they are.
    """
    total = first(node)
    is_wanted = b.wants("unfused_residuals")
    residual = b.producer(total, "Add" if is_wanted else "Sum")
    shape = b.shape(total)
    if residual is None or not shape or len(shape) != 3 or b.dtype(total) != ir.DataType.FLOAT:
        return None
    if [b.shape(term) for term in inputs(residual)] != [shape, shape] and b.opset < 8:  # when Sum did not broadcast
        return None
    if [b.rank(term) for term in inputs(residual)] != [3, 3] or not _is_for_one_norm(b, total, node):
        return None
    return {total: (b.Sum if is_wanted else b.Add)(*residual.inputs)}


def _is_for_one_norm(b: Builder, total: ir.Value, node: ir.Node) -> bool:
    if node.op_type == "LayerNormalization":
        return b.is_exclusive(total)
    centring = b.sole_reader(node.outputs[0], "Sub")
    return centring is not None and first(centring) is total and b.use_count(total) == 2


@rule("Gelu", late=True)
@regroups
def use_runtime_gelu(b: Builder, node: ir.Node) -> Replacement:
    """Gelu becomes onnxruntime's own, with the bias before it."""
    x = first(node)
    is_tanh = b.attribute(node, "approximate") == "tanh"
    runtime = b.domain("com.microsoft")
    if not (shape := b.shape(x)) or not b.runs("com.microsoft::FastGelu", b.dtype(x)):
        return None
    operands = _biased(b, x, shape[-1:]) or (x,)
    fuse = runtime.FastGelu if is_tanh else runtime.BiasGelu if len(operands) == 2 else runtime.Gelu
    return fuse(*operands)


@rule("MatMul", late=True)
def pack_projections(b: Builder, node: ir.Node) -> Replacement:
    """Products of one tensor with several weights, such as Q, K and V, become one product and a Split."""
    x = first(node)
    if not b.wants("packed_projections") or not 1 < b.use_count(x) <= 2 * _MOST_PROJECTIONS:
        return None
    products = [
        reader for reader in b.readers(x, "MatMul") if reader.inputs[0] is x and _is_own_matrix(b, reader.inputs[1])
    ]
    if not 1 < len(products) <= _MOST_PROJECTIONS or node not in products:
        return None
    if any(b.is_mirrored(inputs(product)[1]) for product in products):
        sources = [{first(reader) for reader in b.all_readers(inputs(product)[1])} for product in products]
        if any(each != sources[0] for each in sources):
            return None
    if not b.in_main_graph:  # as in the other branch, which may have been packed already
        products.sort(key=lambda product: inputs(product)[1].name or "")
    weights = [tensor for product in products if (tensor := b.tensor(product.inputs[1])) is not None]
    depths, widths = zip(*map(tensors.shape_of, weights), strict=True)
    if len(set(depths)) > 1:
        return None
    joined = tensors.derived(
        lambda *arrays: np.concatenate(arrays, 1), weights, weights[0].dtype, (depths[0], sum(widths))
    )
    results = [product.outputs[0] for product in products]
    biases = [_bias_after(b, value, width) for value, width in zip(results, widths, strict=True)]
    packed = b.MatMul(x, b.constant(joined))
    if any(biases):
        parts = [np.zeros(width) if bias is None else bias[1] for bias, width in zip(biases, widths, strict=True)]
        packed = b.Add(packed, b.constant(np.concatenate(parts), joined.dtype))
        results = [value if bias is None else bias[0] for value, bias in zip(results, biases, strict=True)]
    return dict(zip(results, split(b, packed, (b.rank(x) or 0) - 1, list(widths)), strict=True))


def _is_own_matrix(b: Builder, weight: ir.Value | None) -> bool:
    is_matrix = weight is not None and b.tensor(weight) is not None and b.rank(weight) == 2
    return is_matrix and weight is not None and (b.is_exclusive(weight) or b.is_mirrored(weight))


def _bias_after(b: Builder, value: ir.Value, width: int) -> tuple[ir.Value, tensors.Array] | None:
    node = b.sole_reader(value, "Add")
    if node:
        for source, bias in sides(node):
            if node and source is value and b.shape(bias) == (width,) and (array := b.array(bias)) is not None:
                return node.outputs[0], array
    return None
