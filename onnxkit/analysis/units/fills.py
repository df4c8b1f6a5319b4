"""Finds the channels that hold one known number whatever the inputs are, because their weights are zero."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.analysis.runtime_folding import by_runtime
from onnxkit.analysis.units.trace import ChannelTrace, Computation
from onnxkit.analysis.weights import Weight
from onnxkit.graph import tensors, traits, walk
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder, Rewriter

_ELEMENTWISE = {*traits.UNARY_OPS, *traits.BROADCAST_OPS, "Clip", "PRelu", "BatchNormalization"}
_ELEMENTWISE |= {f"com.microsoft::{name}" for name in ("Gelu", "FastGelu", "BiasGelu", "QuickGelu")}
_KEEP_ANY = {"Identity", "Transpose", "Expand", "Tile", "Slice", "Split", "Gather", "ReduceMean", "ReduceMax"}
_KEEP_ANY |= {"ReduceMin", "MaxPool", "GlobalMaxPool", "GlobalAveragePool"}
_KEEP_ZERO = {"AveragePool", "ReduceSum", "RotaryEmbedding", "com.microsoft::RotaryEmbedding"}
_ZERO_IF_ANY_IS = {"Mul", "MatMul", "Einsum"}
_FURTHER_VALUES = {
    "Attention": (5,),
    "com.microsoft::MultiHeadAttention": (3, 7),
    "com.microsoft::GroupQueryAttention": (4,),
}
"""The inputs of an attention op that add to the values which it averages: a bias, and a cache."""
_CROPS = "tf_crop_and_resize"
_UNKNOWN = np.array(np.nan)


def constant_channels(rewriter: Rewriter, trace: ChannelTrace, all_zero: Mapping[Weight, Array]) -> Array:
    """For each channel id its number, or NaN. `all_zero` marks the output channels whose weights are all zero."""
    fills = np.full(trace.ids.count, np.nan)
    for weight, is_zero in all_zero.items():
        biases = [_bias(rewriter.at(layer.node), layer.bias) * layer.setting("beta", 1) for layer in weight.layers]
        if all(bias.size in (1, len(is_zero)) and np.array_equal(bias, biases[0]) for bias in biases):
            fills[trace.written[weight]] = np.where(is_zero, biases[0], np.nan)
    for computation in trace.computations:
        fills[computation.result] = _computed(rewriter.at(computation.node), computation, fills)
    return np.where(np.isfinite(fills), fills, np.nan)


def _bias(b: Builder, value: ir.Value | None) -> Array:
    if value is None:
        return np.zeros(1)
    array = b.array(value)
    return np.full(1, np.nan) if array is None or array.size not in (1, *array.shape[-1:]) else array.ravel()


def _computed(b: Builder, computation: Computation, fills: Array) -> Array:
    """The number of each of the result's ids, or NaN."""
    node, shape = computation.node, computation.result.shape
    op = walk.op_name(node)
    known = {position: _shared_number(fills[ids]) for position, ids in computation.operands.items()}
    data = known.get(0, _UNKNOWN)
    if op in _KEEP_ANY or (op == "Resize" and b.attribute(node, "coordinate_transformation_mode") != _CROPS):
        return data
    if op in _KEEP_ZERO or (op == "Pad" and _pads_with_zeros(b, node)):
        return np.where(data == 0, 0, np.nan)
    if op in _FURTHER_VALUES and not _has_further_values(node):
        return np.where(known.get(2, _UNKNOWN) == 0, 0, np.nan)
    if op == "Conv" and len(shape) == 2:  # the ids vary with its groups, and not with its batch
        return _convolved(b, node, data == 0, shape)
    if op == "MatMul" and _is_an_average(b, first(node)):
        return known.get(1, _UNKNOWN)

    result = _UNKNOWN
    if op in _ELEMENTWISE:
        for position, value in enumerate(node.inputs):
            if (tensor := b.tensor(value)) is not None and tensor.size <= computation.result.size:
                known[position] = tensor.numpy()
        if all(position in known for position, value in enumerate(node.inputs) if value is not None):
            result = _run(b, node, [known[position] for position in sorted(known)], shape)
    if op in _ZERO_IF_ANY_IS:
        for operand in known.values():
            if _broadcasts_to(operand, shape):
                result = np.where(operand == 0, 0, result)
    return result


def _has_further_values(attention: ir.Node) -> bool:
    positions = _FURTHER_VALUES[walk.op_name(attention)]
    return any(value is not None for position, value in enumerate(attention.inputs) if position in positions)


def _shared_number(fills: Array) -> Array:
    """The number that all elements along the last axis have, or NaN."""
    return np.where((fills == fills[..., :1]).all(-1), fills[..., 0], np.nan)


def _broadcasts_to(array: Array, shape: tuple[int, ...]) -> bool:
    return all(size in (1, full) for size, full in zip(array.shape[::-1], shape[::-1], strict=False))


def _pads_with_zeros(b: Builder, pad: ir.Node) -> bool:
    value = b.input(pad, "constant_value")
    return bool((b.attribute(pad, "value", 0) if value is None else b.scalar(value)) == 0)


def _is_an_average(b: Builder, factors: ir.Value) -> bool:
    softmax, rank = b.producer(factors, "Softmax"), b.rank(factors)
    return softmax is not None and axis_of(b, softmax, rank) == (rank or 0) - 1


def _convolved(b: Builder, conv: ir.Node, reads_zeros: Array, shape: tuple[int, ...]) -> Array:
    """A channel of a grouped convolution is its bias, if its input or its weights are zero."""
    weights, bias = b.array(conv.inputs[1]), _bias(b, next(iter(conv.inputs[2:]), None))
    has_zero_weights = weights is not None and ~weights.reshape(*shape, -1).any(-1)
    return np.where(reads_zeros | has_zero_weights, bias.reshape(shape) if bias.size > 1 else bias, np.nan)


def _run(b: Builder, node: ir.Node, operands: list[Array], shape: tuple[int, ...]) -> Array:
    """The node's result on these numbers. It is NaN wherever an operand is."""
    broadcast = operands[:1] if node.op_type == "BatchNormalization" else operands
    types = [dtype for value in inputs(node) if (dtype := b.dtype(value)) is not None]
    if len(types) < len(operands) or not all(_broadcasts_to(operand, shape) for operand in broadcast):
        return _UNKNOWN
    is_unknown = np.any([np.broadcast_to(np.isnan(operand), shape) for operand in broadcast], 0)
    if is_unknown.all():
        return _UNKNOWN
    given = [
        tensors.from_array(np.where(np.isnan(operand), 0, operand).astype(dtype.numpy()))
        for operand, dtype in zip(operands, types, strict=True)
    ]
    results = by_runtime(b, node, given, [list(shape)])
    return _UNKNOWN if results is None else np.where(is_unknown, np.nan, results[0].numpy())
