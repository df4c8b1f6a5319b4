"""Loads a model that is going to be run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from onnxkit.interop.source import as_source
from onnxkit.io.load import load
from onnxkit.report.summary import Summary, size_on_disk
from onnxkit.verify.executable import Executable


def executable_of(model: Any) -> Executable:
    source = as_source(model)
    return Executable(load(source), Path(source) if isinstance(source, (str, os.PathLike)) else None)


def summary_of(subject: Executable) -> Summary:
    return Summary.of(subject.model, size_on_disk(subject.path, subject.model) if subject.path else None)
