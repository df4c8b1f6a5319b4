"""If and Loop whose course is known."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.graph import marks, walk
from onnxkit.rewrite import Builder, Replacement, rule


def _can_inline(body: ir.Graph) -> bool:
    """Sparse initializers and quantisation notes belong to the graph that holds them."""
    return not any(marks.EXTRA_FIELDS in graph.meta for graph in walk.graphs(body))


@rule("If")
def inline_known_branch(b: Builder, node: ir.Node) -> Replacement:
    """An If whose condition is the same on every run becomes that branch."""
    if (condition := b.elements(first(node))) not in ([0], [1]):
        return None
    branch = b.attribute(node, "then_branch" if condition == [1] else "else_branch")
    fits = not branch.inputs and len(branch.outputs) == len(node.outputs) and _can_inline(branch)
    return b.inline(branch) if fits else None


@rule("Loop")
def remove_idle_loop(b: Builder, node: ir.Node) -> Replacement:
    """A Loop that never runs gives the values that it was given, if nothing reads its stacked outputs."""
    count, condition, *states = (*node.inputs, None, None)[: max(2, len(node.inputs))]
    trips = b.scalar(count)
    never_runs = (trips is not None and trips <= 0) or b.scalar(condition) is False
    return states if never_runs and not any(map(b.is_used, node.outputs[len(states) :])) else None
