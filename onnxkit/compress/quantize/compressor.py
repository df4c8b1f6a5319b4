"""What quantisation offers to the search: a few schemes for each weight."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from onnxkit.analysis.weights import Weight
from onnxkit.compress.quantize.costs import SIZE_WEIGHTS, SchemeCosts
from onnxkit.compress.quantize.offers import UNREACHED, SchemeOffers
from onnxkit.compress.quantize.schemes import FLOAT, Scheme, SchemeSpace, assignment_of
from onnxkit.compress.quantize.sensitivity import Sensitivities, allowing_for_wider_inputs, measure_sensitivities
from onnxkit.compress.quantize.writer import SchemeWriter
from onnxkit.compress.search.climb import trials_for
from onnxkit.compress.search.compressor import Compressor
from onnxkit.compress.search.frontier import Frontier, Selection
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.engines.session import Runtime


@dataclass
class SchemeCompressor(Compressor[Weight, Scheme]):
    model: ir.Model
    offers: SchemeOffers
    space: SchemeSpace
    prefer: str | None
    writer: SchemeWriter
    calibration: Calibration
    runtime: Runtime

    def apply(self, model: ir.Model, choices: Mapping[Weight, Scheme]) -> None:
        self.writer.write(model, assignment_of(self.offers.layers, choices))

    def frontier(self) -> Frontier[Weight, Scheme]:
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
    def sensitivities(self) -> Sensitivities:
        offered = self.offers.within(self.space, needs_data=True)
        rounder, target = self.writer.rounder, self.offers.target
        found = measure_sensitivities(self.model, offered, self.calibration, rounder, target, self.runtime)
        for weight in offered:
            if weight not in found:
                self.offers.obstacles |= dict.fromkeys(weight.layers, UNREACHED)
        return found

    @cached_property
    def costs(self) -> SchemeCosts:
        return SchemeCosts(self.offers.statistics, self.offers.target, self.calibration.is_decoding)

    def _frontier(self, size_weight: float) -> Frontier[Weight, Scheme]:
        variances = self.sensitivities if self.calibration.held_out else allowing_for_wider_inputs(self.sensitivities)
        return self.costs.frontier(variances, size_weight)
