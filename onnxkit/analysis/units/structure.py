"""The prunable groups of a model, and the model without some of their members."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.units.channel_ids import FIXED, kept_along, varying_axes
from onnxkit.analysis.units.cuts import Cutter, ShapeCut
from onnxkit.analysis.units.trace import ChannelTrace
from onnxkit.analysis.units.tracing import trace_channels
from onnxkit.analysis.weights import Weight, shift_bias
from onnxkit.graph import walk
from onnxkit.graph.names import Names
from onnxkit.graph.tensors import Array, Tensor
from onnxkit.rewrite import Rewriter

WIDTH_STEP = 8
"""Kernels like widths that are multiples of this."""


@dataclass(frozen=True, eq=False)
class PrunableGroup:
    """Channel groups that occur alike in every tensor, so that any of them can go as long as one stays."""

    name: str
    """The name of the first layer that computes them."""
    kind: str
    """What users call the members: `neurons`, `heads` or `channels`."""
    members: Array
    """The lowest channel id of each member. A member's index here is its number in plans."""
    step: int
    """So many members make a width that kernels like."""
    readers: Mapping[Weight, Array]
    """For each weight that reads the members, its input channels as [members, channels of one]."""

    @property
    def size(self) -> int:
        return len(self.members)


class _Occurrence(NamedTuple):
    """The channels on one side of a weight that belong to one prunable group."""

    weight: Weight
    is_input: bool
    channels: Array
    groups: Array
    """The channel group of each of them."""


class ChannelStructure:
    def __init__(self, rewriter: Rewriter, weights: Iterable[Weight], spared: Collection[Weight] = ()) -> None:
        self.trace = trace_channels(rewriter, weights, spared)
        self._group_of_id = _channel_groups(self.trace)
        self._maps = {value.name or "": ids for value, ids in self.trace.maps.items()}
        self.prunable = list(self._prunable_groups())

    def gone(self, removed: Mapping[PrunableGroup, Array]) -> Array:
        """For each channel id, whether it goes with the members that have these indices."""
        is_gone = np.zeros(len(self._group_of_id), bool)
        for group, indices in removed.items():
            is_gone[group.members[indices]] = True
        return is_gone[self._group_of_id]

    def obstacles(self) -> Iterator[tuple[Weight, str]]:
        """Each weight none of whose output channels can go, with the reason."""
        can_go = self.gone({group: np.arange(group.size) for group in self.prunable})
        tied_to = self.trace.ids.groups(through_fixed=False)
        reasons = {int(tied_to[channel_id]): reason for channel_id, reason in reversed(self.trace.stops)}
        for weight, ids in self.trace.written.items():
            if not can_go[ids].any():
                known = (reasons[root] for root in np.unique(tied_to[ids]).tolist() if root in reasons)
                yield weight, next(known, "its channels only work together")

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
        cutter, cut_sites = Cutter(rewriter, weights), []
        for cut in sorted(self.trace.cuts, key=lambda cut: not isinstance(cut, ShapeCut)):
            is_kept = kept_along(cut.ids, cut.axis, is_gone)
            if not is_kept.all():
                cut.make(cutter, nodes[cut.site], is_kept)
                cut_sites.append(cut.site)

        # A name must mean the same numbers in both models, so each tensor that has changed gets a new one.
        narrowed = [name for name, ids in self._maps.items() if is_gone[ids].any()]
        before_their_bias = [name for name in shifts if len(nodes[name].inputs) < 3]
        shapes = [name for name in cut_sites if nodes[name].op_type == "Shape"]
        for name in dict.fromkeys([*narrowed, *before_their_bias, *shapes]):
            values[name].name = rewriter.names().fresh(f"{name}/pruned")
            values[name].shape = None
        rewriter.remove_dead_nodes()
        cutter.restore_names()
        return [nodes[name] for name in dict.fromkeys([*cut_sites, *narrowed])]

    def _prunable_groups(self) -> Iterator[PrunableGroup]:
        names = Names()
        for occurrences in self._occurrences():
            members = np.unique(occurrences[0].groups)
            readers = {
                side.weight: side.channels[np.argsort(side.groups, kind="stable")].reshape(len(members), -1)
                for side in occurrences
                if side.is_input
            }
            if not readers or len(members) < 2:
                continue
            lead = occurrences[0].weight.lead
            widths = [len(side.channels) // len(members) for side in occurrences]
            step = WIDTH_STEP // math.gcd(WIDTH_STEP, *widths)
            yield PrunableGroup(names.fresh(lead.name), _kind(lead.kind, widths), members, step, readers)

    def _occurrences(self) -> list[list[_Occurrence]]:
        """For each set of channel groups that occur alike, where they do. The sets come in the order of the layers."""
        signatures = self._signatures()
        sides = [(weight, False, ids) for weight, ids in self.trace.written.items()]
        sides += [(weight, True, ids[0]) for weight, ids in self.trace.read.items()]
        by_signature = defaultdict[int, list[_Occurrence]](list)
        for weight, is_input, ids in sides:
            groups = self._group_of_id[ids]
            own = signatures[groups]
            for signature in dict.fromkeys(own.tolist()):
                channels = np.flatnonzero(own == signature)
                by_signature[signature].append(_Occurrence(weight, is_input, channels, groups[channels]))
        return [occurrences for signature, occurrences in by_signature.items() if signature]

    def _signatures(self) -> Array:
        """For each channel group, a hash of how often it occurs in each tensor. It is 0 for what must stay."""
        maps = [*self.trace.maps.values(), *(ids[0] for ids in self.trace.read.values())]
        hashes = np.random.default_rng(0).integers(1 << 62, size=len(maps))
        signatures = np.zeros(len(self._group_of_id), np.int64)
        for ids, own_hash in zip(maps, hashes, strict=True):
            np.add.at(signatures, self._group_of_id[ids].ravel(), own_hash)
        signatures[FIXED] = 0
        return signatures


def _kind(layer_kind: str, widths: Sequence[int]) -> str:
    if layer_kind != "matmul":
        return "channels"
    return "heads" if min(widths) > 1 else "neurons"


def _channel_groups(trace: ChannelTrace) -> Array:
    """For each channel id, the lowest of its group.

    A tensor can lose slices along one axis only, so its ids are joined along all but that with the most groups.
    """
    with_several_axes = [ids for ids in trace.maps.values() if len(varying_axes(ids)) > 1]
    while True:
        groups, is_settled = trace.ids.groups(), True
        for ids in with_several_axes:
            counts = {axis: np.unique(groups[ids], axis=axis).shape[axis] for axis in varying_axes(ids)}
            varying = sorted((axis for axis, count in counts.items() if count > 1), key=counts.__getitem__)
            if len(varying) > 1:
                trace.ids.collapse(ids, varying[:-1])
                is_settled = False
        if is_settled:
            return groups
