"""Chooses how a command runs: on a model alone, on a model amid those that it generates with, or on a folder."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkit.api.options import Options
from onnxkit.api.pipelines import slim_pipeline
from onnxkit.api.sources import executables_in, name_of
from onnxkit.data.samples import Samples
from onnxkit.errors import OptionError
from onnxkit.io.companions import GENAI_CONFIG, Companions
from onnxkit.io.folder import ModelFolder, folder_at
from onnxkit.io.folder_copy import FolderCopy
from onnxkit.io.load import ModelSource, PathLike, load, path_of
from onnxkit.io.save import require_writable
from onnxkit.pipeline import Result, Run

if TYPE_CHECKING:
    from onnxkit.folders import FolderRun
    from onnxkit.verify.generation.usage import Usage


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
        from onnxkit.api import groups

        each = {name: options_for(folder.root / name) for name in folder.names}
        usage = groups.usage_of(executables_in(folder), options, is_run)
    elif (found := lone_usage(source, options, is_run)) is not None:
        from onnxkit.api import groups

        usage, each = found, {name_of(source): options}
    else:
        return _alone(source, destination, options)
    return groups.slimming(each, usage, folder, options).start(destination, started)


def _alone(source: ModelSource, destination: Path | None, options: Options) -> Run:
    if not options.tune:
        return slim_pipeline(options).start(source, destination)
    from onnxkit.api.tuning import pipeline_for

    if destination is not None:
        require_writable(destination)
    return pipeline_for(source, options).start(source, destination)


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
    from onnxkit.api.groups import usage_around

    return usage_around(source, options, verify or is_lossy, samples)


def folder_for(source: ModelSource, destination: Path | None) -> ModelFolder | None:
    """A bad destination fails now, and not after the work."""
    if (folder := folder_at(source)) is not None and destination is not None and destination != folder.root:
        FolderCopy(folder, destination, [GENAI_CONFIG]).require_writable()
    elif folder is not None and destination is not None:
        folder.require_own_models()
    return folder
