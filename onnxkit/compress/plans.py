"""The file that holds a plan: that of one model, or one for each model of a folder."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from onnxkit.errors import OptionError, unknown_name
from onnxkit.io.load import PathLike

FORMAT_VERSION = 1


def read_plan(source: PathLike | Mapping[str, Any]) -> Any:
    try:
        return source if isinstance(source, Mapping) else json.loads(Path(source).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise OptionError(f"cannot read the plan {source}: {getattr(error, 'strerror', None) or error}") from error


def require_version(plan: Mapping[str, Any]) -> None:
    if (version := plan.get("format_version")) != FORMAT_VERSION:
        raise OptionError(f"the plan has format_version {version!r}, and this release reads {FORMAT_VERSION}")


def folder_plan(plans: Mapping[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "files": dict(plans)}


def plans_by_file(plan: Any, names: Collection[str]) -> Mapping[str, Any]:
    """A model's own plan serves for a folder of one, and a folder's for one of its models."""
    if not isinstance(plan, Mapping) or not isinstance(files := plan.get("files"), Mapping):
        if len(names) > 1:
            raise OptionError('the plan of a folder has "files", which maps the name of each model to its plan')
        return dict.fromkeys(names, plan)
    require_version(plan)
    if len(names) == len(files) == 1:
        return dict(zip(names, files.values(), strict=True))
    for name in (name for name in (names if len(names) == 1 else files) if name not in files or name not in names):
        raise unknown_name("model", name, files if len(names) == 1 else names)
    return files
