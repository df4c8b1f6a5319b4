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
    """Fail before the work, and not after it."""
    require_writable(path)
    _extended(path, {Path("model.onnx"): {}})


def save(path: Path, reports: Mapping[Path, Report]) -> None:
    """The text that the file has stays as it is."""
    found = dict(pair for model, report in reports.items() for pair in _spellings(model, report))
    if news := {model: spellings for model, spellings in found.items() if spellings}:
        write_text(path, _extended(path, news))


def _spellings(model: Path, report: Report) -> Iterator[tuple[Path, Mapping[str, str]]]:
    data = report.to_dict()
    for name, each in data.get("files", {"": data}).items():
        yield model / name, each.get(KEY, {}).get("spellings", {})


def _extended(path: Path, spellings: Mapping[Path, Mapping[str, str]]) -> str:
    try:
        text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
        is_nested = path.name == "pyproject.toml" or "onnxkit" in tomllib.loads(text).get("tool", {})
        for model, chosen in spellings.items():
            files = json.dumps("/" + glob.escape(Path(relpath(model, path.parent)).as_posix()), ensure_ascii=False)
            table = ", ".join(f'{family} = "{name}"' for family, name in chosen.items())
            text += f"\n[[{'tool.onnxkit.' * is_nested}overrides]]\nfiles = {files}\nspellings = {{ {table} }}\n"
        tomllib.loads(text)
    except (OSError, ValueError) as error:
        raise OptionError(f"cannot add overrides to {path}: {error}") from None
    return text
