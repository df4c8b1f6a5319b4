"""A file under a temporary name, with its data files, and the renames that give them their own names."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from onnxkit.errors import ModelError
from onnxkit.io import naming, text_models
from onnxkit.io.data_names import DataNamer, Origin
from onnxkit.io.load import data_locations
from onnxkit.io.renaming import Rename
from onnxkit.io.sharing import is_needed
from onnxkit.io.write import Chunking, SingleFile, WithDataFiles, lay_out


@dataclass
class Renames:
    """The renames that publish a draft, in three rounds. After any one of them the destination loads."""

    stand_ins: list[Rename] = field(default_factory=list)
    data: list[Rename] = field(default_factory=list)
    finals: list[Rename] = field(default_factory=list)


class Draft:
    """A complete, loadable model at `path`, in the folder of its destination. It may also be a text file."""

    path: Path
    size: int
    """The bytes that the published files will take."""

    def __init__(self, destination: Path, origin: Origin | None = None) -> None:
        self.destination, self.origin = destination, origin
        self.locations: list[str] = []
        """The names that its data files will have."""
        self._temporaries: list[Path] = []
        self._data: list[Path] = []
        self._present: set[str] = set()
        """The data files of the model that is at the destination now."""
        self._final: Path | None = None
        """The file to publish, if that is not `path`."""

    @contextmanager
    def cleaning_up(self) -> Iterator[Draft]:
        try:
            if self.destination.exists() and not self.destination.is_file():
                raise ModelError(f"cannot write {self.destination}: it is not a regular file")
            weights = self.origin.data_files.values() if self.origin else ()
            if any(file.path == naming.real(self.destination) for file in weights):
                raise ModelError(f"cannot write {self.destination}: it holds the weights of the input")
            yield self
        except OSError as error:
            raise ModelError(f"cannot write {self.destination}: {error.strerror or error}") from error
        finally:
            for path in self._temporaries:
                path.unlink(missing_ok=True)

    def temporary(self, write: Callable[[BinaryIO], object]) -> Path:
        path = self.destination.with_name(naming.temporary_name())
        with path.open("xb") as file:
            self._temporaries.append(path)
            write(file)
        return path

    def holding(self, content: bytes) -> Path:
        return self.temporary(lambda file: file.write(content))

    def write(self, model: ir.Model, external_data: bool, data_name: str | None, earlier: Sequence[Draft]) -> None:
        """`earlier` are the drafts that will be published with this one."""
        assert self.origin is not None
        self._present = data_locations(self.destination)
        replaced = [draft.destination for draft in earlier]
        promised = [naming.entry(path) for draft in earlier for path in draft._data_targets]
        namer = DataNamer(self.destination, self.origin, self._present, data_name, replaced, promised)
        layout = lay_out(model, external_data or bool(self.origin.data_files))
        if isinstance(layout, SingleFile):
            self.path = self.temporary(layout.write)
        else:
            self._write_with_data(layout, namer)
        if (text_format := text_models.format_of(self.destination)) is not None:
            self._final = self.holding(text_models.spelled((self._final or self.path).read_bytes(), text_format))
        self.size = sum(path.stat().st_size for path in (self._final or self.path, *self._data))

    def _write_with_data(self, layout: WithDataFiles, namer: DataNamer) -> None:
        layout.divide(namer.chunking())
        while (names := namer.names(layout.file_count)) is None:
            layout.divide(Chunking())
        self.locations = names
        self._data = [self.temporary(partial(layout.write_data, index)) for index in range(layout.file_count)]
        self.path = self.holding(layout.message([path.name for path in self._data]))
        self._final = self.holding(layout.message(names))

    @property
    def _data_targets(self) -> list[Path]:
        return [self.destination.parent / location for location in self.locations]

    def renames(self) -> Renames:
        """This does all that can fill the disk, so that only the renames are left."""
        renames = Renames(finals=[(self._final or self.path, self.destination)])
        data = self._data
        if self.destination.exists() and any(target.exists() for target in self._data_targets):
            # Several files cannot be swapped at once, so the draft stands in, with its own data, while they are.
            # It takes copies: onnx refuses a data file that has a second hard link.
            renames.stand_ins = [(self.path, self.destination)]
            data = [shutil.copyfile(path, self.holding(b"")) for path in self._data]
            for path in self._data:
                self._flush(path)
        renames.data = list(zip(data, self._data_targets, strict=True))
        for source, target in (*renames.stand_ins, *renames.data, *renames.finals):
            self._flush(source)
            self._pass_on_mode(source, target)
        return renames

    def spare_live_data(self) -> None:
        """Keep the temporary data of a draft that still stands in, after its publication was interrupted."""
        live = data_locations(self.destination)
        self._temporaries = [path for path in self._temporaries if path.name not in live]

    def discard_leftovers(self) -> None:
        """The model that was replaced may have been a stand-in, from a run that was killed."""
        leftovers = [self.destination.parent / name for name in self._present if naming.is_temporary(name)]
        self._temporaries += [path for path in leftovers if not is_needed(path, [self.destination])]

    def _flush(self, path: Path) -> None:
        """Flush a file that replaces the input, which a power cut could otherwise lose. Others can be made again."""
        if self.origin is not None and self.origin.is_at(self.destination):
            with path.open("r+b") as file:
                os.fsync(file.fileno())

    def _pass_on_mode(self, source: Path, target: Path) -> None:
        """A new data file is as private as its model."""
        for replaced in (target, self.destination):
            if replaced.exists() and not replaced.is_symlink():
                shutil.copymode(replaced, source)
                return
