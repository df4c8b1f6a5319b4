"""The models that a command works on. A file is a bundle of one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from onnxkit.io.folder import ModelFolder, folder_at
from onnxkit.io.load import ModelSource, load, path_of
from onnxkit.verify.executable import Executable


@dataclass(frozen=True)
class Bundle:
    sources: Mapping[str, ModelSource]
    """Where each model comes from, by its name."""
    folder: ModelFolder | None = None
    """The folder that holds the models, with the files that go with them."""

    @classmethod
    def of(cls, source: ModelSource) -> Bundle:
        """The models of a folder, or a lone model."""
        if (folder := folder_at(source)) is not None:
            return cls({name: folder.root / name for name in folder.names}, folder)
        path = path_of(source)
        return cls({path.name if path else "the model": source})

    @property
    def names(self) -> list[str]:
        return list(self.sources)

    @cached_property
    def models(self) -> dict[str, Executable]:
        """The originals, to read and to run. Passes work on copies."""
        return {name: Executable(load(source), path_of(source)) for name, source in self.sources.items()}
