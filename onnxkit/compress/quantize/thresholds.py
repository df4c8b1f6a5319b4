"""The report's figures on a search: how size and error move with the threshold, and each layer's sensitivity."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

from onnxkit.analysis.weights import Weight
from onnxkit.compress.quantize.costs import SchemeCosts
from onnxkit.compress.quantize.schemes import FLOAT, Assignment, Scheme
from onnxkit.compress.quantize.sensitivity import Sensitivities
from onnxkit.compress.search.climb import Climb
from onnxkit.compress.search.frontier import Frontier, Selection
from onnxkit.compress.search.trials import TrialResult, Trials
from onnxkit.report.section import finite

Mix: TypeAlias = Selection[Weight, Scheme]

_ESTIMATED_ROWS = 8


@dataclass(frozen=True)
class ThresholdRow:
    threshold: float
    layers: int
    size_bytes: int
    predicted_error: float
    measured_error: float | None
    chosen: bool


def threshold_rows(
    frontier: Frontier[Weight, Scheme],
    climb: Climb[Weight, Scheme],
    trials: Trials[Weight, Scheme],
    chosen: Mix,
    costs: SchemeCosts,
) -> list[ThresholdRow]:
    """The mixes that were run, and evenly spaced others, whose sizes are estimated from the chosen one's."""

    def weight_bytes(mix: Mix) -> int:
        return sum(costs.size(weight, scheme) for weight, scheme in mix.choices.items())

    other_bytes = trials.known(chosen.choices).size - weight_bytes(chosen)

    def row(mix: Mix, trial: TrialResult | None) -> ThresholdRow:
        return ThresholdRow(
            threshold=mix.threshold,
            layers=sum(len(weight.layers) for weight, scheme in mix.choices.items() if scheme != FLOAT),
            size_bytes=trial.size if trial else other_bytes + weight_bytes(mix),
            predicted_error=climb.predicted_error(mix),
            measured_error=finite(trial.score.error) if trial else None,
            chosen=mix is chosen,
        )

    tried = [mix for mix, _ in climb.tried]
    rows = [row(mix, trials.known(mix.choices)) for mix in tried]
    counts = {math.ceil(len(frontier.steps) * (number + 1) / _ESTIMATED_ROWS) for number in range(_ESTIMATED_ROWS)}
    for mix in map(frontier.after, counts):
        if all(mix.differences(other) for other in tried):
            rows.append(row(mix, None))
    return sorted((row for row in rows if row.layers), key=lambda row: (row.predicted_error, row.threshold))


def only_row(assignment: Assignment, trial: TrialResult) -> ThresholdRow:
    """For a search that ended with its first trial, and so has predicted nothing else."""
    layers, error = sum(scheme != FLOAT for scheme in assignment.values()), trial.score.error
    return ThresholdRow(math.inf, layers, trial.size, error, error, chosen=True)


def errors_by_layer(sensitivities: Sensitivities, power: int) -> dict[str, dict[str, float]]:
    """By the names of each layer and scheme, the error with all other layers in float."""
    return {
        layer.name: {str(scheme.for_layer(layer)): variance ** (1 / power) for scheme, variance in variances.items()}
        for weight, variances in sensitivities.items()
        for layer in weight.layers
    }
