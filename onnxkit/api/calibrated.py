"""What `quantize` and `prune` share: the data, the budget and the stored plans of the passes that learn from data."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxkit.api.jobs import Job, for_generation, workloads_of
from onnxkit.api.options import Options
from onnxkit.api.pipelines import slim_pipeline
from onnxkit.compress.half import Half
from onnxkit.compress.layers import unknown_among
from onnxkit.compress.options import CompressionOptions
from onnxkit.compress.plans import folder_plan, plans_by_file, read_plan
from onnxkit.compress.statistics.feeds import calibration_feeds
from onnxkit.compress.statistics.measurements import Measurements
from onnxkit.data.reader import Data
from onnxkit.engines.providers import has_onnxruntime
from onnxkit.engines.session import REFERENCE
from onnxkit.errors import OptionError
from onnxkit.interop.source import as_source
from onnxkit.io.clashes import require_apart
from onnxkit.io.load import PathLike, path_of
from onnxkit.io.save import write_text
from onnxkit.passes import Pass
from onnxkit.pipeline import Pipeline, Result, Run
from onnxkit.report.report import Report
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.workloads.bundle import Bundle
from onnxkit.workloads.discovery import Workloads

Steps = Callable[[CompressionOptions, Options, Any], Sequence[Pass]]
"""The lossy passes of one model, given also its stored plan, or None."""


@dataclass(frozen=True)
class Calibrated:
    steps: Steps
    plan_in: Callable[[Mapping[str, Any]], Any]
    """Finds the plan in one model's JSON report."""
    needs_budget: Callable[[Options], bool]
    """Whether the options leave something to search for."""
    retarget: Callable[[Options, Any], tuple[Options, Sequence[str]]] = lambda options, plan: (options, ())
    """Gives one model another target if its options or its plan need that, with warnings that say so."""

    def run(self, model: Any, output: PathLike | None, options: Options) -> Result:
        source = as_source(model)
        stored = None if options.plan is None else read_plan(options.plan)
        require_apart([(path_of(source), output)], options.files, [options.save_plan])
        job = Job.of(source, output, options)
        plans = None if options.plan is None else plans_by_file(stored, job.bundle.names)
        result = self.start(job, self.workloads(job), plans=plans).finish()
        if options.save_plan is not None:
            plan = self._plan_of(result.report, job.bundle)
            write_text(Path(options.save_plan), json.dumps(plan, indent=2) + "\n")
        return result

    def workloads(self, job: Job) -> Workloads:
        bundle, data = job.bundle, job.options.calibration_data
        options = for_generation(job.options, bundle, bool(data.samples.files))
        _require_usable(options)
        if data.has_feeds:  # arrays are the feeds of single models, so with those nothing generates
            workloads = Workloads(bundle.models) if bundle.folder else Workloads()
        else:
            is_run = bool(data) or any(self._is_run(options.for_file(name)) for name in bundle.names)
            workloads = workloads_of(bundle, options, is_run, is_lossy=is_run, samples=data.samples if data else None)
        if len(bundle.names) > 1:
            unknown = unknown_among([executable.model for executable in bundle.models.values()], options.exclude)
            workloads.warnings += [f"no model has a layer {name!r}" for name in unknown]
        return workloads

    def start(
        self,
        job: Job,
        workloads: Workloads,
        measured: Mapping[str, Measurements] | None = None,
        plans: Mapping[str, Any] | None = None,
    ) -> Run:
        """With `plans`, a model that has none stays as it is."""
        bundle, data, pipelines = job.bundle, job.options.calibration_data, {}
        for name, own_data in _shares(data, bundle, workloads).items():
            own = job.options_of(name)
            if workloads.generation_of(name):
                own = for_generation(own, bundle, bool(data.samples.files))
            compression = CompressionOptions(
                own_data, exclude=own.exclude, is_alone=len(bundle.names) == 1, measured=(measured or {}).get(name)
            )
            plan, is_wanted = (None, True) if plans is None else (plans.get(name), name in plans)
            pipelines[name] = self._pipeline(own, compression, plan, is_wanted)
        return job.start(pipelines, workloads)

    def _is_run(self, options: Options) -> bool:
        """Whether a model with these options is verified or measured."""
        is_measured = self.needs_budget(options) or options.max_error or options.plan or options.half_request()
        return options.verify or bool(is_measured)

    def _pipeline(self, options: Options, compression: CompressionOptions, plan: Any, is_wanted: bool) -> Pipeline:
        options, warnings = self.retarget(options, plan)
        budget = options.metrics.common_budget if self.needs_budget(options) else options.budget
        request = replace(options, max_error=None).half_request()
        later = Half(request, options.settings()) if request else None
        steps = self.steps(replace(compression, budget=budget, later=later), options, plan) if is_wanted else []
        # Stored shapes make onnxruntime fuse residuals into norms, with a kernel that is slower than the two ops.
        if request and budget:  # half precision alone would otherwise be held to a tolerance
            options = replace(
                options, max_error=options.max_error or budget, metric=options.metrics.defaulting_to("l2")
            )
        pipeline = slim_pipeline(options, steps, stores="types")
        conditions = replace(pipeline.conditions, warnings=[*pipeline.conditions.warnings, *warnings])
        return replace(pipeline, conditions=conditions)

    def _plan_of(self, report: Report, bundle: Bundle) -> Any:
        data = report.to_dict()
        if bundle.folder is None:
            return self.plan_in(data)
        plans = {name: self.plan_in(own) for name, own in data["files"].items()}
        return folder_plan({name: plan for name, plan in plans.items() if plan})


def _require_usable(options: Options) -> None:
    if options.provider == REFERENCE or not has_onnxruntime():
        raise OptionError("the error is measured in onnxruntime, which comes with the cpu or gpu extra")
    data = options.calibration_data
    if options.calibration is not None and not (data or data.has_feeds):
        raise OptionError("the calibration data holds no feed")


def _shares(data: Data, bundle: Bundle, workloads: Workloads) -> dict[str, Data]:
    """The data goes to the models that take it. If none does, each gets it, and says what is wrong with it."""
    offered = {name: data.beside(path_of(source)) for name, source in bundle.sources.items()}
    if len(offered) == 1:
        return offered

    def takes(name: str) -> bool:
        model = bundle.models[name].model
        try:
            return bool(workloads.generation_of(name) or calibration_feeds(offered[name], model, FeedMaker(model)))
        except OptionError:
            return False

    takers = list(filter(takes, offered)) or list(offered)
    return {name: own if name in takers else Data() for name, own in offered.items()}
