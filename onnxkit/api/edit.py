"""`edit`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Unpack

from onnxkit.api.options import Options
from onnxkit.api.pipelines import edit_pipeline
from onnxkit.interop.source import as_source
from onnxkit.io.clashes import require_apart
from onnxkit.io.load import PathLike, path_of
from onnxkit.options.keywords import EditKeywords
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.pipeline import Result


def edit(
    model: Any, edits: Iterable[ModelEdit], output: PathLike | None = None, **options: Unpack[EditKeywords]
) -> Result:
    """The model with these edits from `onnxkit.edits`, made in order and each verified, and nothing else rewritten.

    `model` and `output` are as for `slim`, and so are the options for verifying and writing.
    """
    source, settings = as_source(model), Options.of("edit", options, edits=edits)
    require_apart([(path_of(source), output)], settings.files)
    return edit_pipeline(settings).run(source, output)
