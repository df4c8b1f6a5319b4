"""Writes a folder so that it appears whole or not at all."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxkit.errors import ModelError
from onnxkit.io import naming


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

    def require_replaceable() -> None:
        if place.exists() and not place.is_dir():
            raise ModelError(f"cannot write {destination}: it is not a folder")
        for path in (path for path in (files_in(place) if place.exists() else ()) if not is_result(path)):
            raise ModelError(f"cannot write {destination}: it holds {path}, which would be lost; name a new folder")

    try:
        require_replaceable()
        draft.mkdir()
        yield draft
        require_replaceable()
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
