"""Finds the channels that hold one known number whatever the inputs are, because their weights are zero."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.analysis.runtime_folding import by_runtime
from onnxkit.analysis.units.trace import Step, Trace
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


def fills_of(rewriter: Rewriter, trace: Trace, silent: Mapping[Weight, Array]) -> Array:
    """For each atom its number, or NaN. `silent` marks the output channels whose weights are all zero."""
    fills = np.full(trace.atoms.count, np.nan)
    for weight, is_silent in silent.items():
        biases = [_bias(rewriter.at(it.node), it.bias) * it.setting("beta", 1) for it in weight.layers]
        if all(it.size in (1, len(is_silent)) and np.array_equal(it, biases[0]) for it in biases):
            fills[trace.written[weight]] = np.where(is_silent, biases[0], np.nan)
    for step in trace.steps:
        fills[step.result] = _computed(rewriter.at(step.node), step, fills)
    return np.where(np.isfinite(fills), fills, np.nan)


def _bias(b: Builder, value: ir.Value | None) -> Array:
    if value is None:
        return np.zeros(1)
    array = b.array(value)
    return np.full(1, np.nan) if array is None or array.size not in (1, *array.shape[-1:]) else array.ravel()


def _computed(b: Builder, step: Step, fills: Array) -> Array | float:
    node, op, shape = step.node, walk.op_name(step.node), step.result.shape
    known = {at: _common(fills[labels]) for at, labels in step.operands.items()}
    for at, value in enumerate(node.inputs if op in _ELEMENTWISE else ()):
        if (tensor := b.tensor(value)) is not None and tensor.size <= step.result.size:
            known[at] = tensor.numpy()
    own, found = known.get(0, np.array(np.nan)), np.array(np.nan)
    if op in _KEEP_ANY or (op == "Resize" and b.attribute(node, "coordinate_transformation_mode") != _CROPS):
        return own
    if op in _KEEP_ZERO or (op == "Pad" and _pads_with_zeros(b, node)):
        return np.where(own == 0, 0, np.nan)
    if op in _FURTHER_VALUES and not any(node.inputs[at] for at in _FURTHER_VALUES[op] if at < len(node.inputs)):
        return np.where(known.get(2, np.nan) == 0, 0, np.nan)
    if op == "Conv" and len(shape) == 2:  # its groups, and not its batch
        return _convolved(b, node, own == 0, shape)
    if op == "MatMul" and _is_an_average(b, first(node)):
        return known.get(1, np.nan)
    if op in _ELEMENTWISE and all(at in known for at, it in enumerate(node.inputs) if it is not None):
        found = _run(b, node, [known[at] for at in sorted(known)], shape)
    for it in known.values() if op in _ZERO_IF_ANY_IS else ():
        found = np.where(it == 0, 0, found) if _fits(it, shape) else found
    return found


def _common(fills: Array) -> Array:
    return np.where((fills == fills[..., :1]).all(-1), fills[..., 0], np.nan)


def _fits(array: Array, shape: tuple[int, ...]) -> bool:
    return all(size in (1, full) for size, full in zip(array.shape[::-1], shape[::-1], strict=False))


def _pads_with_zeros(b: Builder, pad: ir.Node) -> bool:
    value = b.input(pad, "constant_value")
    return bool((b.attribute(pad, "value", 0) if value is None else b.scalar(value)) == 0)


def _is_an_average(b: Builder, factors: ir.Value) -> bool:
    softmax, rank = b.producer(factors, "Softmax"), b.rank(factors)
    return softmax is not None and axis_of(b, softmax, rank) == (rank or 0) - 1


def _convolved(b: Builder, conv: ir.Node, reads_zeros: Array, shape: tuple[int, ...]) -> Array:
    weights, bias = b.array(conv.inputs[1]), _bias(b, next(iter(conv.inputs[2:]), None))
    is_silent = weights is not None and ~weights.reshape(*shape, -1).any(-1)
    return np.where(reads_zeros | is_silent, bias.reshape(shape) if bias.size > 1 else bias, np.nan)


def _run(b: Builder, node: ir.Node, operands: list[Array], shape: tuple[int, ...]) -> Array:
    shaped = operands[:1] if node.op_type == "BatchNormalization" else operands
    types = [dtype for it in inputs(node) if (dtype := b.dtype(it)) is not None]
    if len(types) < len(operands) or not all(_fits(it, shape) for it in shaped):
        return np.array(np.nan)
    is_unknown = np.any([np.broadcast_to(np.isnan(it), shape) for it in shaped], 0)
    given = [
        tensors.from_array(np.where(np.isnan(it), 0, it).astype(to.numpy()))
        for it, to in zip(operands, types, strict=True)
    ]
    found = None if is_unknown.all() else by_runtime(b, node, given, [[*shape]])
    return np.array(np.nan) if found is None else np.where(is_unknown, np.nan, found[0].numpy())
