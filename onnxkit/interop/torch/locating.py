"""Finds the torch model that a word on the command line names."""

from __future__ import annotations

import importlib
import runpy
import sys
from pathlib import Path
from typing import Any

import torch

from onnxkit.errors import OptionError, unknown_name
from onnxkit.interop.torch.program import blaming


def locate(word: str) -> Any:
    """A .pt2 file's path, or the module that `FILE.py:NAME` or `MODULE:NAME` is or returns."""
    if _is_program(word):
        return Path(word)
    home, _, name = word.rpartition(":")
    if not home or not name.isidentifier():
        raise OptionError(f"a model is FILE.pt2, FILE.py:NAME or MODULE:NAME, not {word!r}")
    is_file = home.endswith(".py")
    sys.path.append(str(Path(home).parent.resolve() if is_file else Path.cwd()))  # its code may import at any time
    with blaming(f"cannot load {home}"):
        namespace = runpy.run_path(home) if is_file else vars(importlib.import_module(home))
    if name not in namespace:
        raise unknown_name(f"object in {home}", name, (known for known in namespace if not known.startswith("_")))
    if isinstance(found := namespace[name], torch.nn.Module) or not callable(found):
        return found
    with blaming(f"{name}() failed"):
        return found()


def default_output(word: str) -> Path:
    return Path(word).with_suffix(".onnx") if _is_program(word) else Path(f"{word.rpartition(':')[2]}.onnx")


def _is_program(word: str) -> bool:
    return word.lower().endswith(".pt2")
