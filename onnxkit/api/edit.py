"""`edit`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from onnxkit.api.options import Options
from onnxkit.api.pipelines import edit_pipeline
from onnxkit.errors import unknown_name
from onnxkit.interop.source import as_source
from onnxkit.io.clashes import require_apart
from onnxkit.io.load import PathLike, path_of
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.pipeline import Result

_OPTIONS = (
    *("verify", "verify_edits", "strict", "feeds", "rtol", "atol", "provider", "timeout", "custom_op_libraries"),
    *("distinct_dims", "external_data", "tokenizer"),
)


def edit(model: Any, edits: Iterable[ModelEdit], output: PathLike | None = None, **options: Any) -> Result:
    """The model with these edits from `onnxkit.edits`, made in order and each verified, and nothing else rewritten.

    `model` and `output` are as for `slim`, and so are the options for verifying and writing.
    """
    source, settings = as_source(model), edit_options(options, edits)
    require_apart([(path_of(source), output)], settings.files)
    return edit_pipeline(settings).run(source, output)


def edit_options(given: Mapping[str, Any], edits: Iterable[ModelEdit]) -> Options:
    shared = {name: value for name, value in given.items() if name != "like"}
    return replace(surgery_options(shared, edits), like=given.get("like") or ())


def surgery_options(given: Mapping[str, Any], edits: Iterable[ModelEdit] = ()) -> Options:
    """For the commands that run no rules."""
    for name in (name for name in given if name not in _OPTIONS):
        raise unknown_name("option", name, _OPTIONS)
    return Options.of({**given, "edits": edits})
