"""`slim`."""

from __future__ import annotations

from typing import Any, Unpack

from onnxkit.api import jobs
from onnxkit.api.options import Options
from onnxkit.interop.source import as_source
from onnxkit.io.clashes import require_apart
from onnxkit.io.load import PathLike, path_of
from onnxkit.options.keywords import SlimKeywords
from onnxkit.pipeline import Result


def slim(model: Any, output: PathLike | None = None, **options: Unpack[SlimKeywords]) -> Result:
    """The smallest model that computes the same, checked against the original, which is left as it was.

    `model` is a file, a folder, a ModelProto, an onnx_ir.Model or a graphsurgeon Graph. The result is also written to
    `output`, if given. The options mirror the command's flags; docs/reference/options.md lists them.
    """
    source, settings = as_source(model), Options.of("slim", options)
    require_apart([(path_of(source), output)], settings.files)
    return jobs.start(source, output, settings, may_be_in_place=False).finish()
