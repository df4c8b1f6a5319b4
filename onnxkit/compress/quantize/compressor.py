"""What quantisation offers to the search: a few schemes for each weight."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from onnxkit.analysis.weights import Weight
from onnxkit.compress.quantize.costs import SIZE_WEIGHTS, SchemeCosts
from onnxkit.compress.quantize.offers import UNREACHED, SchemeOffers
from onnxkit.compress.quantize.schemes import FLOAT, Scheme, SchemeSpace, assignment_of
from onnxkit.compress.quantize.sensitivity import (
    Sensitivities,
    allowing_for_wider_inputs,
    guess_sensitivities,
    measure_sensitivities,
)
from onnxkit.compress.quantize.writer import SchemeWriter
from onnxkit.compress.search.climb import MANY_TRIALS, trials_for
from onnxkit.compress.search.compressor import Compressor
from onnxkit.compress.search.frontier import Frontier, Selection
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.engines.session import Runtime

_LEAST_VARIANCE = {4: 0.04, 8: 0.0004}
"""By the bits, what rounding a few layers does to their results. A whole model seldom does better."""


@dataclass
class SchemeCompressor(Compressor[Weight, Scheme]):
    model: ir.Model
    offers: SchemeOffers
    space: SchemeSpace
    prefer: str | None
    writer: SchemeWriter
    calibration: Calibration
    runtime: Runtime
    sensitivities: Sensitivities = field(default_factory=dict)
    """What `frontier` has measured."""

    def apply(self, model: ir.Model, choices: Mapping[Weight, Scheme]) -> None:
        self.writer.write(model, assignment_of(self.offers.layers, choices))

    def cheapest(self, variance: float) -> Mapping[Weight, Scheme] | None:
        if self.most_trials() == MANY_TRIALS:  # the whole search is quick, and may find a far better mix for its cost
            return None
        bits = min(scheme.bits for schemes in self._offered.values() for scheme in schemes)
        if _LEAST_VARIANCE[bits] > variance:
            return None
        guessed = guess_sensitivities(self._offered, self.writer.rounder, self.offers.target, self.runtime.threads)
        return self.costs.frontier(guessed, SIZE_WEIGHTS[self.prefer]).within(math.inf).choices

    def frontier(self, notable: float = 0.0) -> Frontier[Weight, Scheme]:
        rounder, target = self.writer.rounder, self.offers.target
        self.sensitivities = measure_sensitivities(
            self.model, self._offered, self.calibration, rounder, target, self.runtime, notable
        )
        for weight in self._offered:
            if weight not in self.sensitivities:
                self.offers.obstacles |= dict.fromkeys(weight.layers, UNREACHED)
        return self._frontier(SIZE_WEIGHTS[self.prefer])

    def fallback_frontier(self) -> Frontier[Weight, Scheme]:
        """Only size counts here, since a layer that is no quicker is still smaller."""
        return self._frontier(size_weight=1)

    def most_trials(self) -> int:
        return trials_for(sum(map(self.offers.statistics.work, self.offers.layers)))

    def uniform_selections(self, frontier: Frontier[Weight, Scheme]) -> Iterator[Selection[Weight, Scheme]]:
        """What `--scheme` would give, for each scheme."""
        options = {weight: {option.choice: option for option in own} for weight, own in frontier.options.items()}
        for scheme in dict.fromkeys(scheme for own in options.values() for scheme in own if scheme != FLOAT):
            yield frontier.choosing({weight: own[scheme.nearest([*own])] for weight, own in options.items()})

    @cached_property
    def _offered(self) -> dict[Weight, list[Scheme]]:
        return self.offers.within(self.space, needs_data=True)

    @cached_property
    def costs(self) -> SchemeCosts:
        return SchemeCosts(self.offers.statistics, self.offers.target, self.calibration.is_decoding)

    def _frontier(self, size_weight: float) -> Frontier[Weight, Scheme]:
        variances = self.sensitivities if self.calibration.held_out else allowing_for_wider_inputs(self.sensitivities)
        return self.costs.frontier(variances, size_weight)
