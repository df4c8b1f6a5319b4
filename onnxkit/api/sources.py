"""Loads a model that is going to be run."""

from __future__ import annotations

from typing import Any

from onnxkit.interop.source import as_source
from onnxkit.io.folder import ModelFolder
from onnxkit.io.load import load, path_of
from onnxkit.report.summary import Summary, size_on_disk
from onnxkit.verify.executable import Executable


def executable_of(model: Any) -> Executable:
    source = as_source(model)
    return Executable(load(source), path_of(source))


def summary_of(executable: Executable) -> Summary:
    return Summary.of(executable.model, size_on_disk(executable.path, executable.model) if executable.path else None)


def executables_in(folder: ModelFolder) -> dict[str, Executable]:
    return {name: executable_of(folder.root / name) for name in folder.names}
