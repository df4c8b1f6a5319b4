"""Moves layout ops through the ops that do not care about layout, to where they cancel."""

from __future__ import annotations

from collections.abc import Callable, Collection

import onnx_ir as ir

from onnxkit.analysis import size_builder
from onnxkit.analysis.axis_settings import transposed_settings
from onnxkit.analysis.operands import axis_of, first, inputs, permutation
from onnxkit.analysis.regions import data_inputs, rebuilt, region_above
from onnxkit.analysis.views import PORTABLE_RANK, rearranged
from onnxkit.graph import traits
from onnxkit.rewrite import Builder, Replacement, rule
from onnxkit.shapes.polynomial import product


def _reads(b: Builder, ops: Collection[str]) -> Callable[[ir.Node], bool]:
    return lambda node: any(b.producer(value, *ops) for value in data_inputs(node))


def _if_smaller(b: Builder, result: ir.Value | None) -> ir.Value | None:
    return result if result is not None and b.saves(result) + _folds(b, result) > 0 else None


def _folds(b: Builder, value: ir.Value) -> int:
    """How many of the new nodes are views of constants, which will fold away."""
    nodes = [value.producer()]
    found = set()
    for node in nodes:
        if node is not None and node.graph is None and node not in found:
            found.add(node)
            nodes += [operand.producer() for operand in inputs(node)]
    return sum(node.op_type in traits.VIEW_OPS and b.tensor(node.inputs[0]) is not None for node in found)


def _slopes_follow_channels(b: Builder, prelu: ir.Node, perm: list[int]) -> bool:
    """Whether they would vary along axis 1 alone, which is all that OpenCV 4 takes."""
    slopes = b.shape(inputs(prelu)[1]) or ()
    varying = [axis for axis, size in enumerate(slopes, len(perm) - len(slopes)) if size != 1]
    return varying in ([], perm[1:2])


@rule("Transpose", late=True)
def cancel_transposes(b: Builder, node: ir.Node) -> Replacement:
    """A Transpose moves up through elementwise ops and those that only name axes, when it then meets another.

    Those are reductions, Softmax, Concat, Pad, Slice, Tile, Gather, CumSum, ArgMax and their like, and a Resize that
    ends up on channels-first data.
    """
    if (perm := permutation(b, node)) is None:
        return None
    rank = len(perm)

    def joins(inner: ir.Node) -> bool:
        if b.rank(inner.outputs[0]) != rank or any(b.rank(value) is None for value in data_inputs(inner)):
            return False
        if inner.op_type == "PRelu" and not _slopes_follow_channels(b, inner, perm):
            return False
        return inner.op_type in traits.ELEMENTWISE_OPS or transposed_settings(b, inner, perm) is not None

    def move(value: ir.Value) -> ir.Value | None:
        shape = b.shape(value) or ()
        if all(size == 1 for size in shape):
            return value
        if (tensor := b.tensor(value)) is not None and not b.affords(tensor.nbytes, [value]):
            return None
        padded = (1,) * (rank - len(shape)) + shape
        return rearranged(b, value, lambda view: view.reshaped(padded).transposed(perm))

    def moved_axes(inner: ir.Node) -> dict[str, object]:
        return transposed_settings(b, inner, perm) or {}

    region = region_above(b, first(node), joins, _reads(b, ["Transpose"]))
    return _if_smaller(b, rebuilt(b, region, move, moved_axes))


@rule(*traits.RESHAPE_OPS, late=True)
def cancel_reshapes(b: Builder, node: ir.Node) -> Replacement:
    """A reshape moves up through elementwise ops, when it then meets another. They gain no axis beyond the fourth."""
    old, new = b.shape(first(node)), b.shape(node.outputs[0])
    if old is None or new is None or product(old) != product(new) or len(new) > max(len(old), PORTABLE_RANK):
        return None

    def joins(inner: ir.Node) -> bool:
        return inner.op_type in traits.ELEMENTWISE_OPS and b.shape(inner.outputs[0]) == old

    def move(value: ir.Value) -> ir.Value | None:
        if (shape := b.shape(value)) is None:
            return None
        if shape == old:
            tensor = b.tensor(value)
            is_cheap = tensor is None or b.affords(tensor.nbytes, [value])
            return rearranged(b, value, lambda view: view.reshaped(new)) if is_cheap else None
        tail = shape[next((axis for axis, size in enumerate(shape) if size != 1), len(shape)) :]
        if tail and not tail == old[-len(tail) :] == new[-len(tail) :]:
            return None
        return value if len(shape) <= len(new) else size_builder.reshape(b, value, tail)

    result = _if_smaller(b, rebuilt(b, region_above(b, first(node), joins, _reads(b, traits.RESHAPE_OPS)), move))
    return result if result is not None and b.shape(result) == new else None


@rule(*traits.BROADCAST_OPS, "Concat", late=True)
def transpose_once(b: Builder, node: ir.Node) -> Replacement:
    """Operands that are all transposed alike are combined first, and transposed once."""
    transposes = [inner for value in node.inputs if (inner := b.sole_producer(value, "Transpose")) is not None]
    if len(transposes) < max(2, len(node.inputs)) or (perm := permutation(b, transposes[0])) is None:
        return None
    if b.readers(node.outputs[0], "QuantizeLinear"):
        return None
    axis = axis_of(b, node, len(perm))
    if any(permutation(b, inner) != perm for inner in transposes) or (axis is None and node.op_type == "Concat"):
        return None
    combined = b.like(node, *map(first, transposes), **({} if axis is None else {"axis": perm[axis]}))
    return b.Transpose(combined, perm=perm)


@rule("Split", late=True)
def transpose_before_split(b: Builder, node: ir.Node) -> Replacement:
    """Parts that are all transposed alike are transposed once, before the Split."""
    transposes = [reader for value in node.outputs if (reader := b.sole_reader(value, "Transpose")) is not None]
    if len(transposes) < max(2, len(node.outputs)) or (perm := permutation(b, transposes[0])) is None:
        return None
    if (axis := axis_of(b, node, len(perm))) is None or any(permutation(b, reader) != perm for reader in transposes):
        return None
    attributes = {**b.attributes(node), "axis": perm.index(axis)}
    parts = b.Split(b.Transpose(first(node), perm=perm), *node.inputs[1:], outputs=len(transposes), **attributes)
    return {reader.outputs[0]: part for reader, part in zip(transposes, parts, strict=True)}
