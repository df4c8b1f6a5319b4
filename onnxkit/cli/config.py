"""Reads the settings from onnxkit.toml or pyproject.toml.

The keys at the top level are those of `slim`, and a table such as `[quantize]` serves the command of that name. A file
that the user names applies whole: its top level then serves any command, before that command's own table.
"""

from __future__ import annotations

import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from os.path import abspath, relpath
from pathlib import Path
from typing import Any

from onnxkit.cli.precedence import Assignments
from onnxkit.cli.setting_values import value_of
from onnxkit.errors import OptionError, unknown_name
from onnxkit.options import table
from onnxkit.options.rows import OptionSpec
from onnxkit.passes.edit.plan import require_repeatable

_SETTINGS = {option.key: option for option in table.OPTIONS.values() if option.is_setting}


@dataclass(frozen=True)
class _ScopedSettings:
    """The settings of a table or of an override, and the models that they are for."""

    assignments: Assignments
    folder: Path
    """The folder of the settings file, to which the globs are relative."""
    globs: Sequence[str] | None = None
    """None stands for every model."""

    def covers(self, model: Path | None) -> bool:
        if self.globs is None:
            return True
        return model is not None and any(self._matches(model, glob) for glob in self.globs)

    def _matches(self, model: Path, glob: str) -> bool:
        if "/" not in glob:
            return fnmatchcase(model.name, glob)
        path = Path(abspath(model))  # noqa: PTH100 (a model that is a link goes by its own name)
        if path.anchor != self.folder.anchor:
            return False
        if glob.endswith("/"):
            glob += "**"
        return _fits_glob(Path(relpath(path, self.folder)).parts, Path(glob.lstrip("/")).parts)


@dataclass(frozen=True)
class Config:
    """The settings of one command."""

    path: Path | None = None
    scopes: Sequence[_ScopedSettings] = ()
    """Later ones win."""
    warnings: Sequence[str] = ()

    @classmethod
    def find(cls, start: Path, command: str) -> Config:
        """The nearest settings at or above `start`. The search ends at the root of a repository."""
        for folder in (start, *start.parents):
            for path in (folder / "onnxkit.toml", folder / "pyproject.toml"):
                settings = _read_settings(path) if path.is_file() else None
                if settings is not None:
                    return cls._of(path, settings, command, applies_whole=False)
            if (folder / ".git").exists():
                break
        return cls()

    @classmethod
    def read(cls, path: Path, command: str) -> Config:
        """The settings in a file that the user named."""
        settings = _read_settings(path)
        if settings is None:
            raise OptionError(f"{path} has no [tool.onnxkit] table")
        return cls._of(path, settings, command, applies_whole=True)

    @classmethod
    def _of(cls, path: Path, settings: Any, command: str, applies_whole: bool) -> Config:
        try:
            scopes = _scopes_for(command, settings, path.absolute().parent, applies_whole)
        except OptionError as error:
            raise OptionError(f"{path}: {error}") from None
        kept, left_out = [], []
        for scope in scopes:
            taken = []
            for name, value in scope.assignments:
                if command in table.OPTIONS[name].commands:
                    taken.append((name, value))
                else:
                    left_out.append(table.OPTIONS[name].key)
            kept.append(replace(scope, assignments=taken))
        warnings = [f"{path}: {command} does not take {key}, so it is left out" for key in dict.fromkeys(left_out)]
        return cls(path, kept, warnings)

    @property
    def has_overrides(self) -> bool:
        return any(scope.globs is not None for scope in self.scopes)

    def assignments_for(self, model: Path | None) -> list[Assignments]:
        """The settings that apply to a model, from the weakest to the strongest. None gets no overrides."""
        return [scope.assignments for scope in self.scopes if scope.covers(model)]


def _read_settings(path: Path) -> Any:
    """The file's settings, or None for a pyproject.toml that has none."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise OptionError(f"cannot read {path} as TOML in UTF-8: {getattr(error, 'strerror', error)}") from None
    tools = document.get("tool")
    if isinstance(tools, dict) and "onnxkit" in tools:
        if path.name == "onnxkit.toml" and len(document) > 1:
            raise OptionError(f"{path} has settings both inside and outside [tool.onnxkit]")
        return tools["onnxkit"]
    return None if path.name == "pyproject.toml" else document


def _scopes_for(command: str, settings: Any, folder: Path, applies_whole: bool) -> list[_ScopedSettings]:
    """The settings that serve the command. The other tables are checked too, so that a misspelt one is noticed."""
    if not isinstance(settings, dict):
        raise OptionError("the settings must be a table")
    tables = {name: settings[name] for name in table.WRITING if isinstance(settings.get(name), dict)}
    top_level = {key: value for key, value in settings.items() if key not in tables}
    top_level_commands = table.WRITING if applies_whole else ["slim"]
    shared = _scopes_in(top_level, folder, top_level_commands, subtables=table.WRITING)
    by_command = {name: _scopes_in(keys, folder, [name]) for name, keys in tables.items()}
    scopes = by_command.get(command, [])
    if command in top_level_commands:
        scopes = [*shared, *scopes]
    if command == "slim":  # its settings also apply to its own results
        for scope in scopes:
            edits = [edit for name, value in scope.assignments if name in table.EDITS for edit in value]
            require_repeatable(edits, "in the settings")
    return scopes


def _scopes_in(
    keys: Mapping[str, Any], folder: Path, commands: Collection[str], subtables: Sequence[str] = ()
) -> list[_ScopedSettings]:
    """A table's own settings, and then those of each of its overrides."""
    own = dict(keys)
    overrides = own.pop("overrides", [])
    if not isinstance(overrides, list) or not all(isinstance(override, dict) for override in overrides):
        raise OptionError("write each override as a table in double brackets, with a `files` key")
    scopes = [_ScopedSettings(_assignments(own, folder, commands, ["overrides", *subtables]), folder)]
    for override in overrides:
        globs = _globs(override.pop("files", None))
        scopes.append(_ScopedSettings(_assignments(override, folder, commands, ["files"]), folder, globs))
    return scopes


def _assignments(
    keys: Mapping[str, Any], folder: Path, commands: Collection[str], other_keys: Sequence[str]
) -> Assignments:
    values: dict[str, Any] = {}
    for key, given in keys.items():
        option = _option_named(key, commands, other_keys)
        if option.name in values:
            raise OptionError(f"{key} is set twice")
        values[option.name] = value_of(option, given, folder)
    return list(values.items())


def _option_named(key: str, commands: Collection[str], other_keys: Sequence[str]) -> OptionSpec:
    """The option of one of these commands that a key names. `other_keys` may be suggested for a misspelt one."""
    known = {name: option for name, option in _SETTINGS.items() if not set(option.commands).isdisjoint(commands)}
    name = key.replace("_", "-")
    if name in known:
        return known[name]
    if name in _SETTINGS:
        homes = [f"[{command}]" for command in _SETTINGS[name].commands if command in table.WRITING]
        raise OptionError(f"{key} is no setting of {', '.join(commands)}; it belongs under {' or '.join(homes)}")
    if name in table.WRITING and name in other_keys:
        raise OptionError(f"{key} must be a table, [{key}]")
    if name in table.RUNNING and name not in table.WRITING:
        raise OptionError(f"{key} reads no settings; only the commands that write a model do")
    raise unknown_name("setting", key, [*known, *other_keys])


def _globs(files: object) -> list[str]:
    globs = [files] if isinstance(files, str) else files
    if not isinstance(globs, list) or not globs or not all(glob and isinstance(glob, str) for glob in globs):
        raise OptionError('an override needs `files`: a glob such as "models/*.onnx", or a list of them')
    return [glob.replace("\\", "/") for glob in globs]


def _fits_glob(parts: Sequence[str], glob: Sequence[str]) -> bool:
    if not parts or not glob:
        return not parts and set(glob) <= {"**"}
    if glob[0] == "**":
        return _fits_glob(parts, glob[1:]) or _fits_glob(parts[1:], glob)
    return fnmatchcase(parts[0], glob[0]) and _fits_glob(parts[1:], glob[1:])
