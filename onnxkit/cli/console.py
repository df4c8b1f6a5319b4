"""Prints for the command. Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from onnxkit.errors import ModelError, OnnxkitError, RuleError, VerificationError
from onnxkit.terminal import printable


def show(line: str) -> None:
    """Print a line of the result."""
    print(printable(line), flush=True)


def say(message: str) -> None:
    """Print a line that is not part of the result."""
    print(printable(message), file=sys.stderr)


def warn(warnings: Iterable[str], model: Path | None = None) -> None:
    prefix = "warning: " if model is None else f"warning: {model}: "
    for warning in warnings:
        say(prefix + warning)


def hint(hints: Iterable[str]) -> None:
    for text in hints:
        say(f"hint: {text}")


def fail(error: OnnxkitError, model: str | Path | None = None) -> int:
    """Print the error, and return the exit code for it."""
    message = f"{error}{_line_at_fault(error)}"
    names_model = isinstance(error, ModelError) and str(model) in message
    if model is not None and not names_model:
        message = f"{model}: {message}"
    say(f"error: {message}")
    return 1 if isinstance(error, VerificationError) else 2


def _line_at_fault(error: OnnxkitError) -> str:
    """The place where a user's rule or plugin raised: the first frame that is neither onnxkit's nor Python's."""
    if error.__cause__ is None or not isinstance(error, RuleError):
        return ""
    not_the_users = (str(Path(__file__).parents[1]) + os.sep, str(Path(importlib.__file__).parent), "<")
    for frame in traceback.extract_tb(error.__cause__.__traceback__):
        if not frame.filename.startswith(not_the_users):
            return f" ({frame.filename}, line {frame.lineno})"
    return ""


def wants_colour() -> bool:
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    import colorama

    colorama.just_fix_windows_console()
    return True
