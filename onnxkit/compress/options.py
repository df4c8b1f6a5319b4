"""What every pass that learns from data is told, and how much of the error budget it may spend."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.compress.layers import excluded_among
from onnxkit.compress.search.climb import Budget
from onnxkit.compress.statistics.measurements import Measurements
from onnxkit.data.reader import Data
from onnxkit.graph.select import NameList
from onnxkit.io.copy import copy
from onnxkit.metrics.suggestions import metric_hints
from onnxkit.passes import Context, Pass
from onnxkit.verify.claims import Approximate
from onnxkit.verify.executable import Executable

_MOST_RESERVED = 0.5
"""The share of the budget that a later lossy pass may hold back."""


@dataclass(frozen=True)
class CompressionOptions:
    sources: Data = field(default_factory=Data)
    """The calibration data."""
    budget: float | None = None
    exclude: NameList = ()
    later: Pass | None = None
    """A lossy pass that will follow. Its error on the float model is set aside first."""
    share: float = 1.0
    """The share of the budget that this pass may spend, if another search will follow."""
    is_alone: bool = True
    """False in a folder, where a name may be another model's, and a model may have nothing to work on."""
    measured: Measurements | None = None
    """What earlier runs have measured of the same model on the same data. This run adds to it."""

    def claim(self, chosen_by: str | None) -> Approximate:
        return Approximate(self.budget, chosen_by=chosen_by, is_deployed=True, is_on_made_up_data=not self.sources)

    def excluded(self, layers: Sequence[Layer]) -> set[str]:
        """The names of the layers that the user has left out."""
        return excluded_among(layers, self.exclude, self.is_alone)

    def search_budget(self, model: ir.Model, context: Context, has_held_out: bool) -> Budget:
        reference = context.reference
        metrics = reference.conditions.metrics
        follows_a_loss = context.claim is not None or (
            context.generation is not None and context.generation.has_settled
        )
        return Budget(
            self._allowance(model, context),
            metrics.power,
            is_cautious=not has_held_out,
            counts_decisions=metrics.counts_decisions,
            has_floor=follows_a_loss,
        )

    def hints(self, context: Context) -> list[str]:
        """For a search that the budget has held back."""
        reference = context.reference
        if context.generation is not None or not self.sources:
            return []
        return metric_hints(reference.conditions.metrics, reference.expected, reference.layouts)

    def _allowance(self, model: ir.Model, context: Context) -> float:
        if self.budget is None:
            return math.inf
        budget = context.reference.allowance(self.budget)
        if self.later is None:
            return budget * self.share
        converted = copy(model)
        claim = self.later.run(converted, Context(context.conditions)).claim
        assert isinstance(claim, Approximate)
        later_error = context.score(Executable(converted), claim).error
        power = context.reference.conditions.metrics.power
        reserved = min(min(later_error / budget, 1) ** power, _MOST_RESERVED)
        return float(budget * self.share * (1 - reserved) ** (1 / power))
