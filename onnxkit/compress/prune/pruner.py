"""The pass: find the pools, calibrate, rank their units, measure, choose, refit, cut."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.units.structure import Pool, Structure
from onnxkit.analysis.weights import Weight, weights_of
from onnxkit.compress.layers import named_layers
from onnxkit.compress.options import CompressionOptions, trial_of
from onnxkit.compress.prune.chooser import Chooser, Counts, Removal
from onnxkit.compress.prune.costs import Costs
from onnxkit.compress.prune.plan import Plan
from onnxkit.compress.prune.refitting import Reader
from onnxkit.compress.prune.saliency import ranked
from onnxkit.compress.prune.sensitivity import Study
from onnxkit.compress.prune.summary import Point, Summary
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.compress.statistics.observation import input_port, moments_of, observe, watching_inputs
from onnxkit.compress.statistics.probing import effects
from onnxkit.engines.timing import time_in_turns
from onnxkit.errors import OptionError
from onnxkit.io.copy import copy
from onnxkit.metrics.scoring import Score
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.rewrite import VERBATIM, Rewriter
from onnxkit.rewrite.record import Refusal
from onnxkit.terminal import progress
from onnxkit.verify.claims import Approximate, Exact

_FEWEST_PROBE_ROWS = 1024
_TIMED_RUNS = 5
_REASONS_SHOWN = 3


@dataclass(frozen=True)
class Prune(Pass):
    brief: CompressionOptions
    fixed: Plan | float | None = None
    """Takes the place of the search. A number is the share of the FLOPs to keep."""
    name = "the pruning"
    is_lossy = True

    @property
    def claim(self) -> Approximate:
        return self.brief.claim("the plan" if isinstance(self.fixed, Plan) else "the pruned model")

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if not self.brief.sources:  # in a folder, the data is another model's
            return Outcome(False, Exact(), warnings=["the calibration data does not fit it, so it is not pruned"])
        job = _Job(self, model, context)
        summary = job.finish()
        refusals = [Refusal("pruning", repr(name), reason) for name, reason in summary.left_alone.items()]
        if summary.score is not None:
            return Outcome(True, self.claim, summary.section(), job.warnings, refusals)
        reason = "fits the budget" if summary.pools else "was found; --verbose says why"
        warnings = [f"nothing was pruned: no head, neuron or channel that can go {reason}"] * (self.fixed is None)
        return Outcome(False, Exact(), summary.section(), warnings, refusals)


class _Job:
    def __init__(self, options: Prune, model: ir.Model, context: Context) -> None:
        self._options, self._model, self._context, self._runtime = options, model, context, context.conditions.runtime
        layers = named_layers(model, lambda layer: layer.kind != "norm")
        weights, excluded = weights_of(layers), options.brief.excluded(layers)
        self._calibration = calibration = Calibration.of(options.brief.sources, model, context)
        with Rewriter(model, VERBATIM) as rewriter:
            spared = [it for it in weights if not excluded.isdisjoint(layer.name for layer in it.layers)]
            self._structure = structure = Structure(rewriter, weights, spared)
            read = [*dict.fromkeys(weight for pool in structure.pools for weight in pool.readers)]
            watched = [layer for weight in read for layer in weight.layers]
            observed = observe(model, watching_inputs(watched), calibration.feeds, self._runtime) if read else {}
            self._rows = np.array([observed[input_port(layer)].rows for layer in watched])
            rows = float(self._rows[:, 0].mean()) if watched else 1.0
            self._costs = Costs(rewriter, structure, calibration.feeds[0], rows)
        self._sizes = [layer.tensor.size for layer in watched]
        self._readers = {it: Reader(it, found) for it in read if (found := moments_of(it, observed)) and found.gram}
        self._left_alone = {weight.lead.name: reason for weight, reason in structure.obstacles()}
        self._pools = [*self._prunable()]

    def finish(self) -> Summary:
        fixed, points = self._options.fixed, list[Point]()
        if isinstance(fixed, float) and fixed < 1 and not self._pools:
            reasons = "".join(f"; of {name!r}: {it}" for name, it in [*self._left_alone.items()][-_REASONS_SHOWN:])
            raise OptionError(f"no head, neuron or channel of this model can go{reasons}")
        if isinstance(fixed, Plan):
            removal: Removal = fixed.places_in(self._pools)
            score = self._tried(removal) if removal else None
        else:
            chooser = self._chooser()
            counts = chooser.within_flops(fixed) if fixed else self._searched(chooser)
            score = chooser.score(counts) if (removal := chooser.removal(counts)) else None
            points = chooser.points(counts)
        plan = Plan({pool.name: places.tolist() for pool, places in removal.items()})
        facts = self._calibration, self._context.conditions.metrics, self._options.brief.budget
        summary = Summary(plan, self._pools, self._left_alone, *facts, self._costs.share(removal), score, points=points)
        if not removal:
            return summary
        before = copy(self._model)
        self._cut(self._model, removal)
        return replace(summary, latency_ms=self._latency(before, copy(self._model)))

    @property
    def warnings(self) -> list[str]:
        if self._calibration.held_out or all(it.moments.rows >= it.weight.lead.depth for it in self._readers.values()):
            return []
        return ["a layer was refitted to fewer rows than it has inputs, so the error on other data will be far larger"]

    def _prunable(self) -> Iterator[Pool]:
        for pool in self._structure.pools:
            if reason := next(filter(None, map(self._obstacle, pool.readers)), None):
                self._left_alone[pool.name] = reason
            elif len(pool.units) <= pool.step:
                self._left_alone[pool.name] = f"it has only {len(pool.units)} {pool.kind}"
            else:
                yield pool

    def _obstacle(self, weight: Weight) -> str | None:
        if weight not in self._readers:
            return f"{weight.lead.name!r}, which reads it, got no finite data or is too wide to refit"
        is_finite = np.isfinite(weight.lead.matrix()).all()
        return None if is_finite else f"the weights of {weight.lead.name!r}, which reads it, are not finite"

    def _chooser(self) -> Chooser:
        studies, calibration = [], self._calibration
        with progress("ranking", len(self._pools), "layer") as bar:
            for pool in self._pools:
                ranking = ranked([(self._readers[weight], channels) for weight, channels in pool.readers.items()])
                studies.append(Study(pool, self._readers, ranking))
                bar.update()
        variances = {}
        if studies:
            usual = calibration.for_probes(self._rows, self._sizes, _FEWEST_PROBE_ROWS)
            feeds, share = calibration.closest_calls(usual) if self._rows.all() else (usual, 1.0)
            found = effects(self._model, [it.probe for it in studies], feeds, calibration.metrics, self._runtime)
            variances = {
                it.pool: it.variances([effect * share for effect in each])
                for it, each in zip(studies, found, strict=True)
            }
        rankings = {it.pool: it.ranking for it in studies}
        return Chooser(rankings, variances, self._costs, self._tried, calibration.metrics.power)

    def _searched(self, chooser: Chooser) -> Counts:
        budget, work = self._options.brief.allowance(self._model, self._context), self._costs.total / 2
        return chooser.within_error(
            budget, work * len(self._calibration.feeds), not self._calibration.held_out, self._context
        )

    def _tried(self, removal: Removal) -> Score:
        self._cut(candidate := copy(self._model), removal)
        return trial_of(candidate, self._context, self._options.claim).score

    def _cut(self, model: ir.Model, removal: Removal) -> None:
        is_gone, weights, shifts = self._structure.gone(removal), {}, {}
        for weight in dict.fromkeys(weight for pool in removal for weight in pool.readers):
            reader = self._readers[weight]
            refit = reader.without(np.flatnonzero(is_gone[self._structure.trace.read[weight][0]]))
            weights[weight.lead.weight.name or ""] = reader.stored(refit)
            if refit.shift is not None:
                shifts[weight.lead.result.name or ""] = refit.shift
        with Rewriter(model, VERBATIM) as rewriter:
            self._structure.cut(rewriter, is_gone, weights, shifts)

    def _latency(self, *models: ir.Model) -> tuple[float, float]:
        calls = {}
        with ExitStack() as stack:
            for name, executable in zip(("before", "after"), map(self._context.finished, models), strict=True):
                session = stack.enter_context(executable.opened(self._runtime, optimize=True))
                calls[name] = partial(session.run, executable.adapted(self._calibration.feeds[0]))
            before, after = time_in_turns(calls, runs=_TIMED_RUNS, warmup=1).values()
        return before.min_ms, after.min_ms
