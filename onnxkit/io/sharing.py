"""Finds out whether other models keep their weights in a file."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from onnxkit.io import naming, text_models
from onnxkit.io.load import data_paths

_HEAD_BYTES = 1024


def is_needed(data: Path, replaced: Collection[Path]) -> bool:
    """Whether a model names this file, other than the `replaced` ones and the links to them."""
    if not data.is_file():
        return data.exists()
    leaving = {naming.entry(path) for path in replaced}
    place = naming.entry(data)
    for model in _models_above(data):
        if leaving.isdisjoint((naming.entry(model), naming.real(model))) and place in files_named_by(model):
            return True
    return False


def files_named_by(model: Path) -> set[Path]:
    """The model's data files, and the targets of those that are links."""
    return {place for path in data_paths(model) for place in (naming.entry(path), naming.real(path))}


def may_be_model(path: Path) -> bool:
    """Go by the first field, `ir_version`, and not by the name: `model.onnx.bak` is a model too."""
    if not os.path.isfile(path) or naming.is_temporary(path.name):  # noqa: PTH113 (it tolerates any error)
        return False
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return False
    is_text = text_models.format_of(path) is not None and (b"ir_version" in head or b"irVersion" in head)
    return is_text or head.startswith(text_models.FIRST_BINARY_BYTE)


def _models_above(data: Path) -> Iterator[Path]:
    """A location cannot climb out of its model's folder, so only the folders above a file hold models that name it."""
    folders = dict.fromkeys(naming.real(folder) for folder in (*data.absolute().parents, *naming.entry(data).parents))
    for folder in folders:
        if os.access(folder, os.R_OK):
            yield from filter(may_be_model, folder.iterdir())
