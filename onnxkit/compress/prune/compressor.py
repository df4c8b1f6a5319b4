"""What pruning offers to the search: a few widths for each prunable group."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import onnx_ir as ir

from onnxkit.analysis.units.structure import PrunableGroup
from onnxkit.compress.prune.prunable import PrunableModel, Removal
from onnxkit.compress.prune.saliency import Ranking, ranked
from onnxkit.compress.prune.sensitivity import WidthStudy
from onnxkit.compress.search.climb import trials_for
from onnxkit.compress.search.compressor import Compressor
from onnxkit.compress.search.frontier import Frontier, PartOption, Selection
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.compress.statistics.probing import measure_effects
from onnxkit.engines.session import Runtime
from onnxkit.errors import OptionError
from onnxkit.terminal import progress

Counts: TypeAlias = Selection[PrunableGroup, int]
"""How many members go from each group."""

_FEWEST_PROBE_ROWS = 1024
_FEWEST_TRIALS = 6
"""Losses are too large to be independent, so the predictions need more correcting than those of roundings."""


@dataclass
class WidthCompressor(Compressor[PrunableGroup, int]):
    """A group's choice is how many members go. They are the ones that its readers miss the least."""

    model: ir.Model
    prunable: PrunableModel
    calibration: Calibration
    runtime: Runtime
    stops_early = False  # the report draws every trial's error

    def apply(self, model: ir.Model, choices: Mapping[PrunableGroup, int]) -> None:
        self.prunable.cut(model, self.removal(choices))

    def frontier(self, notable: float = 0.0) -> Frontier[PrunableGroup, int]:
        return self._frontier

    def most_trials(self) -> int:
        multiply_adds = self.prunable.flops.total / 2 * len(self.calibration.feeds)
        return max(trials_for(multiply_adds), _FEWEST_TRIALS)

    def removal(self, choices: Mapping[PrunableGroup, int]) -> Removal:
        return {group: self._rankings[group].order[:count] for group, count in choices.items() if count}

    def flops_left(self, counts: Counts) -> float:
        return self.prunable.flops.share_left(self.removal(counts.choices))

    def within_flops(self, share: float) -> Counts:
        """The most accurate selection that leaves at most this share. The last step goes only as far as it must."""
        frontier = self._frontier

        def is_enough(counts: Counts) -> bool:
            return self.flops_left(counts) <= share

        needed = bisect_left(range(len(frontier.steps) + 1), True, key=lambda count: is_enough(frontier.after(count)))
        if needed > len(frontier.steps):
            least = math.ceil(1000 * self.flops_left(frontier.end)) / 1000
            raise OptionError(f"pruning cannot leave less than {least:g} of this model's FLOPs")
        if not needed:
            return frontier.start
        earlier, group = frontier.after(needed - 1).options, frontier.steps[needed - 1].part
        candidates = (frontier.choosing({**earlier, group: option}) for option in frontier.options[group])
        return next(filter(is_enough, candidates))

    @cached_property
    def _rankings(self) -> dict[PrunableGroup, Ranking]:
        rankings, refitters = {}, self.prunable.refitters
        with progress("ranking", len(self.prunable.groups), "layer") as bar:
            for group in self.prunable.groups:
                rankings[group] = ranked([(refitters[weight], channels) for weight, channels in group.readers.items()])
                bar.update()
        return rankings

    @cached_property
    def _frontier(self) -> Frontier[PrunableGroup, int]:
        options = {}
        for group, variances in self._variances().items():
            cost_of_one = 1 - self.prunable.flops.share_left(self.removal({group: 1}))
            options[group] = [
                PartOption(count, cost_of_one * (group.size - count), variance)
                for count, variance in {0: 0.0, **variances}.items()
            ]
        return Frontier(options)

    def _variances(self) -> dict[PrunableGroup, dict[int, float]]:
        prunable, calibration = self.prunable, self.calibration
        studies = [WidthStudy(group, prunable.refitters, ranking) for group, ranking in self._rankings.items()]
        if not studies:
            return {}
        sizes = [layer.tensor.size for layer in prunable.readers]
        usual = calibration.for_probes(prunable.rows, sizes, _FEWEST_PROBE_ROWS)
        every_feed_reaches_every_layer = prunable.rows.all()
        feeds, share = calibration.closest_calls(usual) if every_feed_reaches_every_layer else (usual, 1.0)
        measured = measure_effects(
            self.model, [study.probe for study in studies], feeds, calibration.metrics, self.runtime
        )
        return {
            study.group: study.variances([effect * share for effect in effects])
            for study, effects in zip(studies, measured, strict=True)
        }
