"""`edit`, and `run_passes`, which takes the user's own passes in place of edits."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Unpack

from onnxkit.api import jobs
from onnxkit.api.options import Options
from onnxkit.api.pipelines import edit_pipeline, pipeline_of
from onnxkit.errors import OptionError
from onnxkit.io.load import PathLike
from onnxkit.options.keywords import EditKeywords
from onnxkit.passes import Pass
from onnxkit.passes.edit.plan import passes_for
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.passes.guarded import Guarded
from onnxkit.pipeline import Result


def edit(
    model: Any, edits: Iterable[ModelEdit], output: PathLike | None = None, **options: Unpack[EditKeywords]
) -> Result:
    """The model with these edits from `onnxkit.edits`, made in order and each verified, and nothing else rewritten.

    `model` and `output` are as for `slim`, and so are the options for verifying and writing.
    """
    settings = Options.of("edit", options, edits=edits)
    return jobs.run(model, output, settings, edit_pipeline)


def run_passes(
    model: Any, passes: Pass | Iterable[Pass], output: PathLike | None = None, **options: Unpack[EditKeywords]
) -> Result:
    """The model after these passes, each held to what it claims.

    Edits from `onnxkit.edits` may stand among the passes. The other arguments are those of `edit`.
    docs/writing-passes.md shows how to write a pass.
    """
    given = list(passes) if isinstance(passes, Iterable) else [passes]
    steps: list[Pass] = []
    for step in given:
        if not isinstance(step, Pass):
            raise OptionError(f"a pass is an instance of a subclass of onnxkit.Pass, and not {step!r}")
        steps += passes_for([step]) if isinstance(step, ModelEdit) else [Guarded(step)]
    if options.get("like") or options.get("by_file"):
        raise OptionError("run_passes takes neither like nor by_file; use edit for those")
    settings = Options.of("edit", options, edits=[step for step in given if isinstance(step, ModelEdit)])
    return jobs.run(model, output, settings, lambda own: pipeline_of(own, steps))
