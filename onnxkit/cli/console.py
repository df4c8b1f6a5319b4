"""Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from onnxkit.errors import ModelError, OnnxkitError, RuleError, VerificationError


def say(message: str) -> None:
    from onnxkit.terminal import printable

    print(printable(message), file=sys.stderr)


def show(line: str) -> None:
    from onnxkit.terminal import printable

    print(printable(line), flush=True)


def fail(error: OnnxkitError, model: str | Path = "") -> int:
    """Show the error, and return the exit code for it."""
    is_named = not model or (isinstance(error, ModelError) and str(model) in str(error))
    say(f"error: {'' if is_named else f'{model}: '}{error}{_line_at_fault(error)}")
    return 1 if isinstance(error, VerificationError) else 2


def _line_at_fault(error: OnnxkitError) -> str:
    """Where a user's rule or plugin raised: the first line on the way there that is not ours or Python's."""
    if error.__cause__ is None or not isinstance(error, RuleError):
        return ""
    ours = (str(Path(__file__).parents[1]) + os.sep, str(Path(importlib.__file__).parent), "<")
    frames = traceback.extract_tb(error.__cause__.__traceback__)
    return next((f" ({it.filename}, line {it.lineno})" for it in frames if not it.filename.startswith(ours)), "")


def wants_colour() -> bool:
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    import colorama

    colorama.just_fix_windows_console()
    return True


class ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"onnxkit {version('onnxkit')}")
        parser.exit()
