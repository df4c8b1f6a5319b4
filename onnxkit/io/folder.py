"""Finds the models in a folder, and the files that belong to them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from onnxkit.errors import ModelError
from onnxkit.io import hub, naming, sharing
from onnxkit.io.load import data_locations, data_paths, path_of
from onnxkit.io.tree import Tree


@dataclass(frozen=True)
class ModelFolder:
    root: Path
    names: list[str]
    """The paths of its models, at any depth, with `/` between the parts."""
    warnings: list[str] = field(default_factory=list)
    omitted: Sequence[str] = ()
    """Further models that a result does not copy, if the folder has them."""

    @classmethod
    def at(cls, root: Path) -> ModelFolder:
        tree = Tree.at(root, is_complete=False)
        names = sorted(path.as_posix() for path in tree.files if naming.is_model_name(path))
        missing = [
            f"{path} is a link to {target}, which is missing"
            for path, target in tree.links.items()
            if naming.is_model_name(path) and not (root / path).exists()
        ]
        if not names:
            raise ModelError("; ".join([f"{root} is a folder that holds no .onnx file", *missing[:1]]))
        return cls(root, names, missing)

    @cached_property
    def tree(self) -> Tree:
        return Tree.at(self.root)

    @cached_property
    def _data_files(self) -> dict[str, list[Path]]:
        return {name: data_paths(self.root / name) for name in self.names}

    @property
    def model_files(self) -> list[Path]:
        """The models, with their data."""
        return [path for name, data in self._data_files.items() for path in (self.root / name, *data)]

    @cached_property
    def other_files(self) -> list[Path]:
        """What a result holds unchanged, relative to the root. A model among them, such as a backup, keeps its data."""
        omitted = [path for name in self.omitted for path in (self.root / name, *data_paths(self.root / name))]
        own = {naming.entry(path) for path in (*self.model_files, *omitted)}
        others = {path for path in self.tree.files if naming.entry(self.root / path) not in own}
        others -= {path for path in others if naming.is_temporary(path.name)}
        copied_models = filter(sharing.may_be_model, (self.root / path for path in others))
        needed = {place for model in copied_models for place in sharing.files_named_by(model)}
        return [path for path in self.tree.files if path in others or naming.entry(self.root / path) in needed]

    def require_own_models(self) -> None:
        """Refuses to work in place where that would change a model in another folder."""
        top = naming.real(self.root)
        for name in self.names:
            if not naming.entry(self.root / name).is_relative_to(top):
                raise ModelError(
                    f"{self.root / name} lies outside {self.root}, behind a link; name a new folder with -o"
                )

    def data_name(self, name: str) -> str | None:
        """The name for the model's first data file in a result, if loaders expect one."""
        path = self.root / name
        locations = data_locations(path) if name in self.names else ()
        first_chunk = hub.chunk_names(naming.as_utf8(path.name), 1)[0]
        if hub.chunk_count(path.name, locations):
            return first_chunk
        if len(own := self._data_files.get(name, [])) == 1 and own[0].parent == path.parent:
            is_shared = any(own[0] in data for other, data in self._data_files.items() if other != name)
            if not is_shared and not naming.is_temporary(own[0].name) and not naming.is_model_name(own[0]):
                return own[0].name
        return first_chunk if hub.HubConfig.of(path) else None


def folder_at(source: object) -> ModelFolder | None:
    """The folder of models that the source names, or None if it is no folder."""
    path = path_of(source)
    return ModelFolder.at(path) if path is not None and os.path.isdir(path) else None  # noqa: PTH112 (it tolerates any name)
