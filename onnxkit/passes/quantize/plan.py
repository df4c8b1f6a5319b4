"""The plan: each layer's scheme, as JSON that can be edited and applied again."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxkit.errors import OptionError
from onnxkit.io.load import PathLike
from onnxkit.passes.quantize.schemes import Assignment, Scheme, scheme_named

FORMAT_VERSION = 1


def plan_of(assignment: Assignment) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "layers": {layer.name: str(scheme) for layer, scheme in assignment.items()},
    }


def read_plan(source: PathLike | Mapping[str, Any]) -> dict[str, Scheme]:
    """The scheme of each layer that the plan names."""
    try:
        plan = source if isinstance(source, Mapping) else json.loads(Path(source).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise OptionError(f"cannot read the plan {source}: {getattr(error, 'strerror', None) or error}") from error
    if not isinstance(plan, Mapping) or not isinstance(plan.get("layers"), Mapping):
        raise OptionError('a plan is a JSON object whose "layers" maps each layer\'s name to its scheme')
    if (version := plan.get("format_version")) != FORMAT_VERSION:
        raise OptionError(f"the plan has format_version {version!r}, and this release reads {FORMAT_VERSION}")
    schemes = {}
    for name, scheme in plan["layers"].items():
        try:
            schemes[name] = scheme_named(str(scheme))
        except OptionError as error:
            raise OptionError(f"the plan's layer {name!r}: {error}") from None
    return schemes
