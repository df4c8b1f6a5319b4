"""Sequences and optionals, as the tensors that they hold."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import first, inputs
from onnxkit.graph import walk
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.cleanup.sequences import known_members
from onnxkit.rules.lowering.loops import inlinable_body, unrolled_loop
from onnxkit.rules.lowering.signatures import padded_inputs, require
from onnxkit.rules.lowering.sizes import known_shape, reshaped, size_of, size_vector
from onnxkit.rules.lowering.steps import stacked


def _members(b: Builder, sequence: ir.Value) -> list[ir.Value]:
    """A Loop or a SequenceMap that gives nothing but this sequence is written out."""
    if (source := b.sole_producer(sequence, "Loop", "SequenceMap")) is not None:
        if source.op_type == "SequenceMap":
            return _mapped(b, source)[sequence.index() or 0]
        sequence = unrolled_loop(b, source)[sequence.index() or 0]
    members = known_members(b, sequence)
    require(members, "the members of its sequence are not known")
    return members or []


def _mapped(b: Builder, node: ir.Node) -> list[list[ir.Value]]:
    """The members of each of a SequenceMap's results."""
    leading, *others = inputs(node)
    members = _members(b, leading)
    columns = [members, *([other] * len(members) if b.dtype(other) else _members(b, other) for other in others)]
    require(all(len(column) == len(members) for column in columns), "its sequences differ in length")
    rows = [b.inline(inlinable_body(b, node), *row) for row in zip(*columns, strict=True)]
    return [list(column) for column in zip(*rows, strict=True)]


def _unbinding(b: Builder, sequence: ir.Value) -> ir.Node | None:
    """The SplitToSequence, in any graph, that cuts a tensor into slices of one."""
    node = sequence.producer()
    if node is None or walk.op_name(node) != "SplitToSequence" or b.schema(node) is None:
        return None
    size = b.input(node, "split")
    return (
        node if size is None or (b.rank(size) == 0 and b.scalar(size) == 1 and b.attribute(node, "keepdims")) else None
    )


@lowering("SequenceAt", "SequenceLength")
def lower_unbound_sequence(b: Builder, node: ir.Node) -> Replacement:
    """Of a tensor that is cut into slices of one, a member is a Gather, and the length is the size of that axis."""
    if (source := _unbinding(b, first(node))) is None:
        return None
    whole, axis = first(source), b.attribute(source, "axis")
    if node.op_type == "SequenceLength":
        return b.Squeeze(size_vector(b, size_of(b, whole, axis)), axes=[0])
    position = inputs(node)[1]
    return b.Gather(
        whole, reshaped(b, position, 1) if b.attribute(source, "keepdims") else reshaped(b, position), axis=axis
    )


@lowering("SequenceAt")
def lower_sequence_at(b: Builder, node: ir.Node) -> Replacement:
    """SequenceAt of known members is one of them. At a variable position it is a Gather, if they have one shape."""
    members, position = _members(b, first(node)), inputs(node)[1]
    if (index := b.scalar(position)) is not None:
        return members[index] if -len(members) <= index < len(members) else b.decline("its position is out of range")
    require(len({known_shape(b, member) for member in members}) == 1, "its members may differ in shape")
    return b.Gather(stacked(b, members), reshaped(b, position))


@lowering("SequenceLength")
def lower_sequence_length(b: Builder, node: ir.Node) -> Replacement:
    """SequenceLength of known members is a constant."""
    return b.constant(len(_members(b, first(node))), ir.DataType.INT64)


@lowering("ConcatFromSequence")
def lower_concat_from_sequence(b: Builder, node: ir.Node) -> Replacement:
    """ConcatFromSequence of known members is a Concat."""
    members, axis = _members(b, first(node)), b.attribute(node, "axis")
    return stacked(b, members, axis) if b.attribute(node, "new_axis") else b.Concat(*members, axis=axis)


@lowering("SequenceMap")
def lower_sequence_map(b: Builder, node: ir.Node) -> Replacement:
    """SequenceMap over known members is its body for each."""
    return [b.SequenceConstruct(*members) for members in _mapped(b, node)]


@lowering("OptionalHasElement", "OptionalGetElement")
def lower_optional(b: Builder, node: ir.Node) -> Replacement:
    """An optional that the graph makes itself, or a tensor in its place, is known to be empty or to hold its value."""
    (element,) = padded_inputs(node, 1)
    if (source := b.producer(element, "Optional")) is not None:
        (element,) = padded_inputs(source, 1)
    elif element is not None and b.dtype(element) is None:
        return b.decline("only a run shows whether its optional holds anything")
    if node.op_type == "OptionalHasElement":
        return b.constant(element is not None)
    return element or b.decline("its optional is empty")
