"""Loads a model that is going to be run."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from onnxkit.interop.source import as_source
from onnxkit.io.load import load
from onnxkit.report.summary import Summary, size_on_disk
from onnxkit.verify.subject import Subject


def subject_of(model: Any) -> Subject:
    source = as_source(model)
    return Subject(load(source), Path(source) if isinstance(source, (str, os.PathLike)) else None)


def summary_of(subject: Subject) -> Summary:
    return Summary.of(subject.model, size_on_disk(subject.path, subject.model) if subject.path else None)
