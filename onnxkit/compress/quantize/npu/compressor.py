"""What full-integer quantisation offers to the search: a few precisions for each group of tensors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.compress.quantize.npu.network import Network, ScaleGroup
from onnxkit.compress.quantize.npu.ranges import GroupRanges
from onnxkit.compress.quantize.npu.writer import PairWriter
from onnxkit.compress.quantize.plan import UNROUNDED, WIDE
from onnxkit.compress.quantize.rounding import Rounder
from onnxkit.compress.quantize.sensitivity import WIDER_INPUTS
from onnxkit.compress.search.climb import trials_for
from onnxkit.compress.search.compressor import Compressor
from onnxkit.compress.search.frontier import Frontier, PartOption, Selection
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.compress.statistics.probing import ProbeParameters, SensitivityProbe, measure_effects
from onnxkit.compress.statistics.switches import RoundingSwitch
from onnxkit.engines.session import Feed, Runtime
from onnxkit.graph.tensors import Array
from onnxkit.targets.target import Target
from onnxkit.verify.taps import Taps

FIRST_WIDE_OPSET = 21
_PER_ELEMENT = 16
"""The cost of moving a number through memory, in multiply-adds."""
_FLOAT_COST = 1.0
"""A group in float costs as much as the whole model, which is then no longer all on the accelerator."""
_MOST_PROBES = 256
"""Each probe runs much of the model, so past this count neighbouring groups share a probe and its error."""
_FURTHER_TRIALS = 2


@dataclass
class PrecisionCompressor(Compressor[ScaleGroup, str]):
    model: ir.Model
    network: Network
    ranges: GroupRanges
    layers: Sequence[Layer]
    """The layers whose weights are rounded with regard to their input."""
    rounder: Rounder
    narrow: Sequence[str]
    """The 8-bit precisions that the flags allow."""
    calibration: Calibration
    runtime: Runtime
    target: Target
    always_loses = True

    @cached_property
    def offered(self) -> dict[ScaleGroup, list[str]]:
        """The precisions of each group that calibration has seen, the widest first."""
        return {group: self._precisions(group) for group in self.network.groups if self.ranges.is_seen(group)}

    def writer(self, choices: Mapping[ScaleGroup, str]) -> PairWriter:
        """A group without a choice stays in float."""
        precisions = {group: choices.get(group, UNROUNDED) for group in self.network.groups}
        return PairWriter(self.network, self.ranges, self.rounder, self.layers, precisions, self.target)

    def apply(self, model: ir.Model, choices: Mapping[ScaleGroup, str]) -> None:
        self.writer(choices).write(model)

    def mildest(self) -> dict[ScaleGroup, str]:
        return {group: precisions[0] for group, precisions in self.offered.items()}

    def cheapest(self, variance: float = math.inf) -> dict[ScaleGroup, str]:
        return dict.fromkeys(self.offered, self.narrow[0])

    def most_trials(self) -> int:
        return trials_for(sum(self._work.values())) + _FURTHER_TRIALS

    def uniform_selections(self, frontier: Frontier[ScaleGroup, str]) -> list[Selection[ScaleGroup, str]]:
        """8 bits everywhere, but unlike in `cheapest` with the range that suits each group best."""
        return [frontier.end]

    def frontier(self, notable: float = 0.0) -> Frontier[ScaleGroup, str]:
        """The first precision of each group is taken to be exact."""
        variances = self._variances(notable)
        total_work = sum(self._work[group] for group in self.offered)
        margin = 1 if self.calibration.held_out else WIDER_INPUTS

        def option(group: ScaleGroup, precision: str) -> PartOption[str]:
            cost = self._work[group] / total_work * (1 if precision in (WIDE, UNROUNDED) else 0.5)
            if precision == UNROUNDED:
                cost += _FLOAT_COST
            return PartOption(precision, cost, margin * variances[group].get(precision, 0.0))

        return Frontier({group: [option(group, precision) for precision in own] for group, own in self.offered.items()})

    def _precisions(self, group: ScaleGroup) -> list[str]:
        precisions = [UNROUNDED] if group.is_final else []
        if self.model.opset_imports[""] >= FIRST_WIDE_OPSET:
            precisions.append(WIDE)
        has_known_range = all(source.known for source in group.sources)  # so a percentile would change nothing
        return [*precisions, *(self.narrow[:1] if has_known_range else self.narrow)]

    @cached_property
    def _work(self) -> dict[ScaleGroup, float]:
        """The multiply-adds on all feeds that 16 bits in each group would make twice as dear."""
        products = {layer.result_name: self.rounder.statistics.work(layer) for layer in self.layers}
        work = defaultdict[ScaleGroup, float](float)
        for step in self.network.steps:
            groups = self.network.groups_at(step)
            for group in groups:
                work[group] += (
                    products.get(step.site, 0) / len(groups) + _PER_ELEMENT * self.ranges.elements(group).sum()
                )
        return work

    def _variances(self, notable: float) -> dict[ScaleGroup, dict[str, float]]:
        """For each group, the variance that each precision but its first causes in the outputs."""
        groups = list(self.offered)
        is_reached = np.array([self.ranges.elements(group) for group in groups]) > 0
        work_on_a_feed = [int(self._work[group] / is_reached.shape[1]) for group in groups]
        feeds = self.calibration.for_probes(is_reached, work_on_a_feed, fewest_rows=2)

        count = min(len(groups), _MOST_PROBES)
        bounds = [len(groups) * index // count for index in range(count + 1)]
        batches = [groups[start:end] for start, end in pairwise(bounds)]
        probes = [self._probe(batch) for batch in batches]
        measured = measure_effects(self.model, probes, feeds, self.calibration.metrics, self.runtime, notable)

        variances: dict[ScaleGroup, dict[str, float]] = {group: {} for group in groups}
        for batch, effects in zip(batches, measured, strict=True):
            for (precision, rounded), variance in zip(self._by_precision(batch).items(), effects, strict=False):
                for group in rounded:
                    variances[group][precision] = variance / len(rounded)
        return variances

    def _by_precision(self, batch: Sequence[ScaleGroup]) -> dict[str, list[ScaleGroup]]:
        """The groups of the batch that are probed at each precision."""
        groups = defaultdict[str, list[ScaleGroup]](list)
        for group in batch:
            for precision in self.offered[group][1:]:
                groups[precision].append(group)
        return groups

    def _probe(self, batch: Sequence[ScaleGroup]) -> SensitivityProbe:
        sites = [source.site for group in batch for source in group.sources]
        return SensitivityProbe(sites, partial(self._install, batch))

    def _install(self, batch: Sequence[ScaleGroup], taps: Taps) -> ProbeParameters:
        switches = {group: [RoundingSwitch.after(taps, source.name) for source in group.sources] for group in batch}
        probed = self._by_precision(batch)

        def rounding(precision: str) -> Feed:
            setting: dict[str, Array] = {}
            for group in probed[precision]:
                for switch in switches[group]:
                    setting.update(switch.rounding(*self.ranges.levels(group, precision).operands))
            return setting

        neutral = {name: data for own in switches.values() for switch in own for name, data in switch.off.items()}
        return ProbeParameters(neutral, lambda _: map(rounding, probed))
