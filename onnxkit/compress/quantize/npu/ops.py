"""The ops that integer accelerators run, by the op builders of onnxruntime's QNN provider, and what bounds them."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Builder

Span = tuple[float, float]

EVERYTHING: Span = (-math.inf, math.inf)
_MOVERS = (
    "Concat DepthToSpace Expand Flatten Gather GatherElements GatherND GlobalMaxPool Identity MaxPool Pad ReduceMax "
    "ReduceMin Reshape Resize Slice SpaceToDepth Split Squeeze Tile TopK Transpose Unsqueeze Relu Clip"
)
MOVERS = frozenset(_MOVERS.split())
"""Ops whose results lie within the range of their data, so both sides have one scale."""
NORMS = ("LayerNormalization", "RMSNormalization", "InstanceNormalization", "BatchNormalization")
WITH_BIAS = ("Conv", "ConvTranspose", "Gemm", *NORMS)
_ARITHMETIC = (
    "Abs Add ArgMax ArgMin Asin Atan AveragePool Ceil Cos CumSum Div Einsum Elu Equal Exp Floor Gelu GlobalAveragePool "
    "Greater GreaterOrEqual GridSample HardSigmoid HardSwish LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization "
    "LRN MatMul Max Mean Min Mul Neg Pow PRelu Reciprocal ReduceL2 ReduceMean ReduceProd ReduceSum Round "
    "ScatterElements ScatterND Sigmoid Sign Sin Softmax Sqrt Sub Sum Tanh Where"
)
INTEGER_OPS = MOVERS | {*WITH_BIAS, *_ARITHMETIC.split()}
RESULT_SPANS: dict[str, Span] = {"Sigmoid": (0, 1), "HardSigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1)}
"""These ops get their whole range, whatever part of it calibration saw."""
_TELLING_SPANS: dict[str, Span] = {"Sigmoid": (-12, 12), "Tanh": (-6, 6), "HardSwish": (-3, math.inf)}


def data_positions(b: Builder, node: ir.Node) -> list[int]:
    """The positions of the floats that the node computes with. Others, such as a Resize's scales, are settings."""
    operands = node.inputs
    if node.op_type in MOVERS - {"Concat"}:
        operands = operands[:1]
    elif node.op_type in NORMS:
        operands = operands[:3]
    return [position for position, value in enumerate(operands) if value and b.dtype(value) == ir.DataType.FLOAT]


def only_moves(b: Builder, node: ir.Node) -> bool:
    if node.op_type == "Pad":
        return (value := b.input(node, "constant_value")) is None or b.scalar(value) == 0
    if node.op_type == "Resize":
        return bool(b.attribute(node, "mode") != "cubic" and not b.attribute(node, "extrapolation_value"))
    if node.op_type == "Clip":
        return (bounds := bounds_of(b, node)) is not None and bounds[0] <= 0 <= bounds[1]
    return node.op_type in MOVERS


def bounds_of(b: Builder, node: ir.Node) -> Span | None:
    """The span to which a Relu or a Clip confines its input."""
    if node.op_type != "Clip":
        return (0, math.inf) if node.op_type == "Relu" else None
    least, most = b.input(node, "min"), b.input(node, "max")
    low = -math.inf if least is None else b.scalar(least)
    high = math.inf if most is None else b.scalar(most)
    return None if low is None or high is None else (float(low), float(high))


def telling_span(b: Builder, node: ir.Node) -> Span:
    """The span outside which the node's result no longer depends on its input."""
    if node.op_type == "HardSigmoid" and (alpha := b.attribute(node, "alpha")) > 0:
        return -b.attribute(node, "beta") / alpha, (1 - b.attribute(node, "beta")) / alpha
    return bounds_of(b, node) or _TELLING_SPANS.get(node.op_type, EVERYTHING)


def overlap(one: Span, other: Span) -> Span:
    return max(one[0], other[0]), min(one[1], other[1])


def span_of(array: Array) -> Span:
    """The span of the array's finite numbers and 0."""
    finite = np.isfinite(array)
    return float(array.min(initial=0, where=finite)), float(array.max(initial=0, where=finite))
