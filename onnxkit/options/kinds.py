"""The kinds of value that options have, and how each is written as a flag, as a setting and in Python."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

from onnxkit.errors import OptionError
from onnxkit.pairs import pair, pairs

_PYTHON_FORMS: dict[type, str] = {Integral: "a whole number", Real: "a number", str: "a string", Mapping: "a dict"}


@dataclass(frozen=True)
class ValueKind:
    setting_type: Any
    """The type of the value in a settings file."""
    parse: Callable[[str], Any] | None
    """Reads the flag's argument, or raises ValueError. A switch has none. Repeated flags add up lists and dicts."""
    form: str = ""
    """What `parse` expects, for the error message."""
    is_list: bool = False
    """Whether the library holds the value as a tuple, and also takes a single item."""
    python_type: type = object
    """The type that a keyword's value must have."""
    least: int | None = None
    paths: Literal["file", "plugin", "data"] | None = None
    """How the value names files, which in a settings file are relative to that file."""
    separator: str | None = None
    """If set, a setting is the flag's argument, a list of them, or a table whose keys this joins to their values."""

    def checked(self, name: str, value: Any) -> Any:
        """The value as the library holds it. Raises OptionError if it has a wrong type or is out of range."""
        if value is None:
            return None
        self._require_type(name, value)
        if self.least is not None and not self.least <= value < math.inf:
            subject = "a number that is " if self.setting_type is float else ""
            raise OptionError(f"{name} must be {subject}{self.least} or more, not {value}")
        if self.is_list:
            is_single = isinstance(value, (str, os.PathLike, Mapping)) or not isinstance(value, Iterable)
            value = (value,) if is_single else tuple(value)
        elif isinstance(value, Iterator):  # it could be read only once
            value = tuple(value)
        items = value if self.is_list else [value]
        if self.paths is not None and any(isinstance(item, str) and not item for item in items):
            raise OptionError(f"{name} names an empty path")  # which would mean the working directory
        return value

    def _require_type(self, name: str, value: object) -> None:
        if self.setting_type is bool and isinstance(value, str):  # "false" would count as true
            raise OptionError(f"{name} must be True or False, not {value!r}")
        if not isinstance(value, self.python_type):
            raise OptionError(f"{name} must be {_PYTHON_FORMS[self.python_type]}, not {value!r}")


def _one_item(word: str) -> list[str]:
    """The argument as a list of one. The library splits it, since it knows which names hold commas."""
    return [word]


def _path(word: str) -> Path:
    if not word:
        raise ValueError
    return Path(word)


def _words(word: str) -> list[str]:
    return [part.strip() for part in word.split(",")]


def _integers(word: str) -> list[int]:
    return [int(part) for part in word.split(",")]


def _input_shape(word: str) -> dict[str, list[int | str | None]]:
    name, colon, sizes = word.rpartition(":")
    if not colon:
        raise ValueError
    return {name: [_size(part.strip()) for part in sizes.split(",")] if sizes else []}


def _size(word: str) -> int | str | None:
    if word == "?":
        return None
    return word if word.isidentifier() else int(word)


def _names_by_name(word: str) -> dict[str, str]:
    return {name.strip(): value.strip() for name, value in pairs(word)}


def _sizes_by_name(word: str) -> dict[str, int]:
    sizes = _names_by_name(word)
    if not all(size.isdecimal() for size in sizes.values()):
        raise ValueError
    return {name: int(size) for name, size in sizes.items()}


def _axes(word: str) -> dict[str, dict[int, str]]:
    name, labels = pair(word, ":")
    return {name: {int(axis): label for axis, label in map(pair, labels.split(","))}}


SWITCH = ValueKind(bool, None)
INTEGER = ValueKind(int, int, "a whole number", python_type=Integral)
COUNT = replace(INTEGER, least=1)
NUMBER = ValueKind(float, float, "a number", python_type=Real)
AMOUNT = replace(NUMBER, least=0)
TEXT = ValueKind(str, str, python_type=str)
TEXT_OR_OBJECT = ValueKind(str, str)
BYTES = ValueKind(str | int, str)
FILE = ValueKind(str, _path, "a path", paths="file")

NAMES = ValueKind(list[str], _one_item, is_list=True)
WORDS = replace(NAMES, parse=_words)
INTEGERS = ValueKind(list[int], _integers, "whole numbers, such as 1,8", is_list=True)
CHOICES = replace(NAMES, setting_type=list[str | int])
FILES = replace(NAMES, paths="file")
PLUGINS = replace(NAMES, paths="plugin")
DATA = replace(NAMES, paths="data")
OBJECTS = ValueKind(None, None, is_list=True)
"""Python objects, which only the library takes."""
TABLE = ValueKind(None, None, python_type=Mapping)
"""A mapping that only the library takes."""

METRICS = ValueKind(list[str] | dict[str, str], _one_item)
BUDGETS = ValueKind(float | list[float | str] | dict[str, float], _one_item)
INPUT_SHAPES = ValueKind(dict[str, list[int | str]], _input_shape, "NAME:1,3,224,224", python_type=Mapping)
DIMS = ValueKind(dict[str, int], _sizes_by_name, "NAME=SIZE, such as batch=1", python_type=Mapping)
SPELLINGS = ValueKind(dict[str, str], _names_by_name, "FAMILY=NAME, such as attention=unfused", python_type=Mapping)
CONNECTIONS = ValueKind(list[str], pairs, "OUTPUT=INPUT", separator="=")
AXES = ValueKind(list[str], _axes, "INPUT:0=batch,1=length", separator=":")

EDIT = ValueKind(list[str], _one_item, separator="=")
"""The argument stays text until the library is loaded. The edit's own class then parses it."""
EDIT_AT = replace(EDIT, separator=":")
"""An edit whose argument starts with a name and a colon."""
