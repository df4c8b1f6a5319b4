"""Runs a command on several models that work together, or on one that generates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from onnxkit.api.options import Options
from onnxkit.api.pipelines import slim_pipeline
from onnxkit.api.sources import executable_of, name_of
from onnxkit.api.tuning import pipeline_for
from onnxkit.data.samples import Samples
from onnxkit.errors import ModelError, OptionError
from onnxkit.folders import FolderPipeline
from onnxkit.io.companions import GENAI_CONFIG
from onnxkit.io.folder import ModelFolder
from onnxkit.io.load import ModelSource, path_of
from onnxkit.io.naming import is_model_name
from onnxkit.passes.genai.config import genai_files, main_decoder
from onnxkit.pipeline import Pipeline
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import RecordedFeed
from onnxkit.verify.generation.decoding import pads_right
from onnxkit.verify.generation.usage import Usage
from onnxkit.verify.generation.wiring import may_generate


def slimming(each: Mapping[str, Options], usage: Usage, folder: ModelFolder | None, options: Options) -> FolderPipeline:
    """`each` holds the options of the models to slim, by name."""
    pipelines = {name: _pipeline_amid(name, own_options(name, it, usage, each), usage) for name, it in each.items()}
    return together(pipelines, usage, folder, options)


def _pipeline_amid(name: str, options: Options, usage: Usage) -> Pipeline:
    """A model that generates is tuned on its last step, unless the user's feeds fit it."""
    if not options.tune:
        return slim_pipeline(options)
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
        if verify and options.shares_cache and not any(pads_right(each.model) for each in models.values()):
            flags = ", ".join(edit.name for edit in options.edits if not edit.is_cosmetic) or "new inputs or outputs"
            raise OptionError(
                f"the target {options.target} is verified by generating, which cannot go with {flags}; "
                "edit in one run, and convert its result in another"
            )
        is_generative = any(may_generate(it.model) for it in models.values())
        warning = "the edits change what the models do, so each is handled alone, and no settings file follows them"
        return Usage(models, warnings=[warning] * is_generative)
    return Usage.of(models, replace(options.conditions(), samples=samples or options.samples()), only)


def usage_around(source: ModelSource, options: Options, verify: bool, samples: Samples | None = None) -> Usage:
    """Of one model, with those beside it if it does not generate alone."""
    path = path_of(source)
    models = {(name := name_of(source)): executable_of(source)}
    if path is not None and not may_generate(models[name].model, alone=True):
        models = _neighbours(path) | models
    return usage_of(models, options, verify, name, samples)


def _neighbours(path: Path) -> dict[str, Executable]:
    found = {}
    for other in sorted(filter(is_model_name, path.parent.glob("*"))):
        try:
            found[other.name] = executable_of(other)
        except ModelError:  # it is no concern of this run
            continue
    return found
