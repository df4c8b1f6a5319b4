"""A model's prunable groups together with what calibration says of their readers, which is all that a cut needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.units.structure import ChannelStructure, PrunableGroup
from onnxkit.analysis.weights import Weight
from onnxkit.compress.prune.costs import FlopCounts
from onnxkit.compress.prune.refitting import Refitter
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.compress.statistics.observation import input_port, moments_of, observe, watching_inputs
from onnxkit.engines.session import Runtime
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import VERBATIM, Rewriter

Removal: TypeAlias = Mapping[PrunableGroup, Array]
"""The indices of the members that go from each group."""

_DEEPEST_REFITTED = 16384
"""Refitting needs the whole Gram matrix, and not its panels."""


@dataclass(frozen=True)
class PrunableModel:
    structure: ChannelStructure
    groups: Sequence[PrunableGroup]
    """The groups whose readers can all be refitted."""
    left_alone: Mapping[str, str]
    """By layer, why nothing can go from it."""
    refitters: Mapping[Weight, Refitter]
    flops: FlopCounts
    readers: Sequence[Layer]
    rows: Array
    """How many rows each of those layers reads on each feed, as [layers, feeds]."""

    def cut(self, model: ir.Model, removal: Removal) -> None:
        """Edit the model or a copy of it, and refit the layers that read what goes."""
        is_gone = self.structure.gone(removal)
        weights, shifts = {}, {}
        for weight in dict.fromkeys(weight for group in removal for weight in group.readers):
            refitter = self.refitters[weight]
            refit = refitter.without(np.flatnonzero(is_gone[self.structure.trace.read[weight][0]]))
            weights[weight.lead.weight.name or ""] = refitter.stored(refit)
            if refit.shift is not None:
                shifts[weight.lead.result_name] = refit.shift
        with Rewriter(model, VERBATIM) as rewriter:
            self.structure.cut(rewriter, is_gone, weights, shifts)


def observe_readers(
    model: ir.Model, weights: Sequence[Weight], spared: Sequence[Weight], calibration: Calibration, runtime: Runtime
) -> PrunableModel:
    """Find the prunable groups, and run the calibration data for the Gram matrices of the layers that read them."""
    with Rewriter(model, VERBATIM) as rewriter:
        structure = ChannelStructure(rewriter, weights, spared)
        reading = dict.fromkeys(weight for group in structure.prunable for weight in group.readers)
        readers = [layer for weight in reading for layer in weight.layers]
        observed = (
            observe(model, watching_inputs(readers, _DEEPEST_REFITTED), calibration.feeds, runtime) if readers else {}
        )
        rows = np.array([observed[input_port(layer)].rows for layer in readers])
        usual_rows = float(rows[:, 0].mean()) if readers else 1.0
        flops = FlopCounts(rewriter, structure, calibration.feeds[0], usual_rows)

    refitters = {}
    for weight in reading:
        moments = moments_of(weight, observed)
        if moments is not None and moments.panels == 1:
            refitters[weight] = Refitter(weight, moments)
    groups, left_alone = [], {weight.lead.name: reason for weight, reason in structure.obstacles()}
    for group in structure.prunable:
        if (obstacle := _obstacle(group, refitters)) is None:
            groups.append(group)
        else:
            left_alone[group.name] = obstacle
    return PrunableModel(structure, groups, left_alone, refitters, flops, readers, rows)


def _obstacle(group: PrunableGroup, refitters: Mapping[Weight, Refitter]) -> str | None:
    for weight in group.readers:
        if weight not in refitters:
            return f"{weight.lead.name!r}, which reads it, got no finite data or is too wide to refit"
        if not np.isfinite(weight.lead.matrix()).all():
            return f"the weights of {weight.lead.name!r}, which reads it, are not finite"
    return f"it has only {group.size} {group.kind}" if group.size <= group.step else None
