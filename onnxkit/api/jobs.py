"""What every command does around its passes: it finds the bundle, its destination, and how its models are run."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxkit.api.options import Options
from onnxkit.api.pipelines import slim_pipeline
from onnxkit.api.sources import executable_of
from onnxkit.api.static import StaticPlan
from onnxkit.data.samples import Samples
from onnxkit.errors import ModelError, OptionError, unknown_name
from onnxkit.interop.source import as_source
from onnxkit.io.clashes import is_directly_in, require_apart
from onnxkit.io.companions import Companions
from onnxkit.io.load import ModelSource, PathLike, path_of
from onnxkit.io.naming import is_model_name
from onnxkit.io.save import require_writable
from onnxkit.metrics.choice import Metrics
from onnxkit.pipeline import Pipeline, Result, Run
from onnxkit.pipeline.destinations import CopiedFolder, Destination, destination_of
from onnxkit.verify.executable import Executable
from onnxkit.workloads.bundle import Bundle
from onnxkit.workloads.decode.decoding import pads_right
from onnxkit.workloads.decode.wiring import may_generate
from onnxkit.workloads.discovery import Workloads


@dataclass(frozen=True)
class Job:
    bundle: Bundle
    destination: Destination | None
    static: StaticPlan
    started: float = field(default_factory=time.perf_counter)

    @classmethod
    def of(
        cls, source: ModelSource | Bundle, output: PathLike | None, options: Options, may_be_in_place: bool = False
    ) -> Job:
        """A bad destination fails here, and not after the work."""
        bundle = source if isinstance(source, Bundle) else Bundle.of(source)
        for name in options.by_file:
            if name not in bundle.names:
                raise unknown_name("model", name, bundle.names)
        destination = None if output is None else destination_of(bundle.folder, output, may_be_in_place)
        if options.save_plan is not None:
            plan = Path(options.save_plan)
            if isinstance(destination, CopiedFolder) and is_directly_in(plan, destination.path):
                destination = replace(destination, further_files=[plan.name])
            else:
                require_writable(plan)
        static = StaticPlan.of(bundle, options)
        if static.step is not None and isinstance(destination, CopiedFolder):
            destination = replace(destination, further_models=static.step.made.names)
        elif static.step is not None and destination is not None:
            raise OptionError("a static decoder takes the place of its original, so name another folder with -o")
        if destination is not None:
            destination.require_writable()
        return cls(bundle, destination, static)

    @property
    def options(self) -> Options:
        """Those that are left for each model's own passes."""
        return self.static.options

    def options_of(self, name: str) -> Options:
        """The options for one model. onnxruntime-genai runs only one decoder, so the others are for onnxruntime."""
        options = self.options
        if self.static.step is not None:
            options = self.static.options_of(name, self.bundle.models[name].model)
        options = options.for_file(name)
        if not options.shares_cache:
            return options
        from onnxkit.passes.genai.config import main_decoder

        is_for_genai = main_decoder(self.bundle.models) in (name, None)
        return options if is_for_genai else replace(options, target="onnxruntime")

    def start(self, pipelines: Mapping[str, Pipeline], workloads: Workloads) -> Run:
        """Run each model's pipeline, under the conditions that suit that model."""
        fitted, options = {}, self.options
        for name, pipeline in pipelines.items():
            conditions = workloads.conditions_for(
                name, pipeline.conditions, pipeline.is_lossy, not options.shares_cache
            )
            fitted[name] = replace(pipeline, conditions=conditions)
        if (step := self.static.step) is not None:
            shared = pipelines[step.chain.later]
            fitted |= dict.fromkeys(
                self.static.members,
                replace(
                    shared, passes=[step, *shared.passes], conditions=replace(shared.conditions, samples=Samples())
                ),
            )
        settings_files = None
        if options.shares_cache:
            from onnxkit.passes.genai.config import genai_files

            settings_files = genai_files
        return Run(self.bundle, fitted, self.destination, workloads, settings_files, self.started)


def run(model: Any, output: PathLike | None, options: Options, pipeline_for: Callable[[Options], Pipeline]) -> Result:
    """Take a model, or each model of a folder, through the pipeline for its options."""
    source = as_source(model)
    require_apart([(path_of(source), output)], options.files)
    job = Job.of(source, output, options)
    options = job.options
    pipelines = {name: pipeline_for(job.options_of(name)) for name in job.bundle.names}
    is_lossy = any(pipeline.is_lossy for pipeline in pipelines.values())
    is_run = any(own.verify for own in options.of_all_files)
    workloads = workloads_of(job.bundle, options, is_run, is_lossy)
    return job.start(pipelines, workloads).finish()


def start(
    source: ModelSource, output: PathLike | None, options: Options, verify: bool = True, may_be_in_place: bool = True
) -> Run:
    """Run the passes of `slim`, with each file's own options. `verify` says whether the caller is going to."""
    job = Job.of(source, output, options, may_be_in_place)
    options = job.options
    is_lossy = any(own.half_request() is not None for own in options.of_all_files)
    is_run = is_lossy or any((verify and own.verify) or own.tune for own in options.of_all_files)
    workloads = workloads_of(job.bundle, options, is_run, is_lossy)

    pipelines = {}
    for name, own_source in job.bundle.sources.items():
        own = job.options_of(name)
        if own.tune:
            from onnxkit.api.tuning import tuned_pipeline

            pipelines[name] = tuned_pipeline(own_source, own, workloads, name)
        else:
            pipelines[name] = slim_pipeline(own)
    return job.start(pipelines, workloads)


def workloads_of(
    bundle: Bundle, options: Options, is_run: bool, is_lossy: bool, samples: Samples | None = None
) -> Workloads:
    """Find out which models generate, if any is going to be run. `samples` replace those among the options' feeds."""
    samples = samples or options.samples()
    only = None
    if bundle.folder is not None:
        models = bundle.models
    elif samples or options.shares_cache or (is_lossy and _needs_real_caches(bundle, options)):
        (only,) = bundle.names
        models = _with_neighbours(bundle.models[only], only)
    else:
        return Workloads()

    if not is_run:
        return Workloads(models)
    edited = [options.for_file(name) for name in bundle.names if options.for_file(name).edits_behaviour]
    if edited:
        return _edited_workloads(models, edited[0])
    return Workloads.of(models, replace(options.conditions(), samples=samples), only)


def for_generation(options: Options, bundle: Bundle, has_text: bool) -> Options:
    """The options for the models that generate. In a folder or on the user's text, their default metric is `kl`."""
    if bundle.folder is None and not has_text:
        return options
    return replace(options, metric=Metrics.of(options.metric).defaulting_to("kl"))


def _needs_real_caches(bundle: Bundle, options: Options) -> bool:
    """Made-up caches would not do for judging the loss in a model that may generate."""
    (source,) = bundle.sources.values()
    return not options.feeds and Companions.of(path_of(source)).find("config.json") is not None


def _with_neighbours(executable: Executable, name: str) -> dict[str, Executable]:
    """A lone model, with the models beside it if it does not generate alone."""
    models = {}
    if executable.path is not None and not may_generate(executable.model, alone=True):
        for other in sorted(filter(is_model_name, executable.path.parent.glob("*"))):
            try:
                models[other.name] = executable_of(other)
            except ModelError:  # it is no concern of this run
                continue
    return models | {name: executable}


def _edited_workloads(models: Mapping[str, Executable], options: Options) -> Workloads:
    """Models whose behaviour is edited cannot be held against what the originals generate."""
    has_shared_cache = any(pads_right(executable.model) for executable in models.values())
    if options.verify and options.shares_cache and not has_shared_cache:
        flags = ", ".join(edit.name for edit in options.edits if not edit.is_cosmetic) or "new inputs or outputs"
        raise OptionError(
            f"the target {options.target} is verified by generating, which cannot go with {flags}; "
            "edit in one run, and convert its result in another"
        )
    if not any(may_generate(executable.model) for executable in models.values()):
        return Workloads(models)
    warning = "the edits change what the models do, so each is handled alone, and no settings file follows them"
    return Workloads(models, warnings=[warning])
