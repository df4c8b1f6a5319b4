"""Chooses the names of a model's data files, so that loaders find them and no other model loses its weights."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from onnxkit.errors import ModelError
from onnxkit.graph import marks
from onnxkit.graph.data_file import DataFile
from onnxkit.io import hub, naming
from onnxkit.io.sharing import is_needed
from onnxkit.io.write import Chunking


@dataclass(frozen=True)
class Origin:
    """The files that a model was loaded from."""

    path: Path | None
    """The model file, by the name that was given."""
    file: DataFile | None
    data_files: dict[str, DataFile]
    """The data files, by their locations."""

    @classmethod
    def of(cls, model: ir.Model) -> Origin:
        return cls(model.meta.get(marks.PATH), model.meta.get(marks.SOURCE), model.meta.get(marks.EXTERNAL_DATA, {}))

    @property
    def real_paths(self) -> set[Path]:
        return {file.path for file in (self.file, *self.data_files.values()) if file is not None}

    @property
    def chunk_count(self) -> int:
        return hub.chunk_count(self.path.name, self.data_files) if self.path else 0

    def is_at(self, destination: Path) -> bool:
        return self.file is not None and self.file.path == naming.real(destination)


@dataclass(frozen=True)
class DataNamer:
    destination: Path
    origin: Origin
    present: Collection[str]
    """The data files of the model that is at the destination now."""
    wanted: str | None = None
    """The caller's choice for the first data file."""
    replaced: Collection[Path] = ()
    """Other models that are replaced along with this one, and no longer need their weights."""
    promised: Collection[Path] = ()
    """The new data files of those models."""

    def chunking(self) -> Chunking:
        """Chunks keep their number, which programs pass to transformers.js, unless they outgrow a browser."""
        if self._preferred != self._first_chunk:
            return Chunking()
        count = self.origin.chunk_count
        if count < 2 and not (self._config and self._config.names_transformers_js):
            return Chunking()  # optimum fetches only the first
        sizes = [file.size for file in self.origin.data_files.values()] if count else []
        return Chunking(max(count, 1), max([hub.LARGEST_CHUNK, *sizes]))

    def names(self, count: int) -> list[str] | None:
        """The names for so many data files, or None if there are several and one of their names is not free."""
        is_chunked = self._preferred == self._first_chunk
        names = hub.chunk_names(self._stem, count) if is_chunked else [self._preferred]
        blocked = next((name for name in names if not self._is_free(name)), None)
        if blocked is None:
            return names
        if is_chunked and self._config and self._config.fetched_chunks(self.destination.name):
            raise ModelError(
                f"transformers.js looks for the weights of {self.destination.name} in {blocked}, which another model "
                "needs too; move that model out of the folder"
            )
        return [next(filter(self._is_free, self._spare_names()))] if count == 1 else None

    @cached_property
    def _preferred(self) -> str:
        if self.wanted is not None:
            return self.wanted
        if self.origin.is_at(self.destination):
            if hub.chunk_count(self.destination.name, self.present):
                return self._first_chunk
            if len(self.present) == 1 and self._can_keep(location := next(iter(self.present))):
                return location
        return next(self._spare_names())

    def _spare_names(self) -> Iterator[str]:
        if self._config is not None:
            yield self._first_chunk
        yield f"{self._stem}.data"
        yield from (f"{self._stem}.{number}.data" for number in itertools.count(1))

    def _can_keep(self, location: str) -> bool:
        folder = self.destination.parent
        data = folder / location
        is_inside = naming.real(data.parent).is_relative_to(naming.real(folder))
        return is_inside and data.is_file() and not naming.is_temporary(data.name) and not naming.is_model_name(data)

    def _is_free(self, location: str) -> bool:
        path = self.destination.parent / location
        is_input = naming.real(path) in self.origin.real_paths and not self.origin.is_at(self.destination)
        if is_input or naming.entry(path) in self.promised:
            return False
        return not is_needed(path, [self.destination, *self.replaced])

    @cached_property
    def _config(self) -> hub.HubConfig | None:
        return hub.HubConfig.of(self.destination)

    @property
    def _stem(self) -> str:
        return naming.as_utf8(self.destination.name)

    @property
    def _first_chunk(self) -> str:
        return hub.chunk_names(self._stem, 1)[0]
