"""Chooses how a command runs: on a model alone, on a model amid those that it generates with, or on a folder."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from onnxkit.api.options import Options
from onnxkit.api.sources import executable_of, executables_in
from onnxkit.api.tuning import pipeline_for
from onnxkit.errors import ModelError, OptionError
from onnxkit.folders import FolderPipeline, FolderRun
from onnxkit.io.companions import GENAI_CONFIG, Companions
from onnxkit.io.folder import ModelFolder, folder_at
from onnxkit.io.load import ModelSource, PathLike, load, path_of
from onnxkit.io.save import require_writable
from onnxkit.passes.genai.config import genai_files, main_decoder
from onnxkit.pipeline import Pipeline, Result, Run
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import RecordedFeed
from onnxkit.verify.generation.usage import Usage
from onnxkit.verify.generation.wiring import may_generate
from onnxkit.verify.samples.samples import Samples


def run(source: ModelSource, output: PathLike | None, options: Options) -> Result:
    destination = None if output is None else Path(output)
    return finished(start(source, destination, lambda path: options), destination)


def finished(job: Run | FolderRun, destination: Path | None) -> Result:
    result = job.finish(destination)
    return replace(result, model=load(destination)) if destination and isinstance(job, Run) else result


def start(
    source: ModelSource, destination: Path | None, options_for: Callable[[Path | None], Options], verify: bool = True
) -> Run | FolderRun:
    """Run the passes of `slim`. `verify` says whether the caller is going to."""
    started, folder = time.perf_counter(), folder_for(source, destination)
    options = options_for(path_of(source))
    if options.metric is not None and options.max_error is None:
        raise OptionError("--metric says what --max-error bounds, so it needs that flag")
    is_run = (verify and options.verify) or options.tune
    if folder is not None:
        each = {name: options_for(folder.root / name) for name in folder.names}
        usage = usage_of(executables_in(folder), options, is_run)
    elif (found := lone_usage(source, options, is_run)) is not None:
        usage, each = found, {name_of(source): options}
    else:
        if destination is not None and options.tune:
            require_writable(destination)
        return pipeline_for(source, options).start(source, destination)
    pipelines = {name: _pipeline_amid(name, own_options(name, it, usage, each), usage) for name, it in each.items()}
    return together(pipelines, usage, folder, options).start(destination, started)


def _pipeline_amid(name: str, options: Options, usage: Usage) -> Pipeline:
    """A model that generates is tuned on its last step, unless the user's feeds fit it."""
    if not options.tune:
        return options.pipeline()
    conditions = usage.conditions_for(name, options.conditions(), is_lossy=False, allows_padding=False)
    given = [feed for feed in conditions.feeds if not isinstance(feed, RecordedFeed)]
    original = usage.models[name]
    return pipeline_for(
        original.path or original.model, options, replace(conditions, feeds=given or conditions.feeds[-1:])
    )


def own_options(name: str, options: Options, usage: Usage, names: Iterable[str]) -> Options:
    """onnxruntime-genai runs one decoder of a folder. The others are made for onnxruntime."""
    if not options.shares_cache:
        return options
    decoder = main_decoder({it: usage.models[it] for it in names})
    return options if decoder in (name, None) else replace(options, target="onnxruntime")


def name_of(source: ModelSource) -> str:
    return path.name if (path := path_of(source)) else "the model"


def folder_for(source: ModelSource, destination: Path | None) -> ModelFolder | None:
    """A bad destination fails now, and not after the work."""
    if (folder := folder_at(source)) is not None and destination not in (None, folder.root):
        folder.require_writable(Path(destination or ""))
    return folder


def together(
    pipelines: Mapping[str, Pipeline], usage: Usage, folder: ModelFolder | None, options: Options
) -> FolderPipeline:
    fitted = {}
    for name, pipeline in pipelines.items():
        is_lossy = any(step.is_lossy for step in pipeline.passes)
        conditions = usage.conditions_for(name, pipeline.conditions, is_lossy, allows_padding=not options.shares_cache)
        fitted[name] = replace(pipeline, conditions=conditions, data_name=folder.data_name(name) if folder else None)
    if options.shares_cache:
        return FolderPipeline(fitted, usage, folder, genai_files, [GENAI_CONFIG])
    return FolderPipeline(fitted, usage, folder)


def usage_of(
    models: Mapping[str, Executable],
    options: Options,
    verify: bool,
    only: str | None = None,
    samples: Samples | None = None,
) -> Usage:
    """`samples` take the place of those among the options' feeds."""
    if not verify and options.half_request() is None:
        return Usage(models)
    if options.edits_behaviour:
        is_generative = any(may_generate(it.model) for it in models.values())
        warning = "the edits change what the models do, so each is handled alone, and no settings file follows them"
        return Usage(models, warnings=[warning] * is_generative)
    return Usage.of(models, replace(options.conditions(), samples=samples or options.samples()), only)


def lone_usage(
    source: ModelSource, options: Options, verify: bool, is_lossy: bool = False, samples: Samples | None = None
) -> Usage | None:
    """A model generates if it is given text, or if made-up caches would not do for judging it."""
    path, is_lossy = path_of(source), is_lossy or options.half_request() is not None
    if not (
        samples
        or options.samples()
        or options.shares_cache
        or (is_lossy and not options.feeds and Companions.of(path).find("config.json"))
    ):
        return None
    models = {(name := name_of(source)): executable_of(source)}
    if path is not None and not may_generate(models[name].model, alone=True):
        models = _neighbours(path) | models
    return usage_of(models, options, verify or is_lossy, name, samples)


def _neighbours(path: Path) -> dict[str, Executable]:
    found = {}
    for other in sorted(path.parent.glob("*.onnx")):
        try:
            found[other.name] = executable_of(other)
        except ModelError:  # it is no concern of this run
            continue
    return found
