"""If, without its branches."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.failures import never_fails
from onnxkit.analysis.operands import first
from onnxkit.graph import traits, walk
from onnxkit.rewrite import Builder, Replacement, lowering
from onnxkit.rules.lowering.loops import chosen, inlinable_body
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
    viable = [branch for branch in branches if _is_viable(b, node, branch)]
    return b.inline(viable[0]) if len(viable) == 1 else None


def _is_viable(b: Builder, node: ir.Node, branch: ir.Graph) -> bool:
    ranks = [b.rank(result) for result in branch.outputs]
    if any(b.always_fails(inner) for inner in branch):
        return False
    needed = [_needed_rank(b, output) for output in node.outputs]
    return all(None in pair or pair[0] == pair[1] for pair in zip(ranks, needed, strict=True))


def _needed_rank(b: Builder, start: ir.Value) -> int | None:
    """The only rank of the value at which the later nodes of its graph can run."""
    pending = [start]
    for value in pending:
        for reader in b.readers(value):
            op = walk.op_name(reader)
            if (rank := _rank_for(b, reader, value)) is not None:
                return rank
            if op in _KEEP_RANK and reader.inputs[0] is value and len(pending) < _LONGEST_SEARCH:
                pending.append(reader.outputs[0])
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
