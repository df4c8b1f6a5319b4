"""Turns passages and chats into tokens."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxkit.data.chats import ChatTemplates
from onnxkit.data.passages import Pair, Passage
from onnxkit.errors import OptionError, require_extra
from onnxkit.io.companions import Companions
from onnxkit.io.text_files import read_text

TOKENIZER = "tokenizer.json"
BUILT_IN = (
    "The ferry left the harbour at 7:40, an hour late, and nobody on board could say why. By noon the fog had lifted,",
    "Translate to German: Where is the nearest station?",
    "To make bread, mix 500 g of flour with water, salt and yeast. Let the dough rest until it has",
    "def mean(values): return sum(values) / len(values)  # fails on an empty list, because",
)


class Tokenizer:
    def __init__(self, path: Path) -> None:
        """Load a tokenizer.json, or the one in a folder."""
        require_extra("text", "reading text", "tokenizers")
        import tokenizers

        path = path / TOKENIZER if path.is_dir() else path
        try:
            loaded = tokenizers.Tokenizer.from_str(read_text(path))
        except Exception as error:  # the package raises nothing narrower
            raise OptionError(f"cannot load the tokenizer {path}: {error}") from error
        self._templates = ChatTemplates(Companions((path.parent,)))
        self._encode_options: dict[str, None] = {}
        self._is_compiled = hasattr(loaded, "compile")
        if hasattr(loaded, "compile"):  # from version 1.0
            loaded = loaded.compile()
            self._encode_options = {"padding": None, "truncation": None}
        else:
            loaded.no_padding()
            loaded.no_truncation()
        self._loaded: Any = loaded

    def encode(self, passage: Passage, longest: int, keeps_end: bool = False) -> list[int]:
        """The passage's token ids, cut to at most `longest`.

        `keeps_end` is for an encoder, which expects the token that closes a text even after a cut.
        """
        if isinstance(passage, Pair):
            return self.encode_pair(passage, longest)[0]
        if isinstance(passage, str):
            text, has_special_tokens = passage, False
        elif (rendered := self._templates.rendered(passage)) is not None:
            text, has_special_tokens = rendered, True
        else:
            text, has_special_tokens = passage.plain_text, False
        encoding = self._loaded.encode(_whole(text), add_special_tokens=not has_special_tokens, **self._encode_options)
        return _cut(encoding.ids, longest) if keeps_end else list(encoding.ids)[:longest]

    def encode_pair(self, pair: Pair, longest: int) -> tuple[list[int], list[int]]:
        """The token ids, and for each the number of its segment."""
        texts = tuple(map(_whole, pair))
        encoding = (
            self._loaded.encode(texts, **self._encode_options) if self._is_compiled else self._loaded.encode(*texts)
        )
        return _cut(encoding.ids, longest), _cut(encoding.type_ids, longest)


def _whole(text: str) -> str:
    """JSON can hold half of an emoji, where a text was cut, and no tokenizer takes that."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _cut(numbers: Sequence[int], longest: int) -> list[int]:
    """The last one stays."""
    return [*numbers[: longest - 1], numbers[-1]] if len(numbers) > longest else list(numbers)
