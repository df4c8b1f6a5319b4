"""The axes along which slices can be taken out of a node's operands and results alike."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxkit.analysis.lanes import Lane, lanes
from onnxkit.graph import walk
from onnxkit.rewrite import Builder

POOLS = ("MaxPool", "AveragePool", "LpPool", "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
_BY_CHANNEL = (*POOLS, "BatchNormalization", "InstanceNormalization")
"""Their further operands have a number for each channel."""
_WITH_BROADCAST_PARAMETERS = (
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
    *("com.microsoft::BiasGelu", "com.microsoft::FastGelu"),
)
_WITH_OTHER_SHAPED_OPERANDS = (
    *("QuantizeLinear", "DequantizeLinear", "MatMulInteger", "QLinearMatMul", "com.microsoft::GatherBlockQuantized"),
    *("RNN", "GRU", "LSTM"),
)


def channel_lanes(b: Builder, node: ir.Node) -> list[Lane]:
    """Unlike in `lanes`, every operand that has the axis is listed."""
    op, rest = walk.op_name(node), range(1, len(node.inputs))
    if op in _WITH_OTHER_SHAPED_OPERANDS or not (node.domain or b.schema(node) or op in _WITH_BROADCAST_PARAMETERS):
        return []
    if op in _BY_CHANNEL:
        return [Lane({0: 1, **dict.fromkeys(rest, 0)}, 1)] * (len(node.outputs) == 1)
    found, rank = lanes(b, node, b.shape), b.rank(node.outputs[0]) or 0
    if op in _WITH_BROADCAST_PARAMETERS:
        return [replace(it, axes={**it.axes, **dict.fromkeys(rest, it.axes[0] - rank)}) for it in found]
    return found
