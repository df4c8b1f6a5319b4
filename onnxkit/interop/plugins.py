"""Loads users' rules from files and modules."""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from onnxkit.errors import OptionError, RuleError
from onnxkit.io.load import PathLike
from onnxkit.rewrite import Rule, RuleSet
from onnxkit.rules import DEFAULT_RULES


def load_plugins(plugins: PathLike | Iterable[PathLike]) -> RuleSet:
    """The rules and rule sets at the top level of each file or module, without the built-in rules."""
    names = [plugins] if isinstance(plugins, (str, os.PathLike)) else plugins
    return RuleSet(rule for name in names for rule in _rules_of(os.fspath(name)))


def is_file_name(plugin: str) -> bool:
    return plugin.endswith(".py") or not all(part.isidentifier() for part in plugin.split("."))


def _rules_of(plugin: str) -> list[Rule]:
    if is_file_name(plugin) and not Path(plugin).is_file():
        raise OptionError(f"cannot load the plugin {plugin}: there is no such file")
    try:
        namespace = _namespace(plugin)
    except Exception as error:  # it is the user's code, so anything can happen
        raise RuleError(f"cannot load the plugin {plugin}: {type(error).__name__}: {error}") from error
    found = (RuleSet(item) for item in namespace.values() if isinstance(item, (Rule, RuleSet)))
    if not (rules := [rule for group in found for rule in group if rule not in DEFAULT_RULES]):
        raise OptionError(f"the plugin {plugin} defines no rule; decorate a function with @onnxkit.rule(...)")
    return rules


def _namespace(plugin: str) -> Mapping[str, Any]:
    if is_file_name(plugin):
        path = Path(plugin).resolve()
        return _run_file(path, path.read_bytes())
    with _importing_from(Path.cwd()):
        return vars(importlib.import_module(plugin))


@cache
def _run_file(path: Path, _contents: bytes) -> Mapping[str, Any]:
    """A file runs once, however many models it is used for, unless it changes."""
    with _importing_from(path.parent):
        return runpy.run_path(str(path), run_name="onnxkit_plugin")


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
