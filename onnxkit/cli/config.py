"""Reads the settings of `onnxkit slim` from onnxkit.toml or pyproject.toml."""

from __future__ import annotations

import json
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from os.path import abspath, relpath
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from onnxkit.api.options import Options
from onnxkit.cli.edit_flags import FLAGS, parsed
from onnxkit.data.reader import relative_to
from onnxkit.errors import OptionError, unknown_name
from onnxkit.interop.plugins import is_file_name
from onnxkit.passes.edit.interface import Interface
from onnxkit.passes.edit.plan import require_repeatable
from onnxkit.passes.edit.protocol import ModelEdit

_TYPES = {name: hint for name, hint in get_type_hints(Options).items() if name not in ("rules", "edits", "tune")} | {
    "feeds": Sequence[str],
    "tokenizer": str,
    "like": Sequence[str],
    "metric": Sequence[str] | Mapping[str, str],
}
_INTERFACE = ("outputs", "inputs", "input_shapes", "dims", "freeze_initializers")
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}
_RIVALS = [
    (("strict", True), ("verify", False)),
    (("verify_edits", True), ("verify", False)),
    (("fp16", True), ("bf16", True)),
]
"""Settings that exclude each other, so that the one with the last word displaces the other."""


@dataclass(frozen=True)
class Config:
    folder: Path
    layers: Sequence[tuple[Sequence[str], Mapping[str, Any]]] = ()
    """Globs, each with the options for the models that they match. Later ones win."""
    path: Path | None = None

    @classmethod
    def find(cls, start: Path) -> Config:
        """The nearest settings at or above `start`. The search ends at the root of a repository."""
        for folder in (start, *start.parents):
            for path in (folder / "onnxkit.toml", folder / "pyproject.toml"):
                if path.is_file() and (table := _table(path)) is not None:
                    return cls._of(path, table)
            if (folder / ".git").exists():
                break
        return cls(start)

    @classmethod
    def read(cls, path: Path) -> Config:
        if (table := _table(path)) is None:
            raise OptionError(f"{path} has no [tool.onnxkit] table")
        return cls._of(path, table)

    @classmethod
    def _of(cls, path: Path, table: Any) -> Config:
        folder = path.absolute().parent
        try:
            if not isinstance(table, dict):
                raise OptionError("the settings must be a table")
            overrides = table.pop("overrides", [])
            if not isinstance(overrides, list) or not all(isinstance(item, dict) for item in overrides):
                raise OptionError("write each override as a table in double brackets, with a `files` key")
            layers = [(_globs(item.pop("files", None)), _options(item, folder)) for item in overrides]
            return cls(folder, [(["*"], _options(table, folder)), *layers], path)
        except OptionError as error:
            raise OptionError(f"{path}: {error}") from None

    def options_for(self, model: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Tables merge by key, and anything else is replaced."""
        layers = [options for globs, options in self.layers if any(self._matches(model, glob) for glob in globs)]
        merged: dict[str, Any] = {}
        for layer in (*layers, flags):
            for winner, loser in (*_RIVALS, *(pair[::-1] for pair in _RIVALS)):
                if winner in layer.items() and loser in merged.items():
                    del merged[loser[0]]
            for name, value in layer.items():
                if name == "edits":
                    kinds = {edit.name for edit in value}
                    value = [*(edit for edit in merged.get(name, ()) if edit.name not in kinds), *value]
                merged[name] = {**merged.get(name, {}), **value} if isinstance(value, dict) else value
        return merged

    def _matches(self, model: Path, glob: str) -> bool:
        if "/" not in glob:
            return fnmatchcase(model.name, glob)
        path = Path(abspath(model))  # noqa: PTH100 (a model that is a link goes by its own name)
        if path.anchor != self.folder.anchor:
            return False
        wanted = Path(glob.lstrip("/") + "**" * glob.endswith("/"))
        return _fits_glob(Path(relpath(path, self.folder)).parts, wanted.parts)


def _fits_glob(parts: Sequence[str], glob: Sequence[str]) -> bool:
    if not parts or not glob:
        return not parts and set(glob) <= {"**"}
    if glob[0] == "**":
        return _fits_glob(parts, glob[1:]) or _fits_glob(parts[1:], glob)
    return fnmatchcase(parts[0], glob[0]) and _fits_glob(parts[1:], glob[1:])


def _table(path: Path) -> Any:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise OptionError(f"cannot read {path} as TOML in UTF-8: {getattr(error, 'strerror', error)}") from None
    if isinstance(tools := document.get("tool"), dict) and "onnxkit" in tools:
        if path.name == "onnxkit.toml" and len(document) > 1:
            raise OptionError(f"{path} has settings both inside and outside [tool.onnxkit]")
        return tools["onnxkit"]
    return None if path.name == "pyproject.toml" else document


def _globs(files: object) -> list[str]:
    globs = [files] if isinstance(files, str) else files
    if not isinstance(globs, list) or not globs or not all(glob and isinstance(glob, str) for glob in globs):
        raise OptionError('an override needs `files`: a glob such as "models/*.onnx", or a list of them')
    return [glob.replace("\\", "/") for glob in globs]


def _options(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, given in table.items():
        if (flag := f"--{key.replace('_', '-')}") in FLAGS:
            options.setdefault("edits", []).extend(_edits(flag, given, folder))
            require_repeatable(options["edits"], "in the settings")
            continue
        if (name := key.replace("-", "_")) not in _TYPES:
            known = [*(name.replace("_", "-") for name in _TYPES), *(it[2:] for it in FLAGS), "overrides"]
            raise unknown_name("setting", key, known)
        if name in _INTERFACE and options.keys() & {"edits", *_INTERFACE} == {"edits"}:
            options["edits"].append(Interface())
        if name in options:
            raise OptionError(f"{key} is set twice")
        fitting = [value for value in (given, [given]) if _has_type(value, _TYPES[name])]
        if not fitting:
            raise OptionError(f"{key} must be {_describe(_TYPES[name])}, not {given!r}")
        options[name] = fitting[0]
    if "plugins" in options:
        options["plugins"] = [str(folder / it) if is_file_name(it) else it for it in options["plugins"]]
    if "custom_op_libraries" in options:
        options["custom_op_libraries"] = [str(folder / it) for it in options["custom_op_libraries"]]
    if "like" in options:
        options["like"] = [str(folder / path) for path in options["like"]]
    if "tokenizer" in options:
        options["tokenizer"] = str(folder / options["tokenizer"])
    if "feeds" in options:
        options["feeds"] = [relative_to(folder, word) for word in options["feeds"]]
    return options


def _edits(flag: str, given: Any, folder: Path) -> list[ModelEdit]:
    """From the flag's argument, a list of them, or a table that splits each at its name."""
    form = FLAGS[flag][0]
    if not form and isinstance(given, bool):
        return parsed([(flag, "")] * given)
    if isinstance(given, dict):
        joint = ":" if form.startswith(("NAME:", "NODE:", "OUTPUT:")) else "="
        given = [
            f"{name}{joint}{it if isinstance(it, str) else json.dumps(it, default=str)}" for name, it in given.items()
        ]
    texts = [given] if isinstance(given, str) else given
    if not form or not _has_type(texts, Sequence[str]):
        raise OptionError(
            f"{flag[2:]} must be {f'{form!r} or a list of such' if form else 'true or false'}, not {given!r}"
        )
    from onnxkit.edits import SetInput, SetWeight

    return [
        replace(edit, value=folder / edit.value) if isinstance(edit, (SetInput, SetWeight)) and edit.files else edit
        for edit in parsed((flag, it) for it in texts)
    ]


def _has_type(value: object, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_has_type(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin is Mapping:
        return isinstance(value, dict) and all(_has_type(item, arguments[1]) for item in value.values())
    if origin is not None and issubclass(list, origin):
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    return type(value) is hint or (hint, type(value)) == (float, int)


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(filter(None, (_describe(option) for option in arguments if option is not NoneType)))
    if origin is Mapping:
        return f"a table in which each value is {_describe(arguments[1])}"
    if origin is not None and origin is not Literal and issubclass(list, origin):
        return f"a list in which each item is {_describe(arguments[0])}"
    return " or ".join(map(repr, arguments)) if origin is Literal else _WORDS.get(hint, "")
