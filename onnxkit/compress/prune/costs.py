"""The share of a model's FLOPs that is left without some of its units."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxkit.analysis.flops import flops
from onnxkit.analysis.units.structure import Pool, Structure
from onnxkit.engines.session import Feed
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Rewriter
from onnxkit.shapes.concrete import ConcreteShapes


class Costs:
    def __init__(self, rewriter: Rewriter, structure: Structure, feed: Feed, rows: float) -> None:
        """A layer whose sizes do not follow from the feed's is taken to work on so many `rows`."""
        facts, trace, fixed = rewriter.facts(), structure.trace, np.zeros(1, np.int64)
        sizes = ConcreteShapes(facts, feed).sizes
        layers = {layer.node: (layer, each[0]) for weight, each in trace.read.items() for layer in weight.layers}
        self._terms: list[tuple[float, Array, Array]] = []
        """Each node's FLOPs, which are in proportion both to the atoms that it reads and to those that it writes."""
        for node in walk.nodes(facts.root):
            layer, read = layers.get(node, (None, fixed))
            if (count := flops(node, facts, sizes)) != 0:
                guess = 0 if layer is None else 2 * rows * layer.tensor.size
                self._terms.append((count or guess, read, trace.labels.get(node.outputs[0], fixed)))
        self._structure, self.total = structure, sum(count for count, _, _ in self._terms) or 1

    def share(self, removed: Mapping[Pool, Array]) -> float:
        is_kept = ~self._structure.gone(removed)
        return float(sum(it * is_kept[read].mean() * is_kept[own].mean() for it, read, own in self._terms) / self.total)
