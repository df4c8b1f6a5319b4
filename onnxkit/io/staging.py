"""Writes a folder so that it appears whole or not at all."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from onnxkit.errors import ModelError
from onnxkit.io import naming
from onnxkit.io.tree import Tree


@contextmanager
def staged_folder(destination: Path, is_result: Callable[[Path], bool]) -> Iterator[Path]:
    """An empty folder, which takes the destination's place if the block ends well.

    A folder that is there already is replaced only if each of its files `is_result` of such a run.
    """
    place = naming.real(destination)
    draft = place.with_name(naming.temporary_name())
    earlier = place.with_name(naming.temporary_name())
    try:
        require_replaceable(destination, is_result)
        draft.mkdir()
        if place.exists():
            shutil.copymode(place, draft)
        yield draft
        require_replaceable(destination, is_result)
        if _is_working_folder(place):
            _exchange_contents(place, draft, earlier)
            return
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


def _is_working_folder(place: Path) -> bool:
    return place.exists() and place.samefile(".")


def _exchange_contents(place: Path, draft: Path, earlier: Path) -> None:
    """The folder itself stays, or this process and the user's shell would be left in one that is gone."""
    earlier.mkdir()
    moves = [(path, earlier / path.name) for path in place.iterdir()]
    moves += [(path, place / path.name) for path in draft.iterdir()]
    with ExitStack() as undo:
        for source, target in moves:
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()


def require_replaceable(folder: Path, is_result: Callable[[Path], bool]) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ModelError(f"cannot write {folder}: it is not a folder")
    try:
        foreign = next((path for path in Tree.at(folder, is_literal=True).entries if not is_result(path)), None)
    except OSError as error:
        raise ModelError(f"cannot write {folder}: {error.strerror or error}") from error
    if foreign is not None:
        loss = f"it holds {foreign}, which would be lost, since this run writes no such file"
        raise ModelError(f"cannot write {folder}: {loss}; name a new folder")
