"""Shorthands for the inputs of a well-formed node."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxkit.graph import traits
from onnxkit.rewrite import Builder
from onnxkit.shapes import dims


def inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def first(node: ir.Node) -> ir.Value:
    value = node.inputs[0]
    assert value is not None
    return value


def sides(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """A binary op's operands, and also the other way round if it commutes."""
    left, right = inputs(node)
    yield left, right
    if node.op_type in traits.COMMUTATIVE_OPS:
        yield right, left


def keeps_shape(b: Builder, value: ir.Value, other: ir.Value) -> bool:
    """Whether broadcasting `value` against `other` gives the shape of `value`."""
    shape, smaller = b.shape(value), b.shape(other)
    return smaller == () or (shape is not None and smaller is not None and dims.fits_into(smaller, shape))


def input_if_same_shape(b: Builder, node: ir.Node) -> ir.Value | None:
    """The first input, if the result provably has its shape."""
    shape = b.shape(first(node))
    return node.inputs[0] if shape is not None and shape == b.shape(node.outputs[0]) else None


def reads_quantized(b: Builder, node: ir.Node) -> bool:
    """Runtimes pick an integer kernel by the op that stands right after a DequantizeLinear, so that op must stay."""
    return any(b.producer(value, "DequantizeLinear") for value in node.inputs)


def axis_of(b: Builder, node: ir.Node, rank: int | None) -> int | None:
    """The node's `axis`, counted from the front."""
    axis = b.attribute(node, "axis")
    return axis % rank if rank and isinstance(axis, int) and -rank <= axis < rank else None


def permutation(b: Builder, transpose: ir.Node) -> list[int] | None:
    rank = b.rank(first(transpose))
    perm = b.attribute(transpose, "perm", None if rank is None else list(range(rank))[::-1])
    return perm if perm is not None and sorted(perm) == list(range(len(perm) if rank is None else rank)) else None
