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
    if isinstance(source, Mapping):
        return source
    try:
        return json.loads(Path(source).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise OptionError(f"cannot read the plan {source}: {getattr(error, 'strerror', None) or error}") from error


def require_version(plan: Mapping[str, Any]) -> None:
    if (version := plan.get("format_version")) != FORMAT_VERSION:
        raise OptionError(f"the plan has format_version {version!r}, and this release reads {FORMAT_VERSION}")


def folder_plan(plans: Mapping[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "files": dict(plans)}


def plans_by_file(plan: Any, names: Collection[str]) -> Mapping[str, Any]:
    """The plan of each model. A model's own plan serves for a folder of one, and a folder's for one of its models."""
    files = plan.get("files") if isinstance(plan, Mapping) else None
    if not isinstance(files, Mapping):
        if len(names) > 1:
            raise OptionError('the plan of a folder has "files", which maps the name of each model to its plan')
        return dict.fromkeys(names, plan)
    require_version(plan)
    if len(names) == len(files) == 1:
        return dict(zip(names, files.values(), strict=True))
    # A lone model must be in the plan, and a plan for a folder may leave models out.
    wanted, known = (names, files) if len(names) == 1 else (files, names)
    for name in wanted:
        if name not in known:
            raise unknown_name("model", name, known)
    return files
