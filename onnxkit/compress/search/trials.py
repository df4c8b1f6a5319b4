"""Builds and runs the models that a search wants to know about."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic

import onnx_ir as ir

from onnxkit.compress.search.frontier import Choice, Part
from onnxkit.io.copy import copy
from onnxkit.io.write import SingleFile
from onnxkit.metrics.scoring import Score
from onnxkit.passes import Context
from onnxkit.verify.claims import Approximate


@dataclass(frozen=True)
class TrialResult:
    size: int
    """The size of the model's file, in bytes."""
    score: Score
    limit: float = math.inf
    """An error above this may be known only from the first feed that showed it."""


def run_trial(candidate: ir.Model, context: Context, claim: Approximate, limit: float = math.inf) -> TrialResult:
    """What the final verdict will measure if the current pass chooses this candidate, which is used up."""
    finished = context.finished(candidate)
    return TrialResult(SingleFile(candidate).size, context.score(finished, claim, limit), limit)


class Trials(Generic[Part, Choice]):
    """Remembers every result, so that no model is built twice."""

    def __init__(self, evaluate: Callable[[Mapping[Part, Choice], float], TrialResult]) -> None:
        """`evaluate` takes the choices and a limit."""
        self._evaluate = evaluate
        self.results: dict[frozenset[tuple[Part, Choice]], TrialResult] = {}
        self.on_trial: Callable[[], object] = lambda: None

    @classmethod
    def on(
        cls,
        model: ir.Model,
        apply: Callable[[ir.Model, Mapping[Part, Choice]], None],
        context: Context,
        claim: Approximate,
    ) -> Trials[Part, Choice]:
        """Trials on copies of the model, which must not change while they are in use."""

        def evaluate(choices: Mapping[Part, Choice], limit: float) -> TrialResult:
            candidate = copy(model)
            apply(candidate, choices)
            return run_trial(candidate, context, claim, limit)

        return cls(evaluate)

    def run(self, choices: Mapping[Part, Choice], limit: float = math.inf) -> TrialResult:
        key = frozenset(choices.items())
        known = self.results.get(key)
        if known is None or known.limit < known.score.error <= limit:
            self.results[key] = self._evaluate(choices, limit)
            self.on_trial()
        return self.results[key]

    def known(self, choices: Mapping[Part, Choice]) -> TrialResult:
        """The result of an earlier trial, however early that stopped."""
        return self.results[frozenset(choices.items())]
