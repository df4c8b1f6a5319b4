"""Adds what `--tune` has found to a settings file, as an override for each model."""

from __future__ import annotations

import glob
import json
import tomllib
from collections.abc import Iterator, Mapping
from os.path import relpath
from pathlib import Path

from onnxkit.errors import OptionError
from onnxkit.io.save import require_writable, write_text
from onnxkit.passes.tuning import KEY
from onnxkit.report.report import Report


def require_extensible(path: Path) -> None:
    """Fail before the tuning if the file could not take its results."""
    require_writable(path)
    _extended(path, {Path("model.onnx"): {}})


def save(path: Path, reports: Mapping[Path, Report]) -> None:
    """Append an override for each model that has spellings. The text that the file has stays as it is."""
    found = dict(pair for model, report in reports.items() for pair in _spellings(model, report))
    by_model = {model: spellings for model, spellings in found.items() if spellings}
    if by_model:
        write_text(path, _extended(path, by_model))


def _spellings(model: Path, report: Report) -> Iterator[tuple[Path, Mapping[str, str]]]:
    """The model, or each model of a folder, with the spellings that were chosen for it."""
    whole = report.to_dict()
    for name, part in whole.get("files", {"": whole}).items():
        yield model / name, part.get(KEY, {}).get("spellings", {})


def _extended(path: Path, spellings: Mapping[Path, Mapping[str, str]]) -> str:
    """The text of the settings file, with the overrides after it."""
    try:
        text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
        is_nested = path.name == "pyproject.toml" or "onnxkit" in tomllib.loads(text).get("tool", {})
        header = "[[tool.onnxkit.overrides]]" if is_nested else "[[overrides]]"
        for model, chosen in spellings.items():
            pattern = "/" + glob.escape(Path(relpath(model, path.parent)).as_posix())
            entries = ", ".join(f'{family} = "{name}"' for family, name in chosen.items())
            text += f"\n{header}\nfiles = {json.dumps(pattern, ensure_ascii=False)}\nspellings = {{ {entries} }}\n"
        tomllib.loads(text)  # an inline list of overrides cannot be added to
    except (OSError, ValueError) as error:
        raise OptionError(f"cannot add overrides to {path}: {error}") from None
    return text
