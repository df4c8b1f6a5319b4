"""Reads passages, pairs of texts and chats from .txt, .tsv and .jsonl files."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from onnxkit.data.chats import Chat
from onnxkit.errors import OptionError
from onnxkit.io.load import LFS_POINTER
from onnxkit.io.text_files import read_text

_PAIR_KEYS = (
    *((first, second) for first in ("query", "question") for second in ("text", "passage", "document")),
    *(("query", second) for second in ("texts", "passages", "documents")),
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
)


class Pair(NamedTuple):
    """Two texts that a model reads together, such as a query and a document."""

    first: str
    second: str


Passage: TypeAlias = str | Chat | Pair


def read_passages(path: Path) -> list[Passage]:
    """The passages in a file, one for each line. Lines and rows that are empty are left out."""
    try:
        text = read_text(path)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise OptionError(f"cannot read {path} as text in UTF-8 or UTF-16: {cause}") from None
    if text.startswith(LFS_POINTER.decode()):
        raise OptionError(f"{path} is a Git LFS pointer; fetch it with `git lfs pull`")
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    passages: list[Passage] = list(lines.values())
    if path.suffix.lower() == ".jsonl":
        passages = [row for number, line in lines.items() for row in _parsed(line, f"line {number} of {path}")]
    elif all(line.strip().count("\t") == 1 for line in lines.values()):
        passages = [Pair(*line.strip().split("\t")) for line in lines.values()]
    elif path.suffix.lower() == ".tsv":
        raise OptionError(f"each line of {path} must hold two texts, with a tab between them")
    if not passages:
        raise OptionError(f"{path} holds no text")
    return passages


def _parsed(line: str, place: str) -> Sequence[Passage]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{place} is not JSON: {error}") from None
    if pairs := _pairs_in(row):
        return pairs
    content = _content_of(row) if isinstance(row, dict) else row
    if content in (None, []):
        return []
    if isinstance(content, str):
        return [content] if content.strip() else []
    if not isinstance(content, list) or not all(isinstance(message, dict) and "role" in message for message in content):
        raise OptionError(
            f'{place} is no list of messages with a "role" and a "content", no pair of texts, '
            'and has no "messages" or "text"'
        )
    return [Chat(content, _variables_of(row) if isinstance(row, dict) else {})]


def _pairs_in(row: Any) -> list[Pair]:
    """A list of two texts is a pair, and so is a query with a text, or with each of several."""
    if isinstance(row, dict) and "messages" not in row:
        row = next(([row[key] for key in keys] for keys in _PAIR_KEYS if row.keys() >= set(keys)), None)
    if not isinstance(row, list) or len(row) != 2 or not isinstance(row[0], str):
        return []
    seconds = row[1] if isinstance(row[1], list) else [row[1]]
    return [Pair(row[0], second) for second in seconds if isinstance(second, str)]


def _content_of(row: dict[str, Any]) -> Any:
    """The messages or the text of a row. A row with neither key may be a lone message."""
    if not row or "messages" in row or "text" in row:
        return row.get("messages") or row.get("text")
    return [row]


def _variables_of(row: dict[str, Any]) -> dict[str, Any]:
    variables = {key: row[key] for key in ("tools", "documents") if isinstance(row.get(key), list)}
    further = row.get("chat_template_kwargs")
    return variables | further if isinstance(further, dict) else variables
