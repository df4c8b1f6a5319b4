"""The nodes that stay illegal, and how far they break a model up."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.passes.lowering import legalizer_for
from onnxkit.rewrite import Rewriter, Settings
from onnxkit.targets.limits import Limit, Objection


@dataclass(frozen=True)
class IllegalNode:
    name: str
    """Its own, or else that of its first output."""
    op: str
    limit: Limit
    obstacle: str | None
    """Why onnxkit cannot lower it. None if it can."""

    @property
    def why_left(self) -> str:
        """For a node that is still there after the lowering."""
        return self.obstacle or "its lowering does not help"


def described(model: ir.Model, limits: Mapping[ir.Node, Limit], settings: Settings) -> list[IllegalNode]:
    legalizer = legalizer_for(settings)
    with Rewriter(model, settings) as rewriter:
        return [
            IllegalNode(name_of(node), walk.op_name(node), limit, legalizer.obstacle(rewriter, node))
            for node, limit in limits.items()
        ]


def name_of(node: ir.Node) -> str:
    return node.name or next((value.name for value in node.outputs if value.name), node.op_type)


def predicted_partitions(model: ir.Model, limits: Mapping[ir.Node, Limit]) -> int | None:
    """The fewest pieces in which the accelerator can run the main graph. None if the engine would refuse it."""
    if any(limit.fault is Objection.REFUSED for limit in limits.values()):
        return None
    return _partitions(model.graph, [node for node, limit in limits.items() if limit.fault is Objection.CPU])


def _partitions(graph: ir.Graph, on_cpu: Collection[ir.Node]) -> int:
    """Turns alternate, with the CPU's at the even numbers, and each node takes the first turn that it can."""
    on_cpu, turns = set(on_cpu), dict[ir.Node | None, int]()
    for node in graph:
        ready = max((turns.get(value.producer(), 0) for value in walk.operands(node)), default=0)
        is_on_cpu = not on_cpu.isdisjoint(walk.with_bodies(node))
        turns[node] = ready if (ready % 2 == 0) == is_on_cpu else ready + 1
    return (max(turns.values(), default=0) + 1) // 2
