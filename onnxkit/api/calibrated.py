"""Runs the passes that learn from data: on a model alone, on one amid those that it generates with, or on a folder."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxkit.api import groups, jobs
from onnxkit.api.options import Options
from onnxkit.api.pipelines import slim_pipeline
from onnxkit.api.sources import executables_in, name_of
from onnxkit.compress.half import Half
from onnxkit.compress.layers import unknown_among
from onnxkit.compress.options import CompressionOptions
from onnxkit.compress.plans import folder_plan, plans_by_file, read_plan
from onnxkit.compress.statistics.feeds import calibration_feeds
from onnxkit.data.reader import Data
from onnxkit.engines.providers import has_onnxruntime
from onnxkit.engines.session import REFERENCE
from onnxkit.errors import OptionError
from onnxkit.interop.source import as_source
from onnxkit.io.clashes import require_apart
from onnxkit.io.folder_copy import FolderCopy
from onnxkit.io.load import PathLike, path_of
from onnxkit.io.save import require_writable, write_text
from onnxkit.metrics.choice import Metrics, checked_budget
from onnxkit.passes import Pass
from onnxkit.pipeline import Pipeline, Result
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.generation.usage import Usage

Steps = Callable[[CompressionOptions, Options, Any], Sequence[Pass]]
"""The lossy passes of one model, given also its stored plan, or None."""


@dataclass(frozen=True)
class Calibrated:
    steps: Steps
    plan_in: Callable[[Mapping[str, Any]], Any]
    """Finds the plan in one model's JSON report."""
    needs_budget: bool

    def run(self, model: Any, output: PathLike | None, options: Options) -> Result:
        started, source, destination = time.perf_counter(), as_source(model), None if output is None else Path(output)
        checked_budget(options.max_error)
        path = path_of(source)
        if options.provider == REFERENCE or not has_onnxruntime():
            raise OptionError("the error is measured in onnxruntime, which comes with the cpu or gpu extra")
        sources, stored = options.calibration_data, options.plan and read_plan(options.plan)
        if options.calibration is not None and not (sources or sources.has_feeds):
            raise OptionError("the calibration data holds no feed")
        require_apart([(path, output)], options.files, [options.save_plan])
        if options.save_plan is not None:
            require_writable(Path(options.save_plan))
        folder = jobs.folder_for(source, destination)
        if folder is not None and destination is not None:
            FolderCopy(folder, destination).require_outside()
        names = folder.names if folder else [name_of(source)]
        plans = dict.fromkeys(names) if options.plan is None else plans_by_file(stored, names)
        is_text = folder is not None or bool(sources.samples.files)
        speaking = (
            replace(options, metric=Metrics.of(options.metric).defaulting_to("kl"), plugins=()) if is_text else options
        )
        usage = self._usage(source, executables_in(folder) if folder else None, speaking, sources)

        if usage is not None and len(names) > 1:
            unknown = unknown_among([usage.models[name].model for name in names], options.exclude)
            usage = replace(usage, warnings=[*usage.warnings, *(f"no model has a layer {it!r}" for it in unknown)])

        def pipeline(name: str, own: Data) -> Pipeline:
            generates = usage is not None and usage.generation_of(name) is not None
            brief = CompressionOptions(own, exclude=options.exclude, is_alone=len(names) == 1)
            settings = speaking if generates else options
            settings = groups.own_options(name, settings, usage, names) if usage else settings
            return self._pipeline(settings, brief, plans.get(name), name in plans)

        if usage is None:
            result = pipeline(names[0], sources.beside(path)).run(source, output)
        else:
            shares = _shares(sources, {name: usage.models[name] for name in names}, usage)
            pipelines = {name: pipeline(name, shares[name]) for name in names}
            result = jobs.finished(
                groups.together(pipelines, usage, folder, options).start(destination, started), destination
            )
        if options.save_plan is not None:
            report = result.report.to_dict()
            each = {name: plan for name, it in report.get("files", {}).items() if (plan := self.plan_in(it))}
            plan = folder_plan(each) if folder else self.plan_in(report)
            write_text(Path(options.save_plan), json.dumps(plan, indent=2) + "\n")
        return result

    def _usage(
        self, source: Any, models: Mapping[str, Executable] | None, options: Options, sources: Data
    ) -> Usage | None:
        """Arrays are the feeds of single models, so with those nothing generates."""
        if sources.has_feeds:
            return Usage(models) if models else None
        is_run = bool(options.verify or self.needs_budget or options.max_error or options.plan or sources)
        samples = sources.samples if sources else options.samples()
        if models:
            return groups.usage_of(models, options, is_run, samples=samples)
        return jobs.lone_usage(source, options, is_run, is_lossy=is_run, samples=samples)

    def _pipeline(self, options: Options, brief: CompressionOptions, plan: Any, is_wanted: bool) -> Pipeline:
        budget = options.max_error or (Metrics.of(options.metric).default_budget if self.needs_budget else None)
        request = replace(options, max_error=None).half_request()
        later = Half(request, options.settings()) if request else None
        steps = self.steps(replace(brief, budget=budget, later=later), options, plan) if is_wanted else []
        # Stored shapes make onnxruntime fuse residuals into norms, with a kernel that is slower than the two ops.
        return slim_pipeline(replace(options, max_error=budget if request else None, plugins=()), steps, shapes="drop")


def _shares(sources: Data, models: Mapping[str, Executable], usage: Usage) -> dict[str, Data]:
    """The data goes to the models that take it. If none does, each says what is wrong with it."""

    def takes(name: str, own: Data) -> bool:
        try:
            return bool(
                usage.generation_of(name) or calibration_feeds(own, models[name].model, FeedMaker(models[name].model))
            )
        except OptionError:
            return False

    each = {name: sources.beside(it.path) for name, it in models.items()}
    takers = [name for name, own in each.items() if len(models) > 1 and takes(name, own)] or [*each]
    return {name: own if name in takers else Data() for name, own in each.items()}
