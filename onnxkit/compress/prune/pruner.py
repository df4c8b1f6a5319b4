"""The pass that prunes: find the prunable groups, calibrate, choose what goes, refit, cut."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from onnxkit.analysis.weights import weights_of
from onnxkit.compress.layers import named_layers
from onnxkit.compress.options import CompressionOptions
from onnxkit.compress.prune.compressor import Counts, WidthCompressor
from onnxkit.compress.prune.plan import PruningPlan
from onnxkit.compress.prune.prunable import PrunableModel, Removal, observe_readers
from onnxkit.compress.prune.summary import FlopsPoint, PruningSummary
from onnxkit.compress.search.search import search
from onnxkit.compress.search.trials import Trials, run_trial
from onnxkit.compress.statistics.calibration import Calibration, calibrate
from onnxkit.engines.session import Feed
from onnxkit.engines.timing import time_in_turns
from onnxkit.errors import OptionError
from onnxkit.io.copy import copy
from onnxkit.metrics.scoring import Score
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.report.section import finite
from onnxkit.rewrite.record import Refusal
from onnxkit.verify.claims import Approximate, Exact

_TIMED_RUNS = 5
_REASONS_SHOWN = 3
_ESTIMATED_SHARES = [tenths / 10 for tenths in range(1, 10)]


@dataclass(frozen=True)
class _ChosenRemoval:
    removal: Removal
    score: Score | None
    """None if nothing goes."""
    curve: Sequence[FlopsPoint] = ()


@dataclass(frozen=True)
class Prune(Pass):
    options: CompressionOptions
    fixed: PruningPlan | float | None = None
    """A plan, or the share of the FLOPs to keep, which takes the place of the search."""
    name = "the pruning"
    is_lossy = True

    @property
    def claim(self) -> Approximate:
        return self.options.claim("the plan" if isinstance(self.fixed, PruningPlan) else "the pruned model")

    @property
    def follows_lowering(self) -> bool:
        """Heads and channels are easier to follow through whole ops."""
        return False

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if not self.options.sources:  # in a folder, the data is another model's
            return Outcome(False, Exact(), warnings=["the calibration data does not fit it, so it is not pruned"])
        layers = named_layers(model, lambda layer: layer.kind not in ("norm", "stack"))
        weights, excluded = weights_of(layers), self.options.excluded(layers)
        spared = [weight for weight in weights if any(layer.name in excluded for layer in weight.layers)]
        calibration = calibrate(self.options.sources, model, context)
        prunable = observe_readers(model, weights, spared, calibration, context.conditions.runtime)

        if isinstance(self.fixed, PruningPlan):
            chosen = self._planned(self.fixed, model, context, prunable)
        else:
            chosen = self._selected(self.fixed, model, context, prunable, calibration)
        summary = PruningSummary(
            plan=PruningPlan({group.name: indices.tolist() for group, indices in chosen.removal.items()}),
            groups=prunable.groups,
            left_alone=prunable.left_alone,
            calibration=calibration,
            metrics=context.conditions.metrics,
            budget=self.options.budget,
            flops=prunable.flops.share_left(chosen.removal),
            score=chosen.score,
            curve=chosen.curve,
        )
        refusals = [Refusal("pruning", repr(name), reason) for name, reason in prunable.left_alone.items()]
        if not chosen.removal:
            reason = "fits the budget" if prunable.groups else "was found; --verbose says why"
            warning = f"nothing was pruned: no head, neuron or channel that can go {reason}"
            return Outcome(False, Exact(), summary.section(), [warning] if self.fixed is None else [], refusals)

        before = copy(model)
        prunable.cut(model, chosen.removal)
        summary = replace(summary, latency_ms=_latencies(before, copy(model), calibration.feeds[0], context))
        warnings = _overfitting_warnings(prunable, calibration)
        hints = self.options.hints(context) if self.fixed is None and self.options.budget else []
        return Outcome(True, self.claim, summary.section(), warnings, refusals, hints=hints)

    def _planned(self, plan: PruningPlan, model: ir.Model, context: Context, prunable: PrunableModel) -> _ChosenRemoval:
        removal = plan.removal_from(prunable.groups)
        if not removal:
            return _ChosenRemoval(removal, None)
        candidate = copy(model)
        prunable.cut(candidate, removal)
        return _ChosenRemoval(removal, run_trial(candidate, context, self.claim).score)

    def _selected(
        self, flops: float | None, model: ir.Model, context: Context, prunable: PrunableModel, calibration: Calibration
    ) -> _ChosenRemoval:
        """What goes under the share of the FLOPs, or without one under the error budget."""
        if flops is not None and flops < 1 and not prunable.groups:
            last = list(prunable.left_alone.items())[-_REASONS_SHOWN:]
            reasons = "".join(f"; of {name!r}: {reason}" for name, reason in last)
            raise OptionError(f"no head, neuron or channel of this model can go{reasons}")
        compressor = WidthCompressor(model, prunable, calibration, context.conditions.runtime)
        trials = Trials.on(model, compressor.apply, context, self.claim)
        if flops is not None:
            chosen = compressor.within_flops(flops)
            tried = [chosen]
        else:
            budget = self.options.search_budget(model, context, calibration.can_be_fitted)
            climb = search(compressor, trials, budget).climb
            assert climb is not None
            chosen = climb.best or compressor.frontier().start
            tried = [counts for counts, _ in climb.tried]
        removal = compressor.removal(chosen.choices)
        score = trials.run(chosen.choices).score if removal else None
        measured = [(counts, trials.known(counts.choices).score) for counts in tried if any(counts.choices.values())]
        return _ChosenRemoval(removal, score, _curve(compressor, measured, chosen))


def _curve(compressor: WidthCompressor, measured: Sequence[tuple[Counts, Score]], chosen: Counts) -> list[FlopsPoint]:
    """The selections that were run, and others at even steps of the FLOPs."""
    power = compressor.calibration.metrics.power

    def point(counts: Counts, score: Score | None) -> FlopsPoint:
        return FlopsPoint(
            flops=compressor.flops_left(counts),
            predicted_error=counts.variance ** (1 / power),
            measured_error=finite(score.error) if score else None,
            chosen=not counts.differences(chosen),
        )

    least = compressor.flops_left(compressor.frontier().end)
    points = [point(compressor.within_flops(share), None) for share in _ESTIMATED_SHARES if share >= least]
    points += [point(counts, score) for counts, score in measured]
    by_flops = {point.flops: point for point in points}  # a measured point takes an estimated one's place
    return sorted(by_flops.values(), key=lambda point: -point.flops)


def _overfitting_warnings(prunable: PrunableModel, calibration: Calibration) -> list[str]:
    has_enough_rows = all(refitter.moments.rows >= weight.lead.depth for weight, refitter in prunable.refitters.items())
    if calibration.held_out or has_enough_rows:
        return []
    return ["a layer was refitted to fewer rows than it has inputs, so the error on other data will be far larger"]


def _latencies(before: ir.Model, after: ir.Model, feed: Feed, context: Context) -> tuple[float, float]:
    """The milliseconds that each model takes on the feed. Both models are used up."""
    calls = {}
    with ExitStack() as sessions:
        for name, model in {"before": before, "after": after}.items():
            executable = context.finished(model)
            session = sessions.enter_context(executable.opened(context.conditions.runtime, optimize=True))
            calls[name] = partial(session.run, executable.adapted(feed))
        times = time_in_turns(calls, runs=_TIMED_RUNS, warmup=1)
    return times["before"].min_ms, times["after"].min_ms
