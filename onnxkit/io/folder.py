"""Finds the models in a folder, and writes a folder so that it appears whole or not at all."""

from __future__ import annotations

import glob
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from onnxkit.errors import ModelError, OptionError
from onnxkit.io import naming
from onnxkit.io.companions import GENAI_CONFIG
from onnxkit.io.load import data_locations, path_of

_BOOKKEEPING = (".git", ".cache")


@dataclass(frozen=True)
class ModelFolder:
    root: Path
    names: list[str]
    """Of its models, at any depth, with `/` between the parts."""

    @classmethod
    def at(cls, root: Path) -> ModelFolder:
        found = (Path(it) for it in glob.glob("**/*.onnx", root_dir=root, recursive=True))  # noqa: PTH207 (it follows links)
        if not (names := sorted(it.as_posix() for it in found if not (root / it).is_dir())):
            raise ModelError(f"{root} is a folder that holds no .onnx file")
        return cls(root, names)

    @cached_property
    def _data_files(self) -> dict[str, list[Path]]:
        return {
            name: [Path(name).parent / it for it in sorted(data_locations(self.root / name))] for name in self.names
        }

    @property
    def model_files(self) -> list[Path]:
        """With their data."""
        return [self.root / it for name, data in self._data_files.items() for it in (Path(name), *data)]

    def data_name(self, name: str) -> str | None:
        """That of the model's own data file, by which some loaders fetch it."""
        own, others = self._data_files[name], (it for it in self.names if it != name)
        is_shared = bool(own) and any(own[0] in self._data_files[it] for it in others)
        return own[0].name if len(own) == 1 and own[0].parent == Path(name).parent and not is_shared else None

    def require_outside(self, destination: Path) -> None:
        ours, theirs = naming.real(self.root), naming.real(destination)
        if ours == theirs:
            raise OptionError(f"{destination} is the folder that is read; name another, or use slim --in-place")
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
            raise OptionError(f"cannot write {destination}: it and {self.root} must lie outside each other")
        for path in (it for it in self.model_files if naming.real(it).is_relative_to(theirs)):
            raise OptionError(f"cannot write {destination}: {path} is a link into it")

    def require_writable(self, destination: Path) -> None:
        self.require_outside(destination)
        _require_replaceable(destination, partial(self.has_counterpart, added=[GENAI_CONFIG]))
        if not destination.absolute().parent.is_dir():
            raise ModelError(f"cannot write {destination}: there is no folder {destination.parent}")

    def has_counterpart(self, path: Path, added: Collection[str]) -> bool:
        """Whether a copy with new models, and with the `added` files, could hold this one."""
        if not set(path.parts).isdisjoint(_BOOKKEEPING):
            return False
        is_data = any(naming.may_be_data_file(self.root / path, self.root / name) for name in self.names)
        return is_data or path.as_posix() in added or (self.root / path).is_file()

    def copy_others(self, destination: Path) -> None:
        """All but the models, their data, and what git and the hub's client keep for themselves."""
        own = set(self.model_files)

        def copy(folder: Path, to: Path) -> None:
            to.mkdir(exist_ok=True)
            for path in (it for it in folder.iterdir() if it not in own and it.name not in _BOOKKEEPING):
                (copy if path.is_dir() else shutil.copyfile)(path, to / path.name)

        try:
            copy(self.root, destination)
        except OSError as error:
            raise ModelError(f"cannot copy {error.filename or self.root}: {error.strerror or error}") from error


def folder_at(source: object) -> ModelFolder | None:
    """None for what is no folder."""
    path = path_of(source)
    return ModelFolder.at(path) if path is not None and os.path.isdir(path) else None  # noqa: PTH112 (it tolerates any name)


def files_in(folder: Path) -> list[Path]:
    """Relative to it, and at any depth."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())


@contextmanager
def staged_folder(destination: Path, is_result: Callable[[Path], bool]) -> Iterator[Path]:
    """An empty folder, which takes the destination's place if the block ends well.

    A folder that is there already is replaced only if each of its files `is_result` of such a run.
    """
    place = naming.real(destination)
    draft, earlier = place.with_name(naming.temporary_name()), place.with_name(naming.temporary_name())

    try:
        _require_replaceable(destination, is_result)
        draft.mkdir()
        yield draft
        _require_replaceable(destination, is_result)
        if place.exists():
            place.rename(earlier)
        draft.rename(place)
    except OSError as error:
        raise ModelError(f"cannot write {destination}: {error.strerror or error}") from error
    finally:
        if earlier.exists() and not place.exists():
            earlier.rename(place)
        for folder in (draft, earlier):
            shutil.rmtree(folder, ignore_errors=True)


def _require_replaceable(folder: Path, is_result: Callable[[Path], bool]) -> None:
    if folder.exists() and not folder.is_dir():
        raise ModelError(f"cannot write {folder}: it is not a folder")
    for path in (path for path in (files_in(folder) if folder.exists() else ()) if not is_result(path)):
        raise ModelError(f"cannot write {folder}: it holds {path}, which would be lost; name a new folder")
