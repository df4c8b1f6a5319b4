"""How much of an error budget one pass may spend, and the search that spends it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.compress.layers import excluded_among
from onnxkit.compress.search.climb import Search, trials_for
from onnxkit.compress.search.frontier import Choice, Part, Selection
from onnxkit.data.reader import Data
from onnxkit.graph.select import NameList
from onnxkit.io.copy import copy
from onnxkit.io.write import SingleFile
from onnxkit.metrics.scoring import Score
from onnxkit.passes import Context, Pass
from onnxkit.verify.claims import Approximate
from onnxkit.verify.executable import Executable
from onnxkit.verify.generation.reference import Generation

_MOST_RESERVED = 0.5
"""The share of the budget that a later lossy pass may hold back."""


@dataclass(frozen=True)
class Trial:
    """A model that was written and run."""

    size: int
    opset: int
    score: Score


@dataclass(frozen=True)
class CompressionOptions:
    """What every pass that learns from data is told."""

    sources: Data = field(default_factory=Data)
    budget: float | None = None
    exclude: NameList = ()
    later: Pass | None = None
    """A lossy pass that will follow. Its error on the float model is set aside first."""
    share: float = 1.0
    """Of the budget, if another search will follow."""
    is_alone: bool = True
    """In a folder, a name may be another model's, and a model may have nothing to work on."""

    def claim(self, chosen_by: str | None) -> Approximate:
        return Approximate(self.budget, chosen_by=chosen_by, is_deployed=True, is_on_made_up_data=not self.sources)

    def excluded(self, layers: Sequence[Layer]) -> set[str]:
        return excluded_among(layers, self.exclude, self.is_alone)

    def allowance(self, model: ir.Model, context: Context) -> float:
        if self.budget is None:
            return math.inf
        budget, power = context.reference.allowance(self.budget), context.reference.conditions.metrics.power
        if self.later is None:
            return budget * self.share
        outcome = self.later.run(trial := copy(model), Context(context.conditions))
        assert isinstance(outcome.claim, Approximate)
        share = min(context.score(Executable(trial), outcome.claim).error / budget, 1) ** power
        return float(budget * self.share * (1 - min(share, _MOST_RESERVED)) ** (1 / power))


def trial_of(candidate: ir.Model, context: Context, claim: Approximate, limit: float = math.inf) -> Trial:
    """The candidate is used up. Past `limit`, its error is known only from the feed that shows it."""
    finished = context.finished(candidate)
    return Trial(SingleFile(candidate).size, candidate.opset_imports[""], context.score(finished, claim, limit))


def search_for(
    measure: Callable[[Selection[Part, Choice]], Score],
    budget: float,
    work: float,
    unchanged: Selection[Part, Choice] | None,
    context: Context,
    is_cautious: bool,
) -> Search[Part, Choice]:
    """`work` is in multiply-adds. `unchanged` is tried first if earlier passes, or other models, have an error."""

    reference = context.reference
    has_floor = context.claim is not None or (isinstance(reference, Generation) and reference.has_settled)
    floor = min(measure(unchanged).upper_bound, budget) if has_floor and unchanged is not None else 0.0
    return Search(measure, budget, reference.conditions.metrics.power, trials_for(work), floor, is_cautious)
