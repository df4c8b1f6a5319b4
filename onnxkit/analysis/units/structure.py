"""The pools of a model's units, and the model without some of them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.units.atoms import FIXED, kept_along, labelled_axes
from onnxkit.analysis.units.cuts import Cutter, KeepSize
from onnxkit.analysis.units.trace import Trace
from onnxkit.analysis.units.tracing import traced
from onnxkit.analysis.weights import Weight, shift_bias
from onnxkit.graph import walk
from onnxkit.graph.names import Names
from onnxkit.graph.tensors import Array, Tensor
from onnxkit.rewrite import Rewriter

WIDTH_STEP = 8
"""Kernels like widths that are multiples of this."""


@dataclass(frozen=True, eq=False)
class Pool:
    """Units that occur alike in every tensor, so that any of them can go as long as one stays."""

    name: str
    """That of the first layer that computes them."""
    kind: str
    units: Array
    step: int
    """So many make a width that kernels like."""
    readers: Mapping[Weight, Array]
    """The input channels of each that belong to the units, as [units, channels of one]."""


class Structure:
    def __init__(self, rewriter: Rewriter, weights: Iterable[Weight], spared: Collection[Weight] = ()) -> None:
        self.trace = traced(rewriter, weights, spared)
        self.units = _units(self.trace)
        """Of each atom."""
        self._labels = {value.name or "": labels for value, labels in self.trace.labels.items()}
        self.pools = [*self._pools()]

    def gone(self, removed: Mapping[Pool, Array]) -> Array:
        """For each atom, whether it goes with the units at these places of their pools."""
        is_gone = np.zeros(len(self.units), bool)
        for pool, places in removed.items():
            is_gone[pool.units[places]] = True
        return is_gone[self.units]

    def obstacles(self) -> Iterator[tuple[Weight, str]]:
        """Why none of a layer's output channels are in a pool."""
        pooled = self.gone({pool: np.arange(len(pool.units)) for pool in self.pools})
        ties = self.trace.atoms.units(through_fixed=False)
        reasons = {int(ties[atom]): reason for atom, reason in reversed(self.trace.stops)}
        for weight, atoms in self.trace.written.items():
            if not pooled[atoms].any():
                found = (reasons[it] for it in np.unique(ties[atoms]).tolist() if it in reasons)
                yield weight, next(found, "its channels only work together")

    def cut(
        self, rewriter: Rewriter, is_gone: Array, weights: Mapping[str, Tensor], shifts: Mapping[str, Array]
    ) -> list[ir.Node]:
        """Edit the model or a copy of it, and return the nodes that changed.

        `weights` take the place of the constants with these names, and the layers with the results `shifts` get those
        added to their biases. Both are as wide as before.
        """
        values = {value.name or "": value for node in walk.nodes(rewriter.model.graph) for value in node.outputs}
        nodes = {name: node for name, value in values.items() if (node := value.producer()) is not None}
        for name, shift in shifts.items():
            shift_bias(rewriter, nodes[name], shift)
        cutter, cut = Cutter(rewriter, weights), list[str]()
        for it in sorted(self.trace.cuts, key=lambda it: not isinstance(it, KeepSize)):
            if not (is_kept := kept_along(it.labels, it.axis, is_gone)).all():
                it.make(cutter, nodes[it.site], is_kept)
                cut.append(it.site)
        narrowed = [name for name, labels in self._labels.items() if is_gone[labels].any()]
        shifted = [name for name in shifts if len(nodes[name].inputs) < 3]
        measured = [name for name in cut if nodes[name].op_type == "Shape"]
        for name in dict.fromkeys([*narrowed, *shifted, *measured]):  # a name means the same numbers in both models
            values[name].name, values[name].shape = rewriter.names().fresh(f"{name}/pruned"), None
        rewriter.remove_dead_nodes()
        for new, old in cutter.origins.items():
            if new.graph is not None and old.graph is None and old.name not in new.graph.initializers:
                new.name = old.name
        return [nodes[name] for name in dict.fromkeys([*cut, *narrowed])]

    def _pools(self) -> Iterator[Pool]:
        trace, units = self.trace, self.units
        places = [*trace.labels.values(), *(each[0] for each in trace.read.values())]
        signatures = np.zeros(len(units), np.int64)
        for labels, mark in zip(places, np.random.default_rng(0).integers(1 << 62, size=len(places)), strict=True):
            np.add.at(signatures, units[labels].ravel(), mark)
        signatures[FIXED] = 0
        sides = [*trace.written.items(), *((weight, each[0]) for weight, each in trace.read.items())]
        found: dict[int, list[tuple[int, Array]]] = {}
        for index, (_, atoms) in enumerate(sides):
            for signature in np.unique(marks := signatures[units[atoms]]).tolist():
                found.setdefault(signature, []).append((index, np.flatnonzero(marks == signature)))
        names = Names()
        for signature, each in sorted(found.items(), key=lambda pair: (pair[1][0][0], pair[1][0][1][0])):
            owners = {index: units[sides[index][1][channels]] for index, channels in each}
            members = np.unique(owners[each[0][0]])
            readers = {
                sides[index][0]: channels[np.argsort(owners[index], kind="stable")].reshape(len(members), -1)
                for index, channels in each
                if signature and index >= len(trace.written)
            }
            if readers and len(members) > 1:
                lead, widths = sides[each[0][0]][0].lead, [len(channels) // len(members) for _, channels in each]
                kind = "channels" if lead.kind != "matmul" else "heads" if min(widths) > 1 else "neurons"
                yield Pool(names.fresh(lead.name), kind, members, WIDTH_STEP // math.gcd(WIDTH_STEP, *widths), readers)


def _units(trace: Trace) -> Array:
    """A tensor can lose slices along one axis only, so it keeps its labels on the one that has the most units."""
    wide = [labels for labels in trace.labels.values() if len(labelled_axes(labels)) > 1]
    while True:
        units, is_settled = trace.atoms.units(), True
        for labels in wide:
            counts = {it: np.unique(units[labels], axis=it).shape[it] for it in labelled_axes(labels)}
            if len(varying := sorted((it for it in counts if counts[it] > 1), key=counts.__getitem__)) > 1:
                trace.atoms.collapsed(labels, varying[:-1])
                is_settled = False
        if is_settled:
            return units
