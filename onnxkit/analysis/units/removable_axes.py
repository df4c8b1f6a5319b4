"""The axes along which slices can be taken out of a node's operands and results alike."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxkit.analysis.lanes import Lane, lanes
from onnxkit.graph import traits, walk
from onnxkit.rewrite import Builder

_BY_CHANNEL = traits.POOL_OPS | {"BatchNormalization", "InstanceNormalization"}
"""Ops whose further operands have a number for each channel."""
_WITH_BROADCAST_PARAMETERS = traits.LAST_AXES_NORM_OPS | {
    "SimplifiedLayerNormalization",
    "com.microsoft::BiasGelu",
    "com.microsoft::FastGelu",
}
_WITH_OTHER_SHAPED_OPERANDS = traits.RECURRENT_OPS | {
    "QuantizeLinear",
    "DequantizeLinear",
    "MatMulInteger",
    "QLinearMatMul",
    "com.microsoft::GatherBlockQuantized",
}


def removable_axes(b: Builder, node: ir.Node) -> list[Lane]:
    """The node's independent axes, each with every operand that has it."""
    op, parameters = walk.op_name(node), range(1, len(node.inputs))
    is_known = node.domain or b.schema(node) or op in _WITH_BROADCAST_PARAMETERS
    if not is_known or op in _WITH_OTHER_SHAPED_OPERANDS:
        return []
    if op in _BY_CHANNEL:
        return [Lane({0: 1, **dict.fromkeys(parameters, 0)}, 1)] if len(node.outputs) == 1 else []
    found = lanes(b, node, b.shape)
    if op not in _WITH_BROADCAST_PARAMETERS:
        return found
    rank = b.rank(node.outputs[0]) or 0
    return [replace(axis, axes={**axis.axes, **dict.fromkeys(parameters, axis.axes[0] - rank)}) for axis in found]
