"""Keeps the files that a run writes off those that it reads, and off each other."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from pathlib import Path

from onnxkit.errors import OptionError
from onnxkit.io import naming
from onnxkit.io.companions import GENAI_CONFIG
from onnxkit.io.folder import ModelFolder, folder_at
from onnxkit.io.load import PathLike, data_paths

_SETTINGS_FILES = ("*config.json", "tokenizer.json", "*_tokens*.json", "vocab.json", "chat_template.*")


def require_apart(
    models: Iterable[tuple[PathLike | None, PathLike | None]] = (),
    reads: Iterable[PathLike | None] = (),
    writes: Iterable[PathLike | None] = (),
) -> None:
    """`models` pairs each source with its destination, which may be the source itself. The others are further files."""
    pairs = [(Path(source) if source else None, Path(result) if result else None) for source, result in models]
    further = [Path(path) for path in writes if path]
    inputs = [Path(path) for path in reads if path]
    results = [(source, result) for source, result in pairs if result is not None]
    for path in (*inputs, *further):
        if any(naming.may_be_data_file(path, result) for _, result in results):
            raise OptionError(f"{path} is where the result's weights may go; give it another name")
    for source, result in results:
        if source is not None and source != result and (folder := folder_at(source)) is not None:
            _require_outside_result(folder, result, inputs, further)
    sources = [source for source, _ in pairs if source is not None]
    if further:
        inputs += [path for source in sources if (folder := folder_at(source)) for path in _read_in(folder)]
    if further or len(pairs) > 1:  # saving a model already spares its own weights
        inputs += [path for source in sources for path in data_paths(source)]
    taken = {_identity(path): f"{path}, which is an input too" for path in (*sources, *inputs)}
    for source, path in (*results, *((None, path) for path in further)):
        key = _identity(path)
        if key in taken and (source is None or _identity(source) != key):
            raise OptionError(f"writing {path} would overwrite {taken[key]}")
        taken[key] = f"{path}, which is an output too"


def is_directly_in(path: PathLike, folder: PathLike) -> bool:
    """Whether a file would lie at the top of a folder, which need not exist yet."""
    return naming.real(Path(path).parent) == naming.real(Path(folder))


def _require_outside_result(folder: ModelFolder, result: Path, inputs: list[Path], further: list[Path]) -> None:
    """A folder's result replaces all that the destination holds."""
    place = naming.real(result)
    if place == naming.real(folder.root):
        return
    for path in inputs:
        if naming.real(path).is_relative_to(place):
            raise OptionError(f"writing {result} would overwrite {path}, which is an input too")
    for path in further:
        if (entry := naming.entry(path)).is_relative_to(place):
            name = entry.relative_to(place)
            if (folder.root / name).exists() or name == Path(GENAI_CONFIG):
                raise OptionError(f"writing {path} would overwrite a file of the result; give it another name")


def _read_in(folder: ModelFolder) -> list[Path]:
    settings = (path for pattern in _SETTINGS_FILES for path in folder.root.glob(pattern))
    return [*folder.model_files, *settings]


def _identity(path: Path) -> Hashable:
    """Equal for two names of one file, whether it exists yet or not."""
    try:
        status = path.stat()
    except OSError:
        return naming.real(path)
    return status.st_dev, status.st_ino
