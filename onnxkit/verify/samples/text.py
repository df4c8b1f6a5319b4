"""Reads passages and chats, and turns them into tokens."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from onnxkit.errors import OptionError, require_extra
from onnxkit.io.companions import Companions

Chat: TypeAlias = list[dict[str, Any]]
Passage: TypeAlias = str | Chat

TOKENIZER = "tokenizer.json"
BUILT_IN = (
    "The ferry left the harbour at 7:40, an hour late, and nobody on board could say why. By noon the fog had lifted,",
    "Translate to German: Where is the nearest station?",
    "To make bread, mix 500 g of flour with water, salt and yeast. Let the dough rest until it has",
    "def mean(values): return sum(values) / len(values)  # fails on an empty list, because",
)
_TRAINING_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")
_DATE = date(2025, 1, 1)
"""For templates that state today's, so that runs repeat."""


def read_passages(path: Path) -> Iterator[Passage]:
    """One a line."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise OptionError(f"cannot read {path} as text in UTF-8: {getattr(error, 'strerror', error)}") from None
    if not any(line.strip() for line in lines):
        raise OptionError(f"{path} holds no text")
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield _parsed(line, f"line {number} of {path}") if path.suffix.lower() == ".jsonl" else line


def _parsed(line: str, place: str) -> Passage:
    try:
        item = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{place} is not JSON: {error}") from None
    if isinstance(item, dict):
        item = item.get("messages") or item.get("text") or [item]
    is_chat = isinstance(item, list) and all(isinstance(it, dict) and {"role", "content"} <= it.keys() for it in item)
    if not item or not (is_chat or isinstance(item, str)):
        raise OptionError(
            f'{place} is no list of messages with a "role" and a "content", and has no "messages" or "text"'
        )
    return item  # type: ignore[no-any-return]


class Tokenizer:
    def __init__(self, path: Path) -> None:
        """From a tokenizer.json, or its folder."""
        require_extra("text", "reading text", "tokenizers")
        import tokenizers

        path = path / TOKENIZER if path.is_dir() else path
        try:
            loaded = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the package raises nothing narrower
            raise OptionError(f"cannot load the tokenizer {path}: {error}") from error
        self._companions, self._settings = Companions((path.parent,)), dict[str, None]()
        if hasattr(loaded, "compile"):  # from version 1.0
            loaded, self._settings = loaded.compile(), {"padding": None, "truncation": None}
        else:
            loaded.no_padding()
            loaded.no_truncation()
        self._loaded: Any = loaded

    def encode(self, passage: Passage, longest: int, keeps_end: bool = False) -> list[int]:
        """`keeps_end` is for an encoder, which expects the token that closes a text even after a cut."""
        is_marked = not isinstance(passage, str) and self._template is not None
        text = passage if isinstance(passage, str) else self._rendered(passage)
        ids: list[int] = list(self._loaded.encode(text, add_special_tokens=not is_marked, **self._settings).ids)
        return ids if len(ids) <= longest else [*ids[: longest - 1], ids[-1 if keeps_end else longest - 1]]

    @cached_property
    def _config(self) -> dict[str, Any]:
        return self._companions.table("tokenizer_config.json")

    @cached_property
    def _template(self) -> str | None:
        found = self._companions.text("chat_template.jinja") or self._config.get("chat_template")
        if isinstance(found, list):
            found = next((it.get("template") for it in found if it.get("name") == "default"), None)
        return _TRAINING_TAG.sub("", found) if isinstance(found, str) else None

    def _rendered(self, chat: Sequence[dict[str, Any]]) -> str:
        if self._template is None:
            return "\n".join(str(message["content"]) for message in chat)
        require_extra("text", "a chat template", "jinja2")
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        tokens = {
            key: it.get("content") if isinstance(it, dict) else it
            for key, it in self._config.items()
            if key.endswith("_token")
        }
        try:
            return sandbox.from_string(self._template).render(
                tokens,
                messages=chat,
                add_generation_prompt=chat[-1]["role"] != "assistant",
                raise_exception=refuse,
                strftime_now=_DATE.strftime,
            )
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise OptionError(f"the tokenizer's chat template fails on a chat: {error}") from error
