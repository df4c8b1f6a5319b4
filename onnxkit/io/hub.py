"""Where optimum and transformers.js look for a model's weights.

Both fetch `MODEL.onnx_data`. transformers.js goes on to `MODEL.onnx_data_1` and so on, for as many chunks as the
folder's config.json says.
"""

from __future__ import annotations

import json
import re
import stat
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxkit.errors import ModelError
from onnxkit.io import naming
from onnxkit.io.companions import HUB_SUBFOLDER, Companions

CONFIG = "config.json"
LARGEST_CHUNK = 2_090_000_000
"""In bytes. A browser reads each chunk into one buffer, which must stay under 2 GiB."""
_SECTION, _SETTING = "transformers.js_config", "use_external_data_format"
_HUB_KEYS = (_SECTION, "model_type", "architectures", "_class_name", "vocab_size", "eos_token_id")
_DTYPE_SUFFIX = re.compile(r"(_(fp16|u?int8|quantized|q\d(f16)?|bnb4))?\.onnx$")
"""What transformers.js appends to a model's base name."""


def chunk_names(model_name: str, count: int) -> list[str]:
    return [f"{model_name}_data_{index}" if index else f"{model_name}_data" for index in range(count)]


def chunk_count(model_name: str, locations: Collection[str]) -> int:
    """How many chunks these data files are, or 0 if they have other names."""
    return len(locations) if set(locations) == set(chunk_names(model_name, len(locations))) else 0


def is_variant(model_name: str) -> bool:
    """Whether the name is that of another model in some type, such as `model_q4.onnx`."""
    return (found := _DTYPE_SUFFIX.search(model_name)) is not None and bool(found[1])


def is_fetched_by_name(model_name: str) -> bool:
    """`model_fp16.onnx` is a name that transformers.js asks for, and `model.slim.onnx` is not."""
    return re.fullmatch(r"[^.]+\.onnx", model_name) is not None


@dataclass
class HubConfig:
    """The config.json of a model in a folder of the hub's kind."""

    path: Path
    table: dict[str, Any] = field(repr=False)
    is_for_browsers: bool
    """Whether transformers.js is meant to load the folder."""

    @classmethod
    def of(cls, model: Path | None) -> HubConfig | None:
        companions = Companions.of(model)
        if model is None or (path := companions.find(CONFIG)) is None:
            return None
        try:
            table = companions.table(CONFIG)
        except ModelError:  # then no loader reads it either
            return None
        is_in_subfolder = model.absolute().parent.name == HUB_SUBFOLDER
        if not is_in_subfolder and table.keys().isdisjoint(_HUB_KEYS):
            return None
        return cls(path, table, is_in_subfolder or _SECTION in table)

    @property
    def names_transformers_js(self) -> bool:
        return _SECTION in self.table

    def has_half_caches(self, dtype: str) -> bool:
        """Before version 4, transformers.js takes the type of a decoder's first cache from here."""
        settings = (section.get("kv_cache_dtype") for section in _sections(self.table))
        return any((own.get(dtype) if isinstance(own, dict) else own) == "float16" for own in settings)

    def fetched_chunks(self, model_name: str) -> int:
        section = self.table.get(_SECTION)
        return _count_in(section.get(_SETTING), model_name) if isinstance(section, dict) else 0

    def require_writable(self, model_name: str, count: int) -> None:
        """A rename would replace a read-only file all the same. The copy in a result's own draft may be replaced."""
        is_in_draft = any(map(naming.is_temporary, self.path.parts))
        if not is_in_draft and not self.path.stat().st_mode & stat.S_IWUSR:
            raise ModelError(
                f"{self.path} is read-only, but must tell transformers.js that {model_name} has {count} data file(s); "
                "make it writable, or write the model elsewhere"
            )

    def set_chunks(self, model_name: str, count: int, neighbours: Collection[str]) -> None:
        """The setting keeps its meaning for the neighbours, which are the other models of the folder."""
        if not isinstance(self.table.get(_SECTION), dict):
            self.table[_SECTION] = {}
        self.table[_SECTION].setdefault(_SETTING, {})
        for section in _sections(self.table):
            setting = section.get(_SETTING)
            if _SETTING not in section or _count_in(setting, model_name) == count:
                continue
            if not isinstance(setting, dict):
                section[_SETTING] = {name: _count_in(setting, name) for name in sorted(neighbours)}
            section[_SETTING][model_name] = count

    def text(self) -> str:
        return json.dumps(self.table, indent=2) + "\n"


def differ_only_in_chunks(one: Path, other: Path) -> bool:
    """Whether these are two versions of a config.json, of which a run may have made one from the other."""
    if one.name != CONFIG:
        return False
    try:
        tables = [Companions((path.parent,)).table(CONFIG) for path in (one, other)]
    except ModelError:
        return False
    for table in tables:
        for section in _sections(table):
            section.pop(_SETTING, None)
        table[_SECTION] = table.get(_SECTION) or {}
    return tables[0] == tables[1]


def _sections(table: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The settings of transformers.js, and those that override them for a device."""
    if not isinstance(section := table.get(_SECTION), dict):
        return []
    devices = section.get("device_config")
    overrides = devices.values() if isinstance(devices, dict) else ()
    return [section, *(override for override in overrides if isinstance(override, dict))]


def _count_in(setting: object, model_name: str) -> int:
    """The setting is a count, a bool, or a table of them by a model's file name or base name."""
    if isinstance(setting, dict):
        setting = setting.get(model_name, setting.get(_DTYPE_SUFFIX.sub("", model_name)))
    return int(setting) if isinstance(setting, int) else 0
