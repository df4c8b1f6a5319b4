"""Checks the value of a setting against its kind, and brings it into the form that the flag would give."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import reduce
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from onnxkit.cli.precedence import added, parsed_edits
from onnxkit.data.reader import relative_to
from onnxkit.errors import OptionError
from onnxkit.interop.plugins import is_file_name
from onnxkit.options import table
from onnxkit.options.rows import OptionSpec

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


def value_of(option: OptionSpec, given: Any, folder: Path) -> Any:
    """The option's value. `folder` is that of the settings file, to which paths are relative."""
    kind = option.kind
    value: Any = _typed(option, given) if kind.separator is None else _flag_arguments(option, given, kind.separator)
    if option.name in table.EDITS:
        return [_edit_in(folder, edit) for edit in parsed_edits(option.name, value)]
    if kind.separator is not None:
        return _parsed(option, value)
    kind.checked(option.key, value)
    if kind.paths is None:
        return value
    if kind.is_list:
        return [_path_in(folder, word, kind.paths) for word in value]
    return folder / value


def _typed(option: OptionSpec, given: Any) -> Any:
    """The value, if it has the option's type. A single item may stand for a list."""
    for value in (given, [given]):
        if _has_type(value, option.kind.setting_type):
            return value
    raise OptionError(f"{option.key} must be {_describe(option.kind.setting_type)}, not {given!r}")


def _flag_arguments(option: OptionSpec, given: Any, separator: str) -> list[str]:
    """From the flag's argument, a list of them, or a table that splits each at its name."""
    if isinstance(given, dict):
        return [f"{name}{separator}{_as_text(value)}" for name, value in given.items()]
    texts = [given] if isinstance(given, str) else given
    if not _has_type(texts, list[str]):
        raise OptionError(f"{option.key} must be {option.metavar!r} or a list of such, not {given!r}")
    return list(texts)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _parsed(option: OptionSpec, texts: list[str]) -> Any:
    assert option.kind.parse is not None
    try:
        return reduce(added, map(option.kind.parse, texts), None)
    except ValueError:
        raise OptionError(f"{option.key} must be {option.metavar!r} or a list of such, not {texts!r}") from None


def _path_in(folder: Path, word: str, paths: str) -> str:
    if paths == "data":
        return relative_to(folder, word)
    is_module = paths == "plugin" and not is_file_name(word)
    return word if is_module else str(folder / word)


def _edit_in(folder: Path, edit: Any) -> Any:
    """The edit, with the .npy file that it may name as its value."""
    return replace(edit, value=folder / edit.value) if edit.files else edit


def _has_type(value: object, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return any(_has_type(value, alternative) for alternative in arguments)
    if origin is dict:
        return isinstance(value, dict) and all(_has_type(item, arguments[1]) for item in value.values())
    if origin is list:
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    return type(value) is hint or (hint is float and type(value) is int)


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is UnionType:
        return " or ".join(map(_describe, arguments))
    if origin is dict:
        return f"a table in which each value is {_describe(arguments[1])}"
    if origin is list:
        return f"a list in which each item is {_describe(arguments[0])}"
    return _TYPE_NAMES[hint]
