"""`split`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import onnx_ir as ir

from onnxkit.api.options import Options
from onnxkit.api.pipelines import pipeline_of
from onnxkit.errors import OptionError
from onnxkit.interop.source import as_source
from onnxkit.io import naming
from onnxkit.io.load import PathLike, files_of
from onnxkit.options.keywords import SplitKeywords
from onnxkit.passes.compose import Split
from onnxkit.pipeline.destinations import NewFolder
from onnxkit.report.report import Report
from onnxkit.workloads.bundle import Bundle

_PART = re.compile(r"part\d+\.onnx(\.data)?")
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Parts:
    models: list[ir.Model]
    """In the order in which they run. Each takes its inputs by name, from the feed and from those before it."""
    report: Report


def split(model: Any, folder: PathLike | None = None, **options: Unpack[SplitKeywords]) -> Parts:
    """Parts that give the model's outputs when they run in turn, also written to `folder` if that is given.

    Each entry of `at` is one cut, such as `"a,b"`. `max_size` is in bytes, or as in `"1.5GB"`. Options are `edit`'s.
    """
    settings, bundle = Options.of("split", options), Bundle.of(as_source(model))
    if bundle.folder is not None:
        raise OptionError(f"splitting takes one model, and {bundle.folder.root} is a folder")
    if bool(settings.at) == (settings.max_size is not None):
        raise OptionError("splitting takes either --at or --max-size")
    step = Split(list(settings.at), None if settings.max_size is None else _bytes(settings.max_size))
    destination = None
    if folder is not None:
        _require_outside(bundle, Path(folder))
        destination = NewFolder(Path(folder), _PART)
    result = pipeline_of(settings, [step]).run(bundle, destination)
    return Parts(list(result.models.values()), result.report)


def _require_outside(bundle: Bundle, folder: Path) -> None:
    (whole,) = bundle.models.values()
    for file in files_of(whole.model):
        if file.path.is_relative_to(naming.real(folder)):
            raise OptionError(f"writing {folder} would overwrite {file.path}, which is an input")


def _bytes(size: int | str) -> int:
    found = _SIZE.fullmatch(str(size))
    if found is None or not float(found[1]):
        raise OptionError(f"a size is a number above 0 with a unit, such as 1.5GB or 500MiB, not {size!r}")
    number, prefix, is_binary = found.groups()
    power = " kmgt".index((prefix or " ").lower())
    return int(float(number) * math.pow(1024 if is_binary else 1000, power))
