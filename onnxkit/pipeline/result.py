"""What a run gives back to its caller."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.io.folder import ModelFolder
from onnxkit.io.load import PathLike
from onnxkit.io.save import to_proto
from onnxkit.pipeline.destinations import Contents, ResultModel, destination_of
from onnxkit.report.report import Report
from onnxkit.verify.executable import Executable
from onnxkit.workloads.decode.wiring import static_pairs

SettingsFiles = Callable[[Mapping[str, Executable]], Mapping[str, str]]
"""From the results of a folder, the texts that go beside them, by file name."""


@dataclass(frozen=True)
class Packaging:
    """What it takes to write the results of a run, besides the models."""

    folder: ModelFolder | None
    """The source, if it is a folder."""
    changed: Collection[str]
    with_external_data: Collection[str]
    settings_files: SettingsFiles | None

    def contents(self, models: Mapping[str, ir.Model]) -> Contents:
        results = {
            name: ResultModel(model, name in self.changed, name in self.with_external_data)
            for name, model in models.items()
        }
        if self.folder is None:
            return Contents(results)
        if self.settings_files is None:
            return Contents(results, sharing=static_pairs(models))
        in_source = {name: Executable(model, self.folder.root / name) for name, model in models.items()}
        return Contents(results, self.settings_files(in_source))


@dataclass
class Result:
    model: ir.Model
    """The result, or of several the one with the most nodes."""
    report: Report
    changed: bool
    """False when there was nothing to do, as for a model that is slim already."""
    models: dict[str, ir.Model]
    """All results, by their file names."""
    _main_name: str = field(repr=False)
    _packaging: Packaging = field(repr=False)

    @classmethod
    def of(cls, models: dict[str, ir.Model], report: Report, packaging: Packaging) -> Result:
        name = max(models, key=lambda name: walk.op_counts(models[name]).total())
        return cls(models[name], report, bool(packaging.changed), models, name, packaging)

    def save(self, path: PathLike) -> None:
        """Write the model, or the whole folder, atomically. A model may replace the file that it came from."""
        contents = self._packaging.contents({**self.models, self._main_name: self.model})
        self.models = destination_of(self._packaging.folder, path).write(contents)
        self.model = self.models[self._main_name]

    def to_proto(self) -> onnx.ModelProto:
        return to_proto(self.model)
