"""If, without its branches."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnxkit.analysis.failures import never_fails
from onnxkit.analysis.operands import first
from onnxkit.graph import traits, walk
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.cleanup.failing_branches import is_shielded
from onnxkit.rules.lowering.loops import chosen, inlinable_body
from onnxkit.rules.lowering.numbers import rebuilt
from onnxkit.rules.lowering.signatures import require
from onnxkit.shapes import dims

_LONGEST_SEARCH = 64
_KEEP_RANK = traits.UNARY_OPS | traits.SOFTMAX_OPS | {"Identity", "Clip", "Slice", "Pad"}


def _branches(b: Builder, node: ir.Node) -> list[ir.Graph]:
    branches = [inlinable_body(b, node, name) for name in ("then_branch", "else_branch")]
    is_fit = all(not branch.inputs and len(branch.outputs) == len(node.outputs) for branch in branches)
    require(is_fit, "its branches do not fit its outputs")
    return branches


@lowering("If")
def lower_if_to_viable_branch(b: Builder, node: ir.Node) -> Replacement:
    """An If is one branch if its condition is known, or if no run can get through the other.

    So torch's guard round a Squeeze goes where a later Conv, Gemm, Transpose or the like needs one of the two ranks.
    """
    branches = _branches(b, node)
    if (condition := b.elements(first(node))) in ([0], [1]):
        return b.inline(branches[0 if condition == [1] else 1])
    needs = [_rank_need(b, output) for output in node.outputs]
    viable = [branch for branch in branches if _is_viable(b, branch, needs)]
    if len(viable) != 1:
        return None
    swaps = dict(zip(node.outputs, b.inline(viable[0]), strict=True))
    # The nodes that rule the other branch out are part of the edit, so that it is right when checked alone.
    witnesses = {reader for need in needs if need is not None for reader in need.path}
    for reader in filter(witnesses.__contains__, node.graph or ()):
        operands = [value and swaps.get(value, value) for value in reader.inputs]
        swaps.update(zip(reader.outputs, rebuilt(b, reader, operands), strict=True))
    return {old: new for old, new in swaps.items() if b.is_used(old)}


class _RankNeed(NamedTuple):
    """The only rank of a value at which the last of these nodes, each of which reads the one before, can run."""

    rank: int
    path: list[ir.Node]


def _is_viable(b: Builder, branch: ir.Graph, needs: list[_RankNeed | None]) -> bool:
    ranks = [b.rank(result) for result in branch.outputs]
    if any(b.always_fails(inner) or any(map(is_shielded, inner.inputs)) for inner in branch):
        return False
    return all(need is None or rank in (None, need.rank) for rank, need in zip(ranks, needs, strict=True))


def _rank_need(b: Builder, start: ir.Value) -> _RankNeed | None:
    pending: list[tuple[ir.Value, list[ir.Node]]] = [(start, [])]
    for value, path in pending:
        for reader in b.readers(value):
            if (rank := _rank_for(b, reader, value)) is not None:
                return _RankNeed(rank, [*path, reader])
            if walk.op_name(reader) in _KEEP_RANK and reader.inputs[0] is value and len(pending) < _LONGEST_SEARCH:
                pending.append((reader.outputs[0], [*path, reader]))
    return None


def _rank_for(b: Builder, reader: ir.Node, value: ir.Value) -> int | None:
    op, index = walk.op_name(reader), reader.inputs.index(value)
    if op == "Gemm" and index < 2:
        return 2
    if op in traits.RECURRENT_OPS and index in (0, 5, 6):
        return 3
    if op in traits.CONVOLUTION_OPS and index == 0 and (weight := reader.inputs[1]) is not None:
        return b.rank(weight)
    if op == "Transpose" and (order := b.attribute(reader, "perm")) is not None:
        return len(order)
    if op == "Concat":
        return next(filter(None, (b.rank(other) for other in reader.inputs if other is not None)), None)
    return None


@lowering("If")
def lower_if_before_reshape(b: Builder, node: ir.Node) -> Replacement:
    """An If whose branches only reshape one tensor goes, if all its readers are Reshapes that name every size."""
    sources = {_unshaped(result) for branch in _branches(b, node) for result in branch.outputs}
    readers = b.readers(node.outputs[0], "Reshape")
    if len(node.outputs) > 1 or len(sources) > 1 or len(readers) != b.use_count(node.outputs[0]) or not readers:
        return None
    (source,) = sources
    swaps = {}
    for reader in readers:
        sizes = dims.static(b.sizes(reader, "shape"))
        if sizes is None or (0 in sizes and not b.attribute(reader, "allowzero")):
            return None
        swaps[reader.outputs[0]] = b.like(reader, source, sizes)
    return swaps


def _unshaped(result: ir.Value) -> ir.Value:
    """What a branch's result holds, in another shape."""
    branch = result.graph
    while (node := result.producer()) is not None and node.graph is branch:
        if walk.op_name(node) not in {*traits.RESHAPE_OPS, "Identity"}:
            break
        result = first(node)
    return result


@lowering("If")
def lower_if_as_where(b: Builder, node: ir.Node) -> Replacement:
    """An If is both branches and a Where, if their results have the same shapes and neither can fail or is random."""
    branches = _branches(b, node)
    if not all(never_fails(b, branch) for branch in branches):
        return b.decline("a branch may fail, or draw random numbers, if it is run in vain")
    return chosen(b, first(node), *(b.inline(branch) for branch in branches))
