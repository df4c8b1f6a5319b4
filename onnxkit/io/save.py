"""Saves a model so that whatever was at the destination loads until the moment it is replaced."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from onnxkit.errors import ModelError
from onnxkit.graph import marks, walk
from onnxkit.graph.data_file import DataFile
from onnxkit.io import naming
from onnxkit.io.encode import encode
from onnxkit.io.load import PathLike, data_locations
from onnxkit.io.locking import locked
from onnxkit.io.write import SingleFile, WithDataFile, lay_out


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The whole model as a ModelProto, with its weights in memory."""
    return encode(model).filled()


def save(model: ir.Model, path: PathLike, *, external_data: bool = False) -> None:
    """Write the model atomically.

    Weights go to `PATH.data` if the model was loaded with external data, if it would pass 2 GB, or on request.
    A model that is saved over its own files must be loaded again before its weights are read.
    """
    with staged(model, Path(path), external_data) as draft:
        draft.publish()


def write_text(path: Path, text: str) -> None:
    """Write a report or a plan atomically."""
    with Draft(path).cleaning_up() as draft:
        draft.path = draft.temporary(lambda file: file.write(text.encode()))
        draft.publish()


def require_writable(destination: Path) -> None:
    """Fail now, and not after all the work, when nothing can be written to `destination`."""
    with Draft(destination).cleaning_up() as draft:
        draft.temporary(lambda file: None)


@contextmanager
def staged(
    model: ir.Model, destination: Path, external_data: bool = False, data_name: str | None = None
) -> Iterator[Draft]:
    """Write the model under temporary names, which vanish unless the draft is published."""
    data_files = {file.path for file in model.meta.get(marks.EXTERNAL_DATA, {}).values()}
    source = model.meta.get(marks.SOURCE)
    with Draft(destination, source and source.path, data_files).cleaning_up() as draft:
        with walk.collector_paused():
            draft.write(lay_out(model, external_data or bool(data_files)), data_name)
        yield draft


class Draft:
    """A complete, loadable model at `path`, in the folder of its destination."""

    path: Path
    size: int
    """The bytes that the published files will take."""

    def __init__(self, destination: Path, source: Path | None = None, data_files: Collection[Path] = ()) -> None:
        """`source` and `data_files` are those that the model was loaded from."""
        self._destination, self._source, self._data_files = destination, source, data_files
        self._is_in_place = source == naming.real(destination)
        self._temporaries: list[Path] = []
        self._locations: set[str] = set()
        """The data files of the model that is at the destination now."""
        self._data: tuple[WithDataFile, Path, str] | None = None

    @contextmanager
    def cleaning_up(self) -> Iterator[Draft]:
        try:
            if self._destination.exists() and not self._destination.is_file():
                raise ModelError(f"cannot write {self._destination}: it is not a regular file")
            if naming.real(self._destination) in self._data_files:
                raise ModelError(f"cannot write {self._destination}: it holds the weights of the input")
            yield self
        except OSError as error:
            raise ModelError(f"cannot write {self._destination}: {error.strerror or error}") from error
        finally:
            for path in self._temporaries:
                path.unlink(missing_ok=True)

    def temporary(self, write: Callable[[BinaryIO], object]) -> Path:
        path = self._destination.with_name(naming.temporary_name())
        with path.open("xb") as file:
            self._temporaries.append(path)
            write(file)
        return path

    def write(self, layout: SingleFile | WithDataFile, data_name: str | None = None) -> None:
        self._locations = data_locations(self._destination)
        if isinstance(layout, SingleFile):
            self.path, self.size = self.temporary(layout.write), layout.size
            return
        preferred, taken = (
            (self._locations, ()) if self._is_in_place else ((), [*self._data_files, *filter(None, [self._source])])
        )
        location = data_name or naming.data_location(self._destination, preferred, taken)
        data = self.temporary(layout.write_data)
        self._data = layout, data, location
        self.path = self._model_file(layout, data.name)
        self.size = layout.data_size + len(layout.message(location))

    def publish(self, inputs: Collection[DataFile] = ()) -> None:
        """Give the files their names, unless one of `inputs` has changed: it may be a newer model."""
        folder = self._destination.parent
        left_by_a_kill = [folder / name for name in self._locations if naming.is_temporary(name)]
        with locked(folder):  # or another run's weights could land between this one's two renames
            for file in inputs:
                file.require_unchanged()
            if self._data is None:
                self._replace(self.path, self._destination)
            else:
                self._publish_pair(*self._data)
        self._temporaries += [path for path in left_by_a_kill if not naming.is_needed(path, self._destination)]

    def _publish_pair(self, layout: WithDataFile, data: Path, location: str) -> None:
        final_model, final_data = self._model_file(layout, location), self._destination.parent / location
        if not (self._destination.exists() and final_data.exists()):
            self._replace(data, final_data)
            self._replace(final_model, self._destination)
            return
        # Two files cannot be swapped at once, so the draft stands in, with its own data, while they are.
        # It takes a copy: onnx refuses a data file that has a second hard link.
        shutil.copyfile(data, copy := self.temporary(lambda file: None))
        self._flush(data)
        try:
            self._replace(self.path, self._destination)
            self._replace(copy, final_data)
            self._replace(final_model, self._destination)
        finally:
            if not self.path.exists() and final_model.exists():  # the draft is still standing in
                self._temporaries.remove(data)

    def _model_file(self, layout: WithDataFile, location: str) -> Path:
        return self.temporary(lambda file: file.write(layout.message(location)))

    def _flush(self, path: Path) -> None:
        """In place, a power cut could leave neither the old model nor the new. Any other output can be made again."""
        if self._is_in_place:
            with path.open("r+b") as file:
                os.fsync(file.fileno())

    def _replace(self, source: Path, target: Path) -> None:
        self._flush(source)
        if target.exists() and not target.is_symlink():
            shutil.copymode(target, source)
        source.replace(target)
