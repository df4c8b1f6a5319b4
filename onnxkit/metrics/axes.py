"""Finds the axis of an output that counts its classes, and the one along which TopK has ranked it."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxkit.graph import constants, traits, walk
from onnxkit.graph.tensors import Array
from onnxkit.shapes.concrete import ConcreteShapes

_SOFTMAXES = traits.SOFTMAX_OPS | {"Hardmax"}
_FIRST_OPSET_WITH_ONE_AXIS = 13
"""Before it, a Softmax works on its axis and all later ones together."""
_LONGEST_CHAIN = 64


def class_axis(value: ir.Value, shapes: ConcreteShapes, opset: int, reach: int = _LONGEST_CHAIN) -> int | None:
    """The axis that the last Softmax or layer before the value wrote its classes to. None if the graph does not say.

    It equals the value's rank if there is one class, whose axis was squeezed away.
    """
    node, shape = value.producer(), shapes[value]
    if node is None or not shape or reach == 0:
        return None
    op, last = walk.op_name(node), len(shape) - 1
    if op in traits.CONVOLUTION_OPS:
        return 1
    if op in _SOFTMAXES and opset >= _FIRST_OPSET_WITH_ONE_AXIS:
        return node.attributes.get_int("axis", -1) % len(shape)
    if op in _SOFTMAXES and node.attributes.get_int("axis", 1) % len(shape) == last:
        return last
    if op in traits.MATRIX_PRODUCT_OPS:
        has_weights = op != "Einsum" and _is_constant(node.inputs[1])
        return last if has_weights else None
    source = _main_source(node, value, shapes)
    if source is None:
        return None
    axis, before = class_axis(source, shapes, opset, reach - 1), shapes[source]
    if axis is None or before is None:
        return None
    if axis == len(before):
        return len(shape)
    if op == "Transpose":
        return list(node.attributes.get_ints("perm") or range(last, -1, -1)).index(axis)
    if len(before) == len(shape) and op not in traits.RESHAPE_OPS:
        return axis
    return _after_reshape(axis, before, shape)


def guessed_class_axis(arrays: Sequence[Array]) -> int:
    """The class axis by the shapes alone: the last that is longer than 1, or the channels of a picture."""
    shapes = [array.shape for array in arrays]
    rank = len(shapes[0])
    while rank > 2 and all(shape[rank - 1] == 1 for shape in shapes):
        rank -= 1
    if rank < 4:
        return rank - 1
    is_channels_last = len({shape[1] for shape in shapes}) > 1 or shapes[0][rank - 1] < shapes[0][1] == shapes[0][2]
    return rank - 1 if is_channels_last else 1


def ranked_axis(value: ir.Value, shapes: ConcreteShapes, reach: int = _LONGEST_CHAIN) -> int | None:
    """The axis along which the value holds TopK's results, best first. None if it holds something else."""
    node, shape = value.producer(), shapes[value]
    if node is None or node.domain or not shape or reach == 0:
        return None
    if node.op_type == "TopK":
        return node.attributes.get_int("axis", -1) % len(shape) if node.attributes.get_int("sorted", 1) else None
    if node.op_type in ("Gather", "GatherElements"):  # labels or scores, looked up by the indices
        source = node.inputs[1]
    elif node.op_type in traits.UNARY_OPS | _SOFTMAXES | {"Identity", "If", "Add", "Mul", "Div"}:
        source = _main_source(node, value, shapes)
    else:
        return None
    if source is None or shapes[source] != shape:
        return None
    return ranked_axis(source, shapes, reach - 1)


def _is_constant(value: ir.Value | None) -> bool:
    """Whether the value is constant, also as a weight that is transposed, cast or dequantised on its way."""
    while value is not None and constants.tensor_of(value) is None:
        node = value.producer()
        is_passing = node is not None and node.op_type in ("Transpose", "Cast", "Identity", "DequantizeLinear")
        value = node.inputs[0] if node is not None and is_passing else None
    return value is not None


def _main_source(node: ir.Node, result: ir.Value, shapes: ConcreteShapes) -> ir.Value | None:
    """The computed value that the result has its axes from."""
    if walk.op_name(node) == "If":
        return walk.subgraphs(node)[0].outputs[node.outputs.index(result)]
    if node.op_type == "Concat":
        return node.inputs[-1]  # a detector's scores follow its boxes
    if node.op_type not in traits.BROADCAST_OPS:
        return next(iter(node.inputs), None)
    operands = node.inputs[1:] if node.op_type == "Where" else node.inputs
    computed = (operand for operand in operands if operand is not None and not _is_constant(operand))
    return next((operand for operand in computed if shapes[operand] == shapes[result]), None)


def _after_reshape(axis: int, before: Sequence[int | None], after: Sequence[int | None]) -> int | None:
    """Where an axis is once the axes on one side of it have been merged, split or reduced."""
    if before[: axis + 1] == after[: axis + 1]:
        return axis
    tail = len(before) - axis
    if before[axis:] == after[-tail:]:
        return len(after) - tail
    is_lone_map = before[axis] == 1 and len(after) > 2 and [*before[:axis], *before[axis + 1 :]] == after
    return len(after) if is_lone_map else None
