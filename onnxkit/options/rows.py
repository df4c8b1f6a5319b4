"""What a row of the table of options holds, and how one is written."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Any, TypeVar, cast

from onnxkit.errors import OptionError
from onnxkit.options.kinds import ValueKind

_Value = TypeVar("_Value")
_ROW = "option"


@dataclass(frozen=True)
class OptionSpec:
    """One row of the table."""

    name: str
    """The keyword in the library, which is also the key in a settings file."""
    default: Any
    kind: ValueKind
    usage: str
    """The flag and the placeholder of its argument, as in `--dim NAME=SIZE`. Empty if only the library takes it."""
    help: str
    help_by_command: Mapping[str, str]
    group: str
    """The heading under which the help and the reference page list the option."""
    commands: Collection[str]
    required_by: Collection[str]
    is_setting: bool
    excludes: Collection[str]
    """The options that cannot be set together with this one. A pair needs listing in only one of its rows."""

    @property
    def flags(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def label(self) -> str:
        """What messages call the option: its long flag, or else its keyword."""
        return self.flags[-1] if self.flags else self.name

    @property
    def metavar(self) -> str:
        return " ".join(word for word in self.usage.split() if not word.startswith("-"))

    @property
    def key(self) -> str:
        """The name as settings files usually spell it."""
        return self.name.replace("_", "-")

    def help_for(self, command: str) -> str:
        text = self.help_by_command.get(command, self.help)
        if type(self.default) in (int, float, str):
            return f"{text} (default: {self.default})"
        return text

    def is_set(self, value: Any) -> bool:
        """Whether the value asks for anything other than the default."""
        return value != self.default and value not in ([], (), {})

    def conflicts_with(self, other: OptionSpec) -> bool:
        return other.name in self.excludes or self.name in other.excludes


@dataclass(frozen=True)
class OptionGroup:
    """A heading of the help. Calling it makes one of its rows, as the field of a dataclass."""

    title: str
    commands: Collection[str]
    """The commands that take the group's options, unless a row names others."""
    has_settings: bool = True

    def __call__(
        self,
        default: _Value,
        kind: ValueKind,
        usage: str,
        help: str,
        commands: Collection[str] = (),
        *,
        required_by: Collection[str] = (),
        is_setting: bool | None = None,
        excludes: Collection[str] = (),
        **help_by_command: str,
    ) -> _Value:
        if is_setting is None:
            is_setting = self.has_settings and bool(usage)
        row = OptionSpec(
            name="",  # known once the field is in its class
            default=default,
            kind=kind,
            usage=usage,
            help=help,
            help_by_command=help_by_command,
            group=self.title,
            commands=commands or self.commands,
            required_by=required_by,
            is_setting=is_setting,
            excludes=excludes,
        )
        if isinstance(default, dict):
            return cast(_Value, field(default_factory=dict, metadata={_ROW: row}))
        return field(default=default, metadata={_ROW: row})


@dataclass(frozen=True)
class OptionRecord:
    """The base of a dataclass whose fields are rows. Making one normalises and checks its values."""

    @classmethod
    @cache
    def rows(cls) -> dict[str, OptionSpec]:
        return {item.name: replace(item.metadata[_ROW], name=item.name) for item in fields(cls)}

    def __post_init__(self) -> None:
        rows = self.rows()
        for name, row in rows.items():
            object.__setattr__(self, name, row.kind.checked(name, getattr(self, name)))
        for row in rows.values():
            for excluded in row.excludes:
                self._require_not_both(row, rows[excluded])

    def _require_not_both(self, first: OptionSpec, second: OptionSpec) -> None:
        if first.is_set(getattr(self, first.name)) and second.is_set(getattr(self, second.name)):
            raise OptionError(f"{first.label} cannot go with {second.label}")
