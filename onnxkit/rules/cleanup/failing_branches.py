"""Keeps a model loadable when folding shows that one of its branches could only fail."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.rewrite import Builder, Rewriter, model_pass

_DIVIDES = ("Div", "Mod", "Slice")
_SHIELD = ("Reshape", "Tile", "Add", "Cast", "Sigmoid")
"""Upwards from the operand, along last inputs."""


@model_pass(late=True)
def shield_failing_nodes(rewriter: Rewriter) -> None:
    """A node that would fail if its branch were taken reads its operands through a Reshape that cannot be folded.

    A runtime that saw their ranks, sizes or numbers would refuse the whole model as it loads it.
    """
    for node in [node for node in walk.nodes(rewriter.model.graph) if node.graph is not rewriter.model.graph]:
        b = rewriter.at(node)
        guard = _guard(b, node) if b.always_fails(node) or _divides_by_zero(b, node) else None
        for index, value in enumerate(node.inputs if guard else ()):
            if value is not None and b.dtype(value) and not is_shielded(value):
                # The sigmoid is at most 0.5, and is cut to 0. No shape inference follows floats, so none proves that.
                number = b.ReduceSum(b.Cast(guard, to=ir.DataType.FLOAT.value), keepdims=0)
                zero = b.Cast(b.Sigmoid(b.Neg(number)), to=ir.DataType.INT64.value)
                rewriter.rewire(node, index, b.Reshape(value, b.Tile(b.Shape(value), b.Add([1], zero))))


def _divides_by_zero(b: Builder, node: ir.Node) -> bool:
    """onnxruntime checks a constant integer divisor or step as it loads the model."""
    divisor = b.array(b.input(node, "steps" if node.op_type == "Slice" else "B")) if node.op_type in _DIVIDES else None
    return divisor is not None and divisor.dtype.kind in "iu" and not divisor.all()


def _guard(b: Builder, node: ir.Node) -> ir.Value | None:
    """The condition or the counter of the nearest If or Loop, which no runtime knows as it loads the model."""
    if (owner := b.owner(node)) is None or node.graph is None:
        return None
    if owner.op_type not in ("If", "Loop") or not b.schema(owner):
        return _guard(b, owner)
    return owner.inputs[0] if owner.op_type == "If" else next(iter(node.graph.inputs), None)


def is_shielded(value: ir.Value | None) -> bool:
    for op in _SHIELD:
        if value is None or (node := value.producer()) is None or node.op_type != op:
            return False
        value = node.inputs[-1]
    return True
