"""Narrows a symptom of a whole model down to the fewest nodes that still show it.

The graph is cut, and each part gets the data that it has in the whole. So a node is blamed only if it fails on right
inputs, and no tensor is watched that would keep a fusion from happening.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.diagnosis.bodies import bodies_of
from onnxkit.diagnosis.specimen import Specimen
from onnxkit.diagnosis.trial import Symptom
from onnxkit.graph import walk
from onnxkit.shapes import dims

Probe = Callable[[Specimen], Symptom | None]
"""Tries a specimen, and says what is amiss."""
LARGEST_GROUP = 12
_CONTEXT_DEPTH = 3
"""How many producers above a window come with it, so that a cut does not part nodes that fail together."""


@dataclass(frozen=True)
class Location:
    specimen: Specimen
    """The smallest part that was found to show the symptom."""
    names: Sequence[str]
    """Of the nodes that it needs, in the graph's order."""
    symptom: Symptom
    """As that part shows it."""
    within: Sequence[str] = ()
    """The control flow and the calls round those nodes, the outermost first."""

    @property
    def nodes(self) -> list[ir.Node]:
        return [node for node in self.specimen.model.graph if node.name in self.names]


def locate(specimen: Specimen, symptom: Symptom, probe: Probe) -> Location | None:
    """None if no part shows the symptom, so that it lies in the model as a whole, such as in its stored shapes."""
    found = _Search(specimen, symptom, probe).run()
    if found is None or len(found.nodes) > 1:
        return found
    for label, body in bodies_of(found.specimen, found.nodes[0]):
        if symptom.is_like(inner := probe(body)) and inner and (deeper := locate(body, inner, probe)):
            within = [label, *deeper.within]
            return Location(deeper.specimen, deeper.names, deeper.symptom, within)
    return found


class _Search:
    """It takes about log2(nodes) trials to find the last node, and a few more for each other that is needed."""

    def __init__(self, specimen: Specimen, symptom: Symptom, probe: Probe) -> None:
        self._specimen, self._symptom, self._probe = specimen, symptom, probe
        self._nodes = [node for node in specimen.model.graph if node.op_type != "Constant"]
        self._keeps_sizes_dynamic = False
        self._tried: dict[frozenset[ir.Node], tuple[Specimen, Symptom] | None] = {}

    def run(self) -> Location | None:
        failing = self._named_node() or self._failing_window() or self._failing_prefix()
        if failing is None and self._specimen.has_dynamic_sizes:
            self._keeps_sizes_dynamic, self._tried = True, {}
            failing = self._failing_prefix()
        if failing is None:
            return None
        needed = self._needed(failing)
        part, symptom = self._tried[frozenset(needed)] or (self._specimen, self._symptom)
        return Location(part, [node.name or "" for node in self._in_order(needed)], symptom)

    def _fails(self, nodes: Collection[ir.Node]) -> bool:
        if (key := frozenset(nodes)) not in self._tried:
            part = self._specimen.part(nodes, self._keeps_sizes_dynamic)
            symptom = self._probe(part) if part.model.graph.outputs else None
            self._tried[key] = (part, symptom) if symptom is not None and self._symptom.is_like(symptom) else None
        return self._tried[key] is not None

    def _named_node(self) -> list[ir.Node] | None:
        """An engine's words often name the node, which saves the search if that fails alone."""
        if (node := self._symptom.named_among(self._nodes)) is None:
            return None
        shapes = (self._specimen.facts[value].shape for value in walk.operands(node))
        if not self._fails([node]) and None in map(dims.static, shapes):
            # At fixed sizes, what failed in a run may fail on loading, in other words.
            self._keeps_sizes_dynamic, self._tried = True, {}
            if not self._fails([node]):
                self._keeps_sizes_dynamic, self._tried = False, {frozenset([node]): None}
        return [node] if self._fails([node]) else None

    def _failing_window(self) -> list[ir.Node] | None:
        """Bisects, and drops what has passed, so that all the parts together are no larger than the model."""
        low, high, failing = 0, len(self._nodes), None
        while high - low > 1:
            middle = (low + high) // 2
            if self._fails(window := self._with_context(self._nodes[low:middle])):
                high, failing = middle, window
            else:
                low = middle
        if self._nodes and self._fails([self._nodes[low]]):
            return [self._nodes[low]]
        if self._nodes and failing is None and self._fails(window := self._with_context(self._nodes[low:high])):
            return window
        return failing

    def _failing_prefix(self) -> list[ir.Node] | None:
        """For a symptom that needs nodes that lie far apart, such as two that share a weight."""
        if not self._nodes or not self._fails(self._nodes):
            return None
        counts = range(1, len(self._nodes) + 1)
        return self._nodes[: counts[bisect_left(counts, True, key=lambda count: self._fails(self._nodes[:count]))]]

    def _with_context(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        found, rim = set(nodes), set(nodes)
        for _ in range(_CONTEXT_DEPTH):
            producers = {value.producer() for node in rim for value in walk.operands(node)}
            rim = {node for node in producers if node is not None and node not in found}
            found |= rim
        return self._in_order(found)

    def _needed(self, failing: list[ir.Node]) -> list[ir.Node]:
        """Grows a set from the last node, by the nearest node without which the rest does not fail."""
        needed, pool = failing[-1:], failing[:-1]
        while pool and not self._fails(needed):
            if len(needed) == LARGEST_GROUP:  # the error builds up over many nodes
                return [*needed, *pool]
            pool = self._by_distance(pool, needed)
            count = self._fewest(pool, needed)
            needed, pool = [*needed, pool[count - 1]], pool[: count - 1]
        self._fails(needed)
        # The last node is not needed if the window that ended with it was misled.
        return needed[1:] if len(needed) > 1 and self._fails(needed[1:]) else needed

    def _fewest(self, pool: list[ir.Node], needed: list[ir.Node]) -> int:
        """How many of the pool's first nodes it takes. The whole pool is known to do."""
        passing, count = 0, 1
        while count < len(pool) and not self._fails([*needed, *pool[:count]]):
            passing, count = count, count * 2
        counts = range(passing + 1, min(count, len(pool)))
        return passing + 1 + bisect_left(counts, True, key=lambda count: self._fails([*needed, *pool[:count]]))

    def _by_distance(self, pool: list[ir.Node], needed: list[ir.Node]) -> list[ir.Node]:
        """The nodes that share a tensor with the needed ones come first, then their neighbours."""
        members, reached = set(pool), dict.fromkeys(needed)
        queue = list(needed)
        for node in queue:
            values = [*walk.operands(node), *node.outputs]
            producers = [value.producer() for value in values]
            readers = [reader for value in values for reader in self._specimen.readers.get(value, ())]
            for other in (*producers, *readers):
                if other is not None and other in members and other not in reached:
                    reached[other] = None
                    queue.append(other)
        return [*queue[len(needed) :], *(node for node in reversed(pool) if node not in reached)]

    def _in_order(self, nodes: Collection[ir.Node]) -> list[ir.Node]:
        return sorted(nodes, key=self._specimen.positions.__getitem__)
