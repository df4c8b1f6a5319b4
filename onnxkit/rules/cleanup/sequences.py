"""Sequences of known length become plain tensors."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import axis_of, first, inputs
from onnxkit.analysis.slices import split
from onnxkit.rewrite import Builder, Replacement, rule

_LONGEST = 1024


def known_members(b: Builder, sequence: ir.Value) -> list[ir.Value] | None:
    """The tensors in a sequence that the graph builds itself, at constant positions."""
    edits: list[ir.Node] = []
    while (edit := b.producer(sequence, "SequenceInsert", "SequenceErase")) is not None and len(edits) < _LONGEST:
        edits.append(edit)
        sequence = first(edit)
    source = b.producer(sequence, "SequenceEmpty", "SequenceConstruct", "SplitToSequence")
    members = None if source is None else _chunks(b, source) if source.op_type == "SplitToSequence" else inputs(source)
    for edit in reversed(edits):
        if members is None:
            break
        inserts = edit.op_type == "SequenceInsert"
        given = b.input(edit, "position")
        position = len(members) - 1 + inserts if given is None else b.scalar(given)
        if position is None or not -len(members) <= position < len(members) + inserts:
            return None
        if inserts:
            members.insert(position, inputs(edit)[1])
        else:
            del members[position]
    return members


def _chunks(b: Builder, node: ir.Node) -> list[ir.Value] | None:
    whole = first(node)
    given = b.input(node, "split")
    shape = b.shape(whole)
    axis = axis_of(b, node, b.rank(whole))
    sizes = np.array(1) if given is None else b.array(given)
    if shape is None or axis is None or sizes is None or (given is not None and not b.attribute(node, "keepdims")):
        return None
    if sizes.ndim:
        lengths = sizes.tolist()
    elif isinstance(size := shape[axis], int) and 0 < size <= _LONGEST * (step := int(sizes)):
        lengths = [min(step, size - start) for start in range(0, size, step)]
    else:
        return None
    pieces = split(b, whole, axis, lengths) if lengths else ()
    return list(pieces) if b.attribute(node, "keepdims") else [b.Squeeze(piece, axes=[axis]) for piece in pieces]


@rule("SequenceAt")
def pick_from_sequence(b: Builder, node: ir.Node) -> Replacement:
    """A constant position in a sequence whose members are known is that member. SplitToSequence becomes Split."""
    position = b.scalar(node.inputs[1])
    members = None if position is None else known_members(b, first(node))
    return members[position] if members and -len(members) <= position < len(members) else None


@rule("SequenceLength")
def count_sequence(b: Builder, node: ir.Node) -> Replacement:
    """The length of a sequence whose members are known is a constant."""
    members = known_members(b, first(node))
    return None if members is None else b.constant(len(members), ir.DataType.INT64)


@rule("ConcatFromSequence")
def concatenate_members(b: Builder, node: ir.Node) -> Replacement:
    """ConcatFromSequence of known members is a Concat, when that takes no more nodes."""
    members = known_members(b, first(node))
    axis = b.attribute(node, "axis")
    if not members:
        return None
    if b.attribute(node, "new_axis"):
        members = [b.Unsqueeze(member, axes=[axis]) for member in members]
    joined = b.Concat(*members, axis=axis)
    return joined if b.saves(joined) >= 0 else None
