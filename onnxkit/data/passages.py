"""Reads passages and chats from .txt and .jsonl files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, TypeAlias

from onnxkit.data.chats import Chat
from onnxkit.errors import OptionError
from onnxkit.io.load import LFS_POINTER
from onnxkit.io.text_files import read_text

Passage: TypeAlias = str | Chat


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
        rows = (_parsed(line, f"line {number} of {path}") for number, line in lines.items())
        passages = [row for row in rows if row is not None]
    if not passages:
        raise OptionError(f"{path} holds no text")
    return passages


def _parsed(line: str, place: str) -> Passage | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{place} is not JSON: {error}") from None
    content = _content_of(row) if isinstance(row, dict) else row
    if content in (None, []):
        return None
    if isinstance(content, str):
        return content if content.strip() else None
    if not isinstance(content, list) or not all(isinstance(message, dict) and "role" in message for message in content):
        raise OptionError(
            f'{place} is no list of messages with a "role" and a "content", and has no "messages" or "text"'
        )
    return Chat(content, _variables_of(row) if isinstance(row, dict) else {})


def _content_of(row: dict[str, Any]) -> Any:
    """The messages or the text of a row. A row with neither key may be a lone message."""
    if not row or "messages" in row or "text" in row:
        return row.get("messages") or row.get("text")
    return [row]


def _variables_of(row: dict[str, Any]) -> dict[str, Any]:
    variables = {key: row[key] for key in ("tools", "documents") if isinstance(row.get(key), list)}
    further = row.get("chat_template_kwargs")
    return variables | further if isinstance(further, dict) else variables
