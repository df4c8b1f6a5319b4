"""The errors that onnxkit raises on purpose. Anything else is a bug."""

from __future__ import annotations

import difflib
import importlib.util
from collections.abc import Iterable
from typing import Any


class OnnxkitError(Exception):
    """The base of every error below."""


class ModelError(OnnxkitError):
    """A model cannot be read or written."""


class MalformedGraphError(ModelError):
    """A file is ONNX, but its nodes do not form a graph."""


class OptionError(OnnxkitError):
    """An option is malformed, or does not fit the model."""


class RuleError(OnnxkitError):
    """A rule raised, built something invalid, or never stopped firing."""


class VerificationError(OnnxkitError):
    """The result fails the checker or differs from the original, or a strict run could not compare them."""

    def __init__(self, message: str | None, report: Any = None, is_partly_written: bool = False) -> None:
        super().__init__(message)
        self.is_partly_written = is_partly_written
        """Whether other results of the run have passed, and were written."""
        self.report = report
        """The run's `Report`, where there was a run."""


def require_extra(extra: str, purpose: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise OptionError(
                f"{purpose} needs {package}, which comes with the {extra} extra: pip install 'onnxkit[{extra}]'"
            )


def unknown_name(kind: str, name: str, known: Iterable[str]) -> OptionError:
    """An error for a name that matches nothing, listing the near ones."""
    names = list(known)
    if near := difflib.get_close_matches(name, names, n=5, cutoff=0.5):
        return OptionError(f"no {kind} is named {name!r}; did you mean {', '.join(map(repr, near))}?")
    listed = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
    return OptionError(f"no {kind} is named {name!r}; " + (f"there are {listed}" if names else "there are none"))
