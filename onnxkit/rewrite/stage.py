"""Holds the nodes that a builder makes, until an edit takes them into the graph or they are dropped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

import onnx_ir as ir

from onnxkit.graph import edges, walk
from onnxkit.graph.erase import erase
from onnxkit.rewrite.editor import Editor

_LARGEST_CONE = 256
"""The search for nodes that an edit frees stops here, so that it takes constant time."""


class Stage:
    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.graph: ir.Graph | None = editor.facts.root
        """Where the nodes are meant to go."""
        self.nodes: list[ir.Node] = []
        self.weights: list[ir.Value] = []
        self.twins: dict[Hashable, ir.Node] = {}
        self.judged: set[ir.Node] = set()
        """Those that need not be held to the target: they were in the model before, or a lowering built them."""
        self.refusal: tuple[str, str | None] | None = None

    def needed(self, results: Iterable[ir.Value]) -> list[ir.Node]:
        wanted, needed = set(results), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.outputs):
                needed.append(node)
                wanted.update(walk.operands(node))
        return needed[::-1]

    def freed(self, swaps: Mapping[ir.Value, ir.Value], added: Iterable[ir.Node]) -> list[ir.Node]:
        """The nodes that the swaps would leave without a reader, the last first."""
        kept = {*swaps.values(), *(value for node in added for value in node.inputs)}
        staged_reads = Counter(value for node in self.nodes for value in node.inputs)
        lost: Counter[ir.Value] = Counter()
        dead: dict[ir.Node, None] = {}

        def dies(value: ir.Value) -> bool:
            uses = edges.use_count(value) + self.editor.is_returned(value)
            return value not in kept and (value in swaps or uses == lost[value] + staged_reads[value])

        pending = list(swaps)
        while pending and len(dead) < _LARGEST_CONE:
            node = pending.pop().producer()
            if node is not None and node not in dead and all(map(dies, node.outputs)):
                dead[node] = None
                lost.update(operands := walk.operands(node))
                pending += operands
        return list(dead)

    def take(self, nodes: Iterable[ir.Node]) -> list[ir.Value]:
        """Give up these nodes, and drop the others. Returns the constants, of which some may have no reader."""
        taken, weights = set(nodes), self.weights
        self.nodes, self.weights = [node for node in self.nodes if node not in taken], []
        self.discard()
        return weights

    def discard(self) -> None:
        if self.nodes or self.weights or self.twins:
            for node in self.nodes:
                erase(node)
            for value in self.weights:
                self.editor.index.forget_constant(value, self.graph)
            self.nodes, self.weights, self.twins, self.judged = [], [], {}, set()
