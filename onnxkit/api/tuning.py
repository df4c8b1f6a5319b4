"""`slim --tune`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxkit.api.options import Options
from onnxkit.api.pipelines import slim_pipeline
from onnxkit.api.sources import executable_of
from onnxkit.io.load import ModelSource
from onnxkit.passes.tuning import Tuner
from onnxkit.pipeline import Pipeline, Run
from onnxkit.targets.spellings import families_for
from onnxkit.verify.feeds.maker import RecordedFeed
from onnxkit.workloads.bundle import Bundle
from onnxkit.workloads.discovery import Workloads


def tuned_pipeline(source: ModelSource, options: Options, workloads: Workloads, name: str) -> Pipeline:
    """The pipeline of `slim`, with the spellings that run fastest. Those that the user gave stay."""

    def spelled(spellings: Mapping[str, str]) -> Pipeline:
        return slim_pipeline(replace(options, tune=False, spellings={**spellings, **options.spellings}))

    def build(spellings: Mapping[str, str]) -> ir.Model:
        unverified = replace(spelled(spellings), verify=False)
        return Run(Bundle({name: source}), {name: unverified}).models[name]

    conditions = workloads.conditions_for(name, options.conditions(), is_lossy=False, allows_padding=False)
    # A model that generates is tuned on its last step, unless the user's feeds fit it.
    given = [feed for feed in conditions.feeds if not isinstance(feed, RecordedFeed)]
    conditions = replace(conditions, feeds=given or conditions.feeds[-1:]).fitted(executable_of(source))
    tuning = Tuner(build, conditions).tune(families_for(options.fitted_target(), fixed=options.spellings))
    pipeline = spelled(tuning.spellings)
    return replace(pipeline, passes=[*pipeline.passes, tuning])
