"""Proves that a subgraph runs whatever it is given, so that it may be run where its results are not wanted."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first
from onnxkit.graph import traits, walk
from onnxkit.rewrite import Builder
from onnxkit.shapes import dims

_SAFE_ON_FITTING_SHAPES = (
    (traits.ELEMENTWISE_OPS | traits.VIEW_OPS | traits.SIZE_OPS | traits.REDUCE_OPS | traits.SOFTMAX_OPS)
    - {"Reshape", "Div", "Mod"}
) | {"Constant", "Identity", "CastLike", "Concat", "MatMul"}
"""Shape inference notes all that these need."""
_SAFE_ON_FIXED_SHAPES = (traits.LAYER_OPS | traits.NORM_OPS | traits.POOL_OPS) | {
    *("ArgMax", "ArgMin", "ConstantOfShape", "Expand", "Reshape", "Split", "Tile", "Trilu"),
    *("QuantizeLinear", "DequantizeLinear"),
}


def never_fails(b: Builder, body: ir.Graph) -> bool:
    """Whether no size and no element can make a node of the body fail. Random and unknown ops count as failing."""
    return all(_is_safe(b, node) for node in walk.nodes(body))


def _is_safe(b: Builder, node: ir.Node) -> bool:
    if b.schema(node) is None:
        return False
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name != ""]
    if any(b.shape(value) is None or b.dtype(value) == ir.DataType.STRING for value in values) or b.may_misfit(node):
        return False
    op = node.op_type
    if op in ("Div", "Mod"):
        dtype, divisor = b.dtype(node.outputs[0]), b.array(node.inputs[1])
        return (dtype is not None and dtype.is_floating_point()) or (divisor is not None and bool((divisor > 0).all()))
    if op == "Gather":
        return _gathers_within_bounds(b, node)
    if op == "Pad":
        return _pads_within_bounds(b, node)
    if op == "Slice":
        return all(value is None or b.tensor(value) is not None for value in node.inputs[3:])
    if op in ("Conv", "Gemm", "Split"):
        return all(value is None or b.tensor(value) is not None for value in node.inputs[1:]) or _is_fixed(b, values)
    if b.input(node, "sequence_lens") is not None:
        return False
    return op in _SAFE_ON_FITTING_SHAPES or op == "If" or (op in _SAFE_ON_FIXED_SHAPES and _is_fixed(b, values))


def _is_fixed(b: Builder, values: list[ir.Value]) -> bool:
    return all(dims.static(b.shape(value)) is not None for value in values)


def _gathers_within_bounds(b: Builder, node: ir.Node) -> bool:
    shape, indices = b.shape(first(node)), b.array(node.inputs[1])
    if not shape or indices is None or (axis := axis_of(b, node, len(shape))) is None:
        return False
    return dims.at_least(shape[axis], max(int(indices.max(initial=-1)) + 1, -int(indices.min(initial=0))))


def _pads_within_bounds(b: Builder, node: ir.Node) -> bool:
    """A reflection needs more elements than it adds, and the other modes that copy need one."""
    shape, pads = b.shape(first(node)) or (), dims.static(b.sizes(node, "pads"))
    axes, mode = b.axes(node, len(shape), range(len(shape))), b.attribute(node, "mode")
    if pads is None or axes is None or len(pads) != 2 * len(axes) or min(pads, default=0) < 0:
        return False
    padded = [(shape[axis], pad) for axis, pad in zip(axes * 2, pads, strict=True) if pad and mode != "constant"]
    return all(dims.at_least(size, pad + 1 if mode == "reflect" else 1) for size, pad in padded)
