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
from onnxkit.pipeline import Pipeline
from onnxkit.targets.spellings import families_for
from onnxkit.verify.reference import Conditions


def pipeline_for(source: ModelSource, options: Options, timed_on: Conditions | None = None) -> Pipeline:
    """That of `slim`, with the spellings that run fastest. Those that the user gave stay."""

    def spelled(spellings: Mapping[str, str]) -> Pipeline:
        return slim_pipeline(replace(options, tune=False, plugins=(), spellings={**spellings, **options.spellings}))

    def build(spellings: Mapping[str, str]) -> ir.Model:
        pipeline = spelled(spellings)
        return replace(pipeline, conditions=replace(pipeline.conditions, verify_edits=False)).start(source).model

    conditions = (timed_on or options.conditions()).fitted(executable_of(source))
    tuning = Tuner(build, conditions).tune(families_for(options.fitted_target(), fixed=options.spellings))
    pipeline = spelled(tuning.spellings)
    return replace(pipeline, passes=[*pipeline.passes, tuning])
