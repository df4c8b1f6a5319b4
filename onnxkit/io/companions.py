"""The files that stand beside an exported model: its settings, its tokenizer and its chat template."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxkit.errors import ModelError
from onnxkit.io.text_files import read_text

HUB_SUBFOLDER = "onnx"
GENAI_CONFIG = "genai_config.json"
_CONFIGS = ("generation_config.json", "config.json", GENAI_CONFIG)


@dataclass(frozen=True)
class Companions:
    folders: tuple[Path, ...] = ()
    """The nearest first."""

    @classmethod
    def of(cls, model: Path | None) -> Companions:
        """The model's companions. On the hub, models lie in a subfolder, and the rest above it."""
        if model is None:
            return cls()
        folder = model.absolute().parent
        return cls((folder, folder.parent) if folder.name == HUB_SUBFOLDER else (folder,))

    def find(self, name: str) -> Path | None:
        return next((path for folder in self.folders if (path := folder / name).is_file()), None)

    def text(self, name: str) -> str | None:
        if (path := self.find(name)) is None:
            return None
        try:
            return read_text(path)
        except (OSError, UnicodeDecodeError) as error:
            raise ModelError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error

    def table(self, name: str) -> dict[str, Any]:
        """A JSON file's object, which is empty if there is no such file."""
        try:
            table = json.loads(self.text(name) or "{}")
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{self.find(name)} is not JSON: {error}") from error
        if not isinstance(table, dict):
            raise ModelError(f"{self.find(name)} holds no JSON object")
        return table

    @property
    def feature_extractor(self) -> dict[str, Any]:
        """How sound is prepared. transformers 5 stores that within the processor's settings, which come first."""
        processor = self.table("processor_config.json")
        nested = processor.get("feature_extractor", processor.get("audio_processor"))
        return nested if isinstance(nested, dict) else self.table("preprocessor_config.json")

    def numbers(self, *keys: str) -> list[int]:
        """The first of these settings that is a whole number or a list of them."""
        tables = [*map(self.table, _CONFIGS), self.feature_extractor]
        for table in tables:
            tables += (table[key] for key in ("model", "decoder", "text_config") if isinstance(table.get(key), dict))
        values = (table.get(key) for key in keys for table in tables)
        lists: Iterator[list[Any]] = (value if isinstance(value, list) else [value] for value in values)
        return next((each for each in lists if each and all(type(number) is int for number in each)), [])

    def number(self, *keys: str) -> int | None:
        return next(iter(self.numbers(*keys)), None)

    @property
    def context_length(self) -> int | None:
        return self.number("context_length", "max_position_embeddings", "n_positions", "max_target_positions")
