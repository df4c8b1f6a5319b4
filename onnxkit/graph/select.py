"""Lists of names as users write them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import TypeAlias

from onnxkit.errors import unknown_name

NameList: TypeAlias = str | Iterable[str]


def split_names(given: NameList, known: Collection[str]) -> list[str]:
    """Split at commas, except within a known name."""
    names: list[str] = []
    most_parts = None
    for argument in [given] if isinstance(given, str) else given:
        parts = argument.split(",")
        start = 0
        if len(parts) > 1 and most_parts is None:
            most_parts = 1 + max((name.count(",") for name in known), default=0)
        while start < len(parts):
            longest_first = (",".join(parts[start : start + count]) for count in range(most_parts or 1, 0, -1))
            spellings = (name for joined in longest_first for name in (joined, joined.strip()))
            names.append(next((name for name in spellings if name in known), parts[start].strip()))
            start += names[-1].count(",") + 1
    return list(dict.fromkeys(filter(None, names)))


def select(kind: str, given: NameList, known: Collection[str]) -> list[str]:
    """The known names that the user's stand for. Each must match some."""
    found: list[str] = []
    for name in split_names(given, known):
        if not (matches := matching(name, known)):
            raise unknown_name(kind, name, known)
        found += matches
    return list(dict.fromkeys(found))


def matching(name: str, known: Collection[str]) -> list[str]:
    """A name that is not known as it stands is a glob."""
    return [name] if name in known else [candidate for candidate in known if fnmatchcase(candidate, name)]
