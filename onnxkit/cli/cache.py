"""Remembers the files that were slim already, so that a hook need not slim them again."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxkit.engines.providers import onnxruntime_version
from onnxkit.errors import OptionError
from onnxkit.io.load import PathLike, data_paths
from onnxkit.io.save import write_text


@dataclass(frozen=True)
class CacheEntry:
    """A file whose name is the hash of all that decides the result, and which holds the run's warnings."""

    path: Path

    @classmethod
    def of(cls, folder: Path, model: Path, options: Mapping[str, Any], files: Iterable[PathLike]) -> CacheEntry:
        """The entry for this model under these options, which name the `files`."""
        digests = [_digest(Path(file)) for file in (model, *data_paths(model), *files)]
        parts = [_installation(), sorted(options.items()), digests]
        with np.printoptions(threshold=np.iinfo(np.int32).max, floatmode="unique"):
            return cls(folder / hashlib.sha256(ascii(parts).encode()).hexdigest())

    def warnings(self) -> list[str] | None:
        """The warnings of the run that made the entry, or None if there was no such run."""
        try:
            return [*map(str, json.loads(self.path.read_bytes()))]
        except (OSError, ValueError):
            return None

    def save(self, warnings: list[str]) -> None:
        try:
            self.path.parent.mkdir(parents=True)
            write_text(self.path.with_name(".gitignore"), "*\n")
        except FileExistsError:
            pass
        except OSError as error:
            raise OptionError(f"cannot make the cache {self.path.parent}: {error.strerror}") from error
        write_text(self.path, json.dumps(warnings))


@cache
def _installation() -> list[str | None]:
    """The versions of the libraries, and hashes of onnxkit's source, since a hook may be pinned to any commit."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return [onnx.__version__, ir.__version__, np.__version__, onnxruntime_version(), *map(_digest, sources)]


def _digest(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # the run itself will say so
        return None
