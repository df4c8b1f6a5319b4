"""One module for each command, with its SUMMARY, EXAMPLES, `add_positionals` and `run`.

The flags come from `onnxkit.options.table`. A module imports the library only in `run`, so that `--help` is quick.
"""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def module_of(command: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{command}")
