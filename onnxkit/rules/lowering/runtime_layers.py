"""The norms, activations and fused layers that onnxruntime's optimisers write."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering import heads
from onnxkit.rules.lowering.activations import gelu_formula
from onnxkit.rules.lowering.numbers import cast, widened
from onnxkit.rules.lowering.reductions import root_of_squares
from onnxkit.rules.lowering.signatures import checked_inputs, plus, require, used_results
from onnxkit.rules.lowering.sizes import fixed_size, known_shape, known_type, reshaped, size_of, sizes_of

CONV_ATTRIBUTES = "auto_pad dilations group kernel_shape pads strides"
_EPSILON = 1e-12
_ACTIVATION_PARAMETERS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "HardSwish", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def settings(b: Builder, node: ir.Node, names: str) -> dict[str, Any]:
    """Those of these attributes that the node spells out."""
    return {name: given for name, given in b.attributes(node).items() if name in names.split()}


def channels_first(b: Builder, x: ir.Value) -> ir.Value:
    last = len(known_shape(b, x)) - 1
    return b.Transpose(x, perm=[0, last, *range(1, last)])


def channels_last(b: Builder, x: ir.Value) -> ir.Value:
    return b.Transpose(x, perm=[0, *range(2, len(known_shape(b, x))), 1])


def normalized(
    b: Builder, op: str, x: ir.Value, scale: ir.Value, bias: ir.Value | None, epsilon: float, axis: int = -1
) -> ir.Value:
    """LayerNormalization or RMSNormalization, or its formula where the opset or the target lacks it."""
    if b.runs(op, b.dtype(x)) and b.dtype(x) == b.dtype(scale):
        result: ir.Value = getattr(b, op)(x, scale, bias, axis=axis, epsilon=epsilon)
        return result
    rank, x = len(known_shape(b, x)), widened(b, x)
    axes = list(range(axis % rank, rank))
    centred = b.Sub(x, b.ReduceMean(x, axes=axes)) if op == "LayerNormalization" else x
    standard = b.Div(centred, root_of_squares(b, "ReduceMean", centred, axes, epsilon))
    return plus(b, b.Mul(cast(b, standard, known_type(b, scale)), scale), bias)


@lowering("SimplifiedLayerNormalization")
def lower_simplified_norm(b: Builder, node: ir.Node) -> Replacement:
    """SimplifiedLayerNormalization is RMSNormalization."""
    x, scale = checked_inputs(node, 2, "axis epsilon stash_type", required=2)
    epsilon, axis = b.attribute(node, "epsilon", 1e-5), b.attribute(node, "axis", -1)
    return normalized(b, "RMSNormalization", x, scale, None, epsilon, axis)


@lowering("com.microsoft::LayerNormalization")
def lower_early_layer_norm(b: Builder, node: ir.Node) -> Replacement:
    """The LayerNormalization that onnxruntime writes before opset 17 is its formula."""
    x, scale, bias = checked_inputs(node, 3, "axis epsilon stash_type", required=2)
    epsilon, axis = b.attribute(node, "epsilon", 1e-5), b.attribute(node, "axis", -1)
    return normalized(b, "LayerNormalization", x, scale, bias, epsilon, axis)


@lowering("com.microsoft::SkipLayerNormalization", "com.microsoft::SkipSimplifiedLayerNormalization")
def lower_skip_norm(b: Builder, node: ir.Node) -> Replacement:
    """A skip-norm is the sum of its input, its bias and its skip, and the norm of that. No statistic may be read."""
    is_simplified = "Simplified" in node.op_type
    x, skip, scale, *shift, bias = checked_inputs(node, 4 if is_simplified else 5, "epsilon", required=3)
    total, op = b.Add(plus(b, x, bias), skip), "RMSNormalization" if is_simplified else "LayerNormalization"
    result = normalized(b, op, total, scale, shift[0] if shift else None, b.attribute(node, "epsilon", _EPSILON))
    return used_results(b, node, result, None, None, total)


@lowering("com.microsoft::EmbedLayerNormalization")
def lower_embedding_norm(b: Builder, node: ir.Node) -> Replacement:
    """EmbedLayerNormalization is the norm of a sum of embeddings, and the count of each sequence's tokens."""
    given = checked_inputs(node, 9, "epsilon mask_index_type", required=1)
    tokens, segments, token_table, position_table, segment_table, scale, shift, mask, positions = given
    require(None not in (token_table, position_table, scale), "it lacks an input that it needs")
    positions = heads.places(b, size_of(b, tokens, 1)) if positions is None else positions
    total = b.Add(b.Gather(token_table, tokens), b.Gather(position_table, positions))
    if segments is not None and segment_table is not None:
        total = b.Add(total, b.Gather(segment_table, segments))

    def counts() -> ir.Value:
        is_token = b.Mul(tokens, 0) if mask is None else cast(b, b.Equal(mask, 1), ir.DataType.INT32)
        return b.ReduceSum(is_token, axes=[1], keepdims=0)

    result = normalized(b, "LayerNormalization", total, scale, shift, b.attribute(node, "epsilon", _EPSILON))
    return used_results(b, node, result, counts, total)


@lowering("com.microsoft::GroupNorm", "com.microsoft::SkipGroupNorm")
def lower_runtime_group_norm(b: Builder, node: ir.Node) -> Replacement:
    """GroupNorm is InstanceNormalization of each group, a scale and a shift, and perhaps a SiLU. A skip comes first."""
    total, scale, shift, skip, bias = checked_inputs(node, 5, "activation channels_last epsilon groups", required=3)
    is_last, groups, dtype = b.attribute(node, "channels_last", 1), b.attribute(node, "groups"), known_type(b, total)
    require(b.rank(total) == 4 and groups and (is_last or skip is None), "its layout is not one that a kernel has")
    if skip is not None:
        total = b.Add(plus(b, total, bias), b.Unsqueeze(skip, axes=[1, 2]) if b.rank(skip) == 2 else skip)
    x = channels_first(b, total) if is_last else total
    ones, zeros = b.constant(np.ones(groups), dtype), b.constant(np.zeros(groups), dtype)
    grouped = reshaped(b, x, size_of(b, x, 0), groups, -1)
    standard = b.InstanceNormalization(grouped, ones, zeros, epsilon=b.attribute(node, "epsilon", 1e-5))
    scale, shift = (reshaped(b, cast(b, vector, dtype), -1, 1, 1) for vector in (scale, shift))
    result = b.Add(b.Mul(reshaped(b, standard, *sizes_of(b, x)), scale), shift)
    if b.attribute(node, "activation"):
        result = b.Mul(result, b.Sigmoid(result))
    return used_results(b, node, channels_last(b, result) if is_last else result, total)


def _gelu(b: Builder, x: ir.Value, approximate: str = "none") -> ir.Value:
    return b.Gelu(x, approximate=approximate) if b.runs("Gelu", b.dtype(x)) else gelu_formula(b, x, approximate)


@lowering("com.microsoft::Gelu", "com.microsoft::BiasGelu", "com.microsoft::FastGelu")
def lower_runtime_gelu(b: Builder, node: ir.Node) -> Replacement:
    """onnxruntime's Gelus are the standard one after a bias. FastGelu is the approximation with Tanh."""
    x, bias = checked_inputs(node, 2, required=1)
    return _gelu(b, plus(b, x, bias), "tanh" if node.op_type == "FastGelu" else "none")


@lowering("com.microsoft::GemmFastGelu")
def lower_product_gelu(b: Builder, node: ir.Node) -> Replacement:
    """GemmFastGelu is a MatMul, a bias and the Gelu with Tanh."""
    x, weight, bias = checked_inputs(node, 3, required=2)
    return _gelu(b, plus(b, b.MatMul(x, weight), bias), "tanh")


@lowering("com.microsoft::QuickGelu")
def lower_quick_gelu(b: Builder, node: ir.Node) -> Replacement:
    """QuickGelu is x Sigmoid(alpha x)."""
    (x,) = checked_inputs(node, 1, "alpha", required=1)
    return b.Mul(x, b.Sigmoid(b.Mul(x, b.attribute(node, "alpha", 1.702))))


@lowering("com.microsoft::BiasSplitGelu")
def lower_split_gelu(b: Builder, node: ir.Node) -> Replacement:
    """BiasSplitGelu adds a bias, and multiplies the first half of the channels by the Gelu of the second."""
    x, bias = checked_inputs(node, 2, required=2)
    total, width = b.Add(x, bias), fixed_size(b, bias, 0)
    return b.Mul(heads.part(b, total, -1, 0, width // 2), _gelu(b, heads.part(b, total, -1, width // 2, width)))


@lowering("com.microsoft::BiasAdd")
def lower_bias_add(b: Builder, node: ir.Node) -> Replacement:
    """BiasAdd is the sum of its input, its bias and its skip."""
    x, bias, skip = checked_inputs(node, 3, required=3)
    return b.Add(b.Add(x, bias), skip)


@lowering("com.microsoft::NhwcConv")
def lower_channels_last_conv(b: Builder, node: ir.Node) -> Replacement:
    """NhwcConv is a Conv between Transposes. Its weight has the channels last too."""
    x, weight, bias = checked_inputs(node, 3, CONV_ATTRIBUTES, required=2)
    return channels_last(b, b.Conv(channels_first(b, x), channels_first(b, weight), bias, **b.attributes(node)))


def _activation(b: Builder, node: ir.Node) -> tuple[str | None, tuple[str, ...]]:
    """The fused activation, if any, and the names of its parameters."""
    name = b.attribute(node, "activation") or None
    require(name is None or name in _ACTIVATION_PARAMETERS, f"its activation {name} is unknown")
    return name, _ACTIVATION_PARAMETERS.get(name or "", ())


@lowering("com.microsoft::FusedConv")
def lower_fused_conv(b: Builder, node: ir.Node) -> Replacement:
    """FusedConv is a Conv, a sum with its fourth input, and an activation."""
    x, weight, bias, skip = checked_inputs(node, 4, f"{CONV_ATTRIBUTES} activation activation_params", required=2)
    result = plus(b, b.Conv(x, weight, bias, **settings(b, node, CONV_ATTRIBUTES)), skip)
    name, parameters = _activation(b, node)
    numbers = b.attribute(node, "activation_params", ())
    return result if name is None else getattr(b, name)(result, **dict(zip(parameters, numbers, strict=False)))


@lowering("com.microsoft::FusedGemm")
def lower_fused_gemm(b: Builder, node: ir.Node) -> Replacement:
    """FusedGemm is a Gemm and an activation."""
    own = "alpha beta transA transB"
    operands = checked_inputs(
        node, 3, f"{own} activation activation_alpha activation_beta activation_gamma", required=2
    )
    result = b.Gemm(*operands, **settings(b, node, own))
    name, parameters = _activation(b, node)
    numbers = {parameter: b.attribute(node, f"activation_{parameter}") for parameter in parameters}
    activated: ir.Value = result if name is None else getattr(b, name)(result, **numbers)
    return activated


@lowering("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def lower_fused_matmul(b: Builder, node: ir.Node) -> Replacement:
    """FusedMatMul is a MatMul of transposed operands. A factor below 1 comes first, so that nothing overflows."""
    operands = checked_inputs(node, 2, "alpha transA transB transBatchA transBatchB", required=2)
    left, right = (_transposed(b, node, operand, side) for operand, side in zip(operands, "AB", strict=True))
    if (alpha := b.attribute(node, "alpha", 1.0)) == 1:
        return b.MatMul(left, right)
    return b.MatMul(b.Mul(left, alpha), right) if abs(alpha) < 1 else b.Mul(b.MatMul(left, right), alpha)


def _transposed(b: Builder, node: ir.Node, x: ir.Value, side: str) -> ir.Value:
    moves_rows, swaps = b.attribute(node, f"transBatch{side}"), b.attribute(node, f"trans{side}")
    if not (moves_rows or swaps) or (rank := len(known_shape(b, x))) < 2:
        return x
    *batch, rows, columns = [*range(1, rank - 1), 0, rank - 1] if moves_rows else range(rank)
    return b.Transpose(x, perm=[*batch, columns, rows] if swaps else [*batch, rows, columns])
