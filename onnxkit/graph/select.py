"""Lists of names as users write them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TypeAlias

from onnxkit.errors import unknown_name

NameList: TypeAlias = str | Iterable[str]


def split_names(words: NameList, known: Collection[str]) -> list[str]:
    """Split at commas, except within a known name."""
    names: list[str] = []
    for word in [words] if isinstance(words, str) else words:
        parts = word.split(",")
        while parts:
            longest_first = (",".join(parts[:count]) for count in range(len(parts), 0, -1))
            spellings = (name for joined in longest_first for name in (joined, joined.strip()))
            names.append(next((name for name in spellings if name in known), parts[0].strip()))
            del parts[: names[-1].count(",") + 1]
    return list(dict.fromkeys(filter(None, names)))


def resolve_names(kind: str, words: NameList, known: Collection[str]) -> list[str]:
    names = split_names(words, known)
    for name in names:
        if name not in known:
            raise unknown_name(kind, name, known)
    return names
