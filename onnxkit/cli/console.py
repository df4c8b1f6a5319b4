"""Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from onnxkit.errors import OnnxkitError, VerificationError


def say(message: str) -> None:
    from onnxkit.terminal import printable

    print(printable(message), file=sys.stderr)


def fail(error: OnnxkitError, prefix: str = "") -> int:
    """Show the error, and return the exit code for it."""
    say(f"error: {prefix}{error}")
    return 1 if isinstance(error, VerificationError) else 2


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
