"""`quantize`: slim, calibrate, equalize, measure, choose, confirm, write."""

from __future__ import annotations

import fnmatch
import importlib.util
import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxkit.api.options import Options
from onnxkit.errors import ModelError, OptionError, VerificationError, unknown_name
from onnxkit.graph.select import NameList, split_names
from onnxkit.interop.source import as_source
from onnxkit.io.clashes import require_apart
from onnxkit.io.load import PathLike, load, path_of
from onnxkit.io.save import require_writable, staged
from onnxkit.passes.frontier import SIZE_WEIGHTS, Assignment, Frontier
from onnxkit.passes.quantize import costs, sensitivity
from onnxkit.passes.quantize.calibration import (
    Calibration,
    Data,
    batch_size,
    calibration_files,
    part,
    read_calibration,
    run_named,
)
from onnxkit.passes.quantize.equalization import equalize
from onnxkit.passes.quantize.layers import FEWEST_WEIGHTS, Layer, count_nested_layers, find_layers
from onnxkit.passes.quantize.lowering import Context
from onnxkit.passes.quantize.observation import input_port, observe, output_port
from onnxkit.passes.quantize.plan import read_plan, write_plan
from onnxkit.passes.quantize.schemes import FLOAT, Choices, Scheme, SchemeSpace, fits, opset_for
from onnxkit.passes.quantize.summary import Outcome, Row, threshold_rows
from onnxkit.passes.quantize.trials import Trial, Trials, at_opset
from onnxkit.pipeline import Job, Result
from onnxkit.report.report import Report
from onnxkit.report.summary import Summary
from onnxkit.runtime.session import REFERENCE, Feed
from onnxkit.terminal import progress
from onnxkit.verify.checker import check
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.reference import Verification

_DEFAULT_BUDGET = 0.05
_PROBE_OPSET, _BLOCKS_OPSET = 11, 21
_MOST_PROBE_WORK = 1e10
"""In multiply-adds. Sensitivity runs the model about twice for each layer."""


def quantize(
    model: Any,
    output: PathLike | None = None,
    *,
    calibration: Data | None = None,
    max_error: float | None = None,
    prefer: str | None = None,
    weights: Choices | None = None,
    activations: Choices | None = None,
    block_sizes: Choices | None = None,
    exclude: NameList = (),
    plan: PathLike | Mapping[str, Any] | None = None,
    save_plan: PathLike | None = None,
    **options: Any,
) -> Result:
    """The cheapest assignment of quantised layers whose outputs stay within `max_error` (relative L2) of the model's.

    `model`, `output` and the further options are those of `slim`, which runs first. `calibration` is an .npz file,
    a folder of them, or feeds. A `plan` replaces the search, and has no budget unless one is given.
    Raises VerificationError if the budget cannot be met. docs/quantization.md has the details.
    """
    started, space = time.perf_counter(), SchemeSpace.of(weights, block_sizes, activations)
    if max_error is not None and not 0 < max_error < math.inf:
        raise OptionError(f"the error budget must be a number above 0, not {max_error}")
    if prefer not in SIZE_WEIGHTS:
        raise OptionError(f"prefer is size or speed, not {prefer!r}")
    if plan is not None and any(it is not None for it in (prefer, weights, activations, block_sizes)):
        raise OptionError("a plan fixes every scheme, so it cannot go with prefer, weights, activations or block sizes")
    if options.get("fp16") or options.get("bf16"):
        raise OptionError("quantisation works on float32, so it cannot go with fp16 or bf16")
    planned = None if plan is None else read_plan(plan)
    settings = Options.of(options)
    if (
        calibration is not None
        and not isinstance(calibration, (str, os.PathLike, Mapping))
        and isinstance(calibration, Iterable)
    ):
        calibration = list(calibration)
    reads = [*settings.files, path_of(plan), *calibration_files(calibration)]
    require_apart([(path_of(model), output)], reads, [save_plan])
    for path in (output, save_plan):
        if path is not None:
            require_writable(Path(path))
    run = _Run(model, settings, calibration, exclude, planned)
    if planned is None:
        outcome = run.search(space, prefer, max_error or _DEFAULT_BUDGET)
    else:
        outcome = run.apply(planned, max_error)
    result = run.finish(outcome, None if output is None else Path(output), started)
    if save_plan is not None:
        write_plan(outcome.trial.assignment, Path(save_plan))
    return result


class _Run:
    """Making it slims, calibrates and equalises."""

    def __init__(
        self, source: Any, options: Options, data: Data | None, exclude: NameList, planned: Mapping[str, Scheme] | None
    ) -> None:
        self._options, provider = options, options.provider
        if provider == REFERENCE or importlib.util.find_spec("onnxruntime") is None:
            raise OptionError("quantisation measures its error in onnxruntime, which comes with the cpu or gpu extra")
        job = Job(as_source(source), options)
        self._files = job.files
        maker = FeedMaker(job.model, options.distinct_dims)
        given = None if data is None else read_calibration(data, job.model, maker)
        every = find_layers(job.model)
        names = _wanted(every, exclude, planned)
        self._candidates, self._slimmed = len(every), job.finish(None)
        with Executable(job.model).opened(provider, optimize=True) as session:
            self._calibration = calibration = Calibration.of(given, session, maker)
            runs = {name: (feed, run_named(session, name, feed)) for name, feed in calibration.checked.items()}
        self._model = at_opset(job.model, 1)
        layers = [layer for layer in every if layer.name in names]
        observed = observe(at_opset(self._model, _PROBE_OPSET), layers, calibration.feeds, provider)
        self._equalized = equalize(self._model, layers, observed)
        self._layers = [layer for layer in find_layers(self._model) if layer.name in names]
        self._context = Context(options.target, observed, self._equalized.smoothings)
        self._trials = Trials(self._model, self._context, runs, provider)

    def search(self, space: SchemeSpace, prefer: str | None, budget: float) -> Outcome:
        opset, target = self._highest_opset(), self._options.target
        offered = {layer: space.schemes(layer, target, opset) for layer in self._layers if self._was_seen(layer)}
        if not offered:
            raise OptionError("on the calibration data, every layer's input is empty, infinite or NaN")
        if not (schemes := {layer: found for layer, found in offered.items() if found}):
            raise OptionError(f"the flags leave no scheme that fits a layer, for the target {target} at opset {opset}")
        probed = at_opset(self._model, _PROBE_OPSET)
        errors = sensitivity.measure(probed, schemes, self._probe_feed(), self._context, self._options.provider)
        is_cautious = not self._calibration.held_out
        feared = sensitivity.allowing_for_wider_inputs(errors) if is_cautious else errors
        frontier, tried = Frontier(feared, self._context, prefer), dict[int, Trial]()
        with progress("confirming", None, "model") as bar:

            def measure(step: int) -> float:
                tried[step] = self._trials.run(dict.fromkeys(self._layers, FLOAT) | frontier.assignment(step))
                bar.update()
                return tried[step].error

            step = frontier.climb(budget, measure, is_cautious)
        if not tried:
            raise VerificationError("no scheme that is allowed makes a layer cheaper and keeps the outputs' shapes")
        step = step or min(tried, key=lambda step: tried[step].error)
        return self._outcome(tried[step], budget, threshold_rows(frontier, tried, step), errors)

    def apply(self, planned: Mapping[str, Scheme], budget: float | None) -> Outcome:
        assignment: Assignment = {layer: planned[layer.name] for layer in self._layers}
        opset, target = self._highest_opset(), self._options.target
        for layer, scheme in assignment.items():
            if scheme != FLOAT and (not fits(layer, scheme, target) or opset_for(layer, scheme, target) > opset):
                known = ", ".join(map(str, [FLOAT, *SchemeSpace().schemes(layer, target, opset)]))
                raise OptionError(f"the plan's layer {layer.name!r} cannot be {scheme}; it can be {known}")
            if scheme != FLOAT and not self._was_seen(layer):
                raise OptionError(f"the plan's layer {layer.name!r} got no finite data during calibration")
        return self._outcome(self._trials.run(assignment), budget, [], {})

    def finish(self, outcome: Outcome, destination: Path | None, started: float) -> Result:
        model, external_data = outcome.trial.model, self._options.external_data
        report = self._report(outcome)
        if report.verification.status == "failed":
            raise VerificationError(report.verification.reason, report)
        if destination is not None:
            with staged(model, destination, external_data) as draft:
                draft.publish(self._files)
            model, report = load(destination), replace(report, after=replace(report.after, size_bytes=draft.size))
        return Result(model, replace(report, seconds=time.perf_counter() - started), True, external_data)

    def _outcome(
        self, trial: Trial, budget: float | None, rows: list[Row], found: sensitivity.Sensitivities
    ) -> Outcome:
        opset = self._model.opset_imports[""]
        return Outcome(trial, budget, self._candidates, self._calibration, self._equalized, opset, rows, found)

    def _report(self, outcome: Outcome) -> Report:
        slimmed, trial, budget = self._slimmed.report, outcome.trial, outcome.budget
        faults, failure = check(trial.model), None
        if (fault := faults.new_since(lambda: check(self._slimmed.model))) is not None:
            failure = f"the result fails the ONNX checker: {fault}"
        elif budget is not None and trial.error > budget:
            what = "the mildest assignment" if outcome.rows else "the plan"
            failure = f"the error budget of {budget:g} cannot be met: {what} has an error of {trial.error:.3g}"
            failure += "; the model draws random numbers, which count as error" * bool(
                Executable(trial.model).random_outputs
            )
        elif not math.isfinite(trial.error):
            failure = "under the plan, an output changes its shape or is not finite"
        warnings = list(slimmed.warnings)
        if self._calibration.is_generated:
            warnings.append("calibrated on generated feeds, so the error on real data may differ; pass --calibration")
        if nested := count_nested_layers(self._model):
            warnings.append(f"{nested} layers inside If, Loop or Scan stay in float")
        verification = Verification(
            "failed" if failure else "passed",
            failure or f"the relative L2 error is {trial.error:.3g}",
            {name: replace(difference, passed=not failure) for name, difference in trial.differences.items()},
            trial.provider,
            [{name: list(np.shape(it)) for name, it in feed.items()} for feed in self._calibration.checked.values()],
        )
        return replace(
            slimmed,
            after=Summary.of(trial.model, trial.size),
            verification=verification,
            checker_passed=faults.first is None,
            warnings=warnings,
            sections=[*slimmed.sections, outcome.section()],
        )

    def _was_seen(self, layer: Layer) -> bool:
        ports = {"embedding": [], "matmul": [input_port(layer)], "conv": [input_port(layer), output_port(layer)]}
        return all(self._context.observed[port].is_usable for port in ports[layer.kind])

    def _highest_opset(self) -> int:
        """An opset that the user names is kept."""
        if self._options.opset is None:
            for opset in (_BLOCKS_OPSET, 13):
                try:
                    return at_opset(self._model, opset).opset_imports[""]
                except OptionError:  # some op has no conversion
                    continue
        return self._model.opset_imports[""]

    def _probe_feed(self) -> Feed:
        """The largest calibration feed, or as many of its samples as are cheap to run."""
        sizes = {name: sum(map(np.size, feed.values())) for name, feed in self._calibration.feeds.items()}
        name = max(sizes, key=lambda name: sizes[name])
        feed = self._calibration.feeds[name]
        if not self._calibration.is_batched or not (count := batch_size(feed)):
            return feed
        typical_work = sum(costs.time_of(layer, FLOAT, self._context) for layer in self._layers)
        work = typical_work * sizes[name] * len(sizes) / sum(sizes.values())
        return part(feed, 0, max(1, int(count * _MOST_PROBE_WORK / max(work, 1))))


def _wanted(layers: Sequence[Layer], exclude: NameList, planned: Mapping[str, Scheme] | None) -> set[str]:
    """The names of the layers to work on. A plan leaves alone those that it does not name."""
    if not layers:
        raise ModelError(
            "there is nothing to quantise: the main graph has no MatMul, Gemm, Conv or embedding table "
            f"with {FEWEST_WEIGHTS} or more constant, finite float32 weights"
        )
    known = {layer.name: layer for layer in layers}
    for name in (name for name in planned or () if name not in known):
        raise unknown_name("layer", name, known)
    wanted = set(known if planned is None else planned)
    for word in split_names(exclude, known):
        found = {name for name, layer in known.items() if word == name or _matches(layer, word)}
        if not found:
            raise unknown_name("layer", word, known)
        wanted -= found
    if not wanted:
        raise OptionError("every layer is left out, so there is nothing to quantise")
    return wanted


def _matches(layer: Layer, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for name in (layer.name, layer.op, layer.weight_name, layer.product))
