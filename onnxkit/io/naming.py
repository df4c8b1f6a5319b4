"""What the names of files say: which are temporary, which are models, and which are the same file."""

from __future__ import annotations

import os
import re
import secrets
from pathlib import Path

from onnxkit.io import text_models

_NOT_UTF8 = re.compile("[\ud800-\udfff]")


def is_utf8(name: str) -> bool:
    return _NOT_UTF8.search(name) is None


def as_utf8(name: str) -> str:
    """A file's name, in a form that a model can store."""
    return _NOT_UTF8.sub("_", name)


def is_model_name(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def runtimes_can_open(path: Path) -> bool:
    return is_utf8(str(path)) and text_models.format_of(path) is None


def may_be_data_file(path: Path, destination: Path) -> bool:
    """Whether the weights of a model at the destination could get this path."""
    is_named = re.fullmatch(rf"{re.escape(destination.name)}((\.\d+)?\.data|_data(_\d+)?)", path.name) is not None
    return is_named and real(path.parent) == real(destination.parent)


def temporary_name() -> str:
    return f".onnxkit-{secrets.token_hex(6)}.tmp"


def is_temporary(name: str) -> bool:
    return re.fullmatch(r"\.onnxkit-[0-9a-f]+\.tmp", name) is not None


def real(path: Path) -> Path:
    """`Path.resolve`, which before Python 3.13 raises on a loop of links."""
    return Path(os.path.realpath(path))


def entry(path: Path) -> Path:
    """What a rename to this path replaces: a link itself, and not its target."""
    return real(path.parent) / path.name
