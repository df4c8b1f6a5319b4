"""The share of a model's FLOPs that is left without some of its channels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from onnxkit.analysis.flops import flops
from onnxkit.analysis.units.channel_ids import FIXED
from onnxkit.analysis.units.structure import ChannelStructure, PrunableGroup
from onnxkit.engines.session import Feed
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Rewriter
from onnxkit.shapes.concrete import ConcreteShapes


class _NodeFlops(NamedTuple):
    """A node's FLOPs are in proportion both to the channels that it reads and to those that it writes."""

    total: float
    read_ids: Array
    written_ids: Array


class FlopCounts:
    def __init__(self, rewriter: Rewriter, structure: ChannelStructure, feed: Feed, rows: float) -> None:
        """A layer whose sizes do not follow from the feed's is taken to work on so many `rows`."""
        facts, trace = rewriter.facts(), structure.trace
        sizes = ConcreteShapes(facts, feed).sizes
        fixed = np.array([FIXED])
        layers = {layer.node: (layer, ids[0]) for weight, ids in trace.read.items() for layer in weight.layers}
        self._structure = structure
        self._nodes: list[_NodeFlops] = []
        for node in walk.nodes(facts.root):
            count = flops(node, facts, sizes)
            if count == 0:
                continue
            layer, read_ids = layers.get(node, (None, fixed))
            guess = 0 if layer is None else 2 * rows * layer.tensor.size
            self._nodes.append(_NodeFlops(count or guess, read_ids, trace.maps.get(node.outputs[0], fixed)))
        self.total = sum(node.total for node in self._nodes) or 1

    def share_left(self, removed: Mapping[PrunableGroup, Array]) -> float:
        is_kept = ~self._structure.gone(removed)
        left = sum(
            node.total * is_kept[node.read_ids].mean() * is_kept[node.written_ids].mean() for node in self._nodes
        )
        return float(left / self.total)
