"""Names for temporary files, and for a data file that takes nothing from another model."""

from __future__ import annotations

import itertools
import os
import re
import secrets
from collections.abc import Collection
from pathlib import Path

from onnxkit.io.load import data_locations

_NOT_UTF8 = re.compile("[\ud800-\udfff]")


def is_utf8(name: str) -> bool:
    return _NOT_UTF8.search(name) is None


def may_be_data_file(path: Path, destination: Path) -> bool:
    """Whether `data_location` could choose this path for a model at the destination."""
    is_named = re.fullmatch(rf"{re.escape(destination.name)}(\.\d+)?\.data", path.name) is not None
    return is_named and real(path.parent) == real(destination.parent)


def temporary_name() -> str:
    return f".onnxkit-{secrets.token_hex(6)}.tmp"


def is_temporary(name: str) -> bool:
    return re.fullmatch(r"\.onnxkit-[0-9a-f]+\.tmp", name) is not None


def real(path: Path) -> Path:
    """`Path.resolve`, which before Python 3.13 raises on a loop of links."""
    return Path(os.path.realpath(path))


def data_location(destination: Path, preferred: Collection[str], taken: Collection[Path]) -> str:
    """The preferred name, if there is just one, or else `DESTINATION.data`, unless another model needs that file."""
    folder = destination.parent
    kept = [name for name in preferred if len(preferred) == 1 and _is_own_data_file(folder, name)]
    stem = _NOT_UTF8.sub("_", destination.name)  # a model stores the name as text
    candidates = itertools.chain(kept, [f"{stem}.data"], (f"{stem}.{number}.data" for number in itertools.count(1)))
    return next(it for it in candidates if real(folder / it) not in taken and not is_needed(folder / it, destination))


def _is_own_data_file(folder: Path, location: str) -> bool:
    data = folder / location
    inside = real(data.parent).is_relative_to(real(folder))
    return inside and data.is_file() and not is_temporary(data.name) and data.suffix != ".onnx"


def is_needed(data: Path, destination: Path) -> bool:
    """Whether a model near the destination, other than the one there, keeps its weights in this file."""
    if not data.is_file():
        return data.exists()
    nearby = (path for folder in {destination.parent, data.parent} for path in folder.iterdir())
    others = (path for path in nearby if path not in (destination, data) and _may_be_model(path))
    used = (other.parent / location.replace("\0", "") for other in others for location in data_locations(other))
    entry = real(data.parent) / data.name
    return any(entry in (real(path.parent) / path.name, real(path)) for path in used)


def _may_be_model(path: Path) -> bool:
    """Go by the first field, `ir_version`, and not by the name: `model.onnx.bak` is a model too."""
    if not path.is_file() or is_temporary(path.name) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(1) == b"\x08"
