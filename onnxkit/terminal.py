"""What every layer needs to show things on a terminal: harmless text and progress bars."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 20


class _Lines:
    """Stands in for a terminal in a pipe or a log: of all that bars draw, it lets a line through now and then."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def write(self, text: str) -> None:
        if text.strip() and time.monotonic() - self._last >= _SECONDS_BETWEEN_LINES:
            self._last = time.monotonic()
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


_lines = ContextVar[_Lines | None]("lines", default=None)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Let long steps show their progress. The library is silent outside this block."""
    token = _lines.set(_Lines())
    try:
        yield
    finally:
        _lines.reset(token)


def progress(step: str, total: int | None, unit: str) -> tqdm[NoReturn]:
    """On a terminal, a bar that appears once the step has taken a second. Elsewhere, a line now and then."""
    from tqdm import tqdm  # `--help` has no use for it

    lines = _lines.get()
    bar = partial(tqdm, desc=step, total=total, unit=unit, unit_scale=unit == "B", leave=False, disable=lines is None)
    if sys.stderr.isatty():
        return bar(delay=1)
    counts = "{unit} {n_fmt}" if total is None else "{percentage:.0f}%"
    return bar(file=lines, position=0, miniters=0, bar_format=f"{{desc}}: {counts}")
