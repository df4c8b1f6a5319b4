"""Reads `A=B`, as flags and edits write it. A text of another form raises ValueError."""

from __future__ import annotations


def pair(text: str, separator: str = "=") -> tuple[str, str]:
    """The two sides of the last separator, since a name may hold one. Neither side may be empty."""
    name, _, value = text.rpartition(separator)
    if not name or not value:
        raise ValueError(f"expected NAME{separator}VALUE, not {text!r}")
    return name, value


def pairs(text: str) -> list[tuple[str, str]]:
    """The pairs in `A=B,C=D`. Where some part has no `=`, the commas belong to the names of a single pair."""
    parts = text.split(",")
    if all("=" in part for part in parts):
        return [pair(part.strip()) for part in parts]
    return [pair(text)]


def key_and_text(text: str) -> tuple[str, str]:
    """The two sides of the first `=`, for a value that is free text, which may hold a `=` or be empty."""
    key, separator, value = text.partition("=")
    if not key or not separator:
        raise ValueError(f"expected KEY=VALUE, not {text!r}")
    return key, value
