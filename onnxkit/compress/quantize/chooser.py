"""Searches for the cheapest assignment of schemes that meets a budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import Weight
from onnxkit.compress.options import Trial, search_for
from onnxkit.compress.quantize.costs import SIZE_WEIGHTS, Costs
from onnxkit.compress.quantize.schemes import FLOAT, Assignment, Scheme
from onnxkit.compress.quantize.sensitivity import Sensitivities, allowing_for_wider_inputs
from onnxkit.compress.quantize.summary import Row
from onnxkit.compress.search.climb import Search
from onnxkit.compress.search.frontier import Frontier, Selection
from onnxkit.errors import VerificationError
from onnxkit.metrics.scoring import Score
from onnxkit.passes import Context
from onnxkit.report.section import finite
from onnxkit.terminal import progress

Mix: TypeAlias = Selection[Weight, Scheme]

_ROWS = 8


@dataclass
class Chooser:
    layers: Sequence[Layer]
    variances: Sensitivities
    costs: Costs
    try_out: Callable[[Assignment], Trial]
    _tried: list[tuple[Mix, Trial]] = field(default_factory=list)

    def choose(
        self, budget: float, prefer: str | None, is_cautious: bool, context: Context
    ) -> tuple[Assignment, Trial, list[Row]]:
        """If nothing meets the budget, it gives what came nearest, for the verdict to refuse."""
        variances = allowing_for_wider_inputs(self.variances) if is_cautious else self.variances
        frontier = self.costs.frontier(variances, SIZE_WEIGHTS[prefer])
        work = sum(self.costs.findings.work(layer) for layer in self.layers)

        def measure(mix: Mix) -> Score:
            self._tried.append((mix, trial := self.try_out(self._assignment(mix))))
            bar.update()
            return trial.score

        with progress("confirming", None, "model") as bar:
            search = search_for(measure, budget, work, frontier.start, context, is_cautious)
            search.climb(frontier)
            search.rival(_uniform(frontier))
            if search.best is None:  # a layer that is no quicker is still smaller
                search.climb(frontier := self.costs.frontier(variances, 1))
        if not search.tried:
            raise VerificationError("no scheme that is allowed makes a layer cheaper and keeps the outputs' shapes")
        best = search.best or min(search.tried, key=lambda pair: pair[1])[0]
        trial = next(trial for mix, trial in self._tried if mix is best)
        return self._assignment(best), trial, self._rows(frontier, search, best, trial)

    def _assignment(self, mix: Mix) -> Assignment:
        chosen = {it: scheme.for_layer(it) for weight, scheme in mix.choices.items() for it in weight.layers}
        return dict.fromkeys(self.layers, FLOAT) | chosen

    def _rows(
        self, frontier: Frontier[Weight, Scheme], search: Search[Weight, Scheme], best: Mix, chosen: Trial
    ) -> list[Row]:
        """Those that were run, and evenly spaced others, whose sizes are estimated from the chosen one's."""

        def weight_bytes(mix: Mix) -> int:
            return sum(self.costs.size(*pair) for pair in mix.choices.items())

        def row(mix: Mix, trial: Trial | None) -> Row:
            size = trial.size if trial else chosen.size - weight_bytes(best) + weight_bytes(mix)
            count = sum(len(weight.layers) for weight, scheme in mix.choices.items() if scheme != FLOAT)
            error = finite(trial.score.error) if trial else None
            return Row(mix.threshold, count, size, search.predicted(mix), error, mix is best)

        counts = {math.ceil(len(frontier.steps) * (at + 1) / _ROWS) for at in range(_ROWS)}
        others = (it for it in map(frontier.after, counts) if all(it.differences(mix) for mix, _ in self._tried))
        rows = [*(row(*pair) for pair in self._tried), *(row(mix, None) for mix in others)]
        return sorted((it for it in rows if it.layers), key=lambda it: (it.predicted_error, it.threshold))


def _uniform(frontier: Frontier[Weight, Scheme]) -> Iterator[Mix]:
    """What `--scheme` would give."""
    options = {weight: {it.choice: it for it in each} for weight, each in frontier.options.items()}
    for scheme in dict.fromkeys(scheme for each in options.values() for scheme in each if scheme != FLOAT):
        yield frontier.choosing({weight: each[scheme.nearest([*each])] for weight, each in options.items()})
