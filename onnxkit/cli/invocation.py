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
        return combined([*self.config.assignments_for(model), self.library_flags], self.command)

    def options(self, model: Path | None = None) -> Options:
        """The same options, checked and with their defaults."""
        return Options(**self.keywords(model)).checked_for(self.command)


def _config_for(command: str, flags: CommandLineOptions) -> Config:
    if command not in table.WRITING or flags.no_config:
        return Config()
    if flags.config is not None:
        return Config.read(flags.config, command)
    return Config.find(Path.cwd(), command)
