"""What every layer needs to show things on a terminal: harmless text and progress bars."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from tqdm import tqdm

_bars_wanted = ContextVar("bars_wanted", default=False)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a model cannot drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Let long steps draw bars. The library is silent outside this block."""
    token = _bars_wanted.set(True)
    try:
        yield
    finally:
        _bars_wanted.reset(token)


def progress(step: str, total: int | None, unit: str) -> tqdm[NoReturn]:
    """A bar on stderr, which appears only on a terminal and once the step has taken a second."""
    from tqdm import tqdm  # `--help` has no use for it

    shown = _bars_wanted.get() and sys.stderr.isatty()
    return tqdm(desc=step, total=total, unit=unit, unit_scale=unit == "B", delay=1, leave=False, disable=not shown)
