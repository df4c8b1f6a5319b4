"""One call of a command: its positional arguments, and the options that its flags and settings give."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxkit.api.options import Options
from onnxkit.cli import console
from onnxkit.cli.config import Config
from onnxkit.cli.precedence import Assignments, combined, parsed_edits
from onnxkit.errors import OnnxkitError
from onnxkit.io.folder import folder_at
from onnxkit.options import table
from onnxkit.options.table import CommandLineOptions


@dataclass(frozen=True)
class Invocation:
    command: str
    arguments: argparse.Namespace
    """The positional arguments."""
    flags: CommandLineOptions
    """The options that only the command line has."""
    library_flags: Assignments
    """The other flags, in the order given."""
    config: Config

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> Invocation:
        own_flags, library_flags = {}, []
        for name, value in arguments.given:
            if name in table.COMMAND_LINE:
                own_flags[name] = value
            elif name in table.EDITS:
                library_flags.append((name, parsed_edits(name, value)))
            else:
                library_flags.append((name, value))
        flags = CommandLineOptions(**own_flags)
        config = _config_for(arguments.command, flags)
        console.warn(config.warnings)
        return cls(arguments.command, arguments, flags, library_flags, config)

    def keywords(self, model: Path | None = None) -> dict[str, Any]:
        """The keywords for the library's function: the settings, with the overrides for this model, and the flags."""
        keywords = self._combined(model)
        if model is not None and self.command in table.BATCHING and (by_file := self._by_file(model, keywords)):
            keywords["by_file"] = by_file
        return keywords

    def options(self, model: Path | None = None) -> Options:
        """The same options, checked and with their defaults."""
        return Options(**self.keywords(model)).checked_for(self.command)

    def _combined(self, model: Path | None) -> dict[str, Any]:
        return combined([*self.config.assignments_for(model), self.library_flags], self.command)

    def _by_file(self, root: Path, shared: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """The keywords that the overrides change for the models of a folder. None takes a keyword back."""
        try:
            folder = folder_at(root) if self.config.has_overrides else None
        except OnnxkitError:  # the run on this folder will say so, and the other models go on
            return {}
        by_file = {}
        for name in folder.names if folder else ():
            own = self._combined(root / name)
            taken_back = {key: None for key in shared if key not in own and key not in table.FOR_WHOLE_FOLDER}
            changed = {key: value for key, value in own.items() if key not in shared or shared[key] != value}
            if taken_back or changed:
                by_file[name] = taken_back | changed
        return by_file


def _config_for(command: str, flags: CommandLineOptions) -> Config:
    if command not in table.WRITING or flags.no_config:
        return Config()
    if flags.config is not None:
        return Config.read(flags.config, command)
    return Config.find(Path.cwd(), command)
