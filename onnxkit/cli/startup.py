"""Sets up the command's own process. Its start is half of the time on a small model."""

from __future__ import annotations

import gc
import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader

_FOR_FORMULAS = ("sympy", "onnx_ir._symbolic_shapes")
"""onnx-ir imports these for arithmetic on dimensions, which onnxkit does itself. They take a third of a second."""


class _LazyFinder:
    """Finds the real modules, and has the standard library run each when it is first used."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _FOR_FORMULAS else None
        if spec is not None and spec.loader is not None:
            spec.loader = LazyLoader(spec.loader)
        return spec


def import_library() -> None:
    """Import what every command needs, without sympy and with the garbage collector paused."""
    if "onnx_ir" in sys.modules:
        return
    gc.disable()
    finder = _LazyFinder()
    sys.meta_path.insert(0, finder)
    try:
        importlib.import_module("onnxkit.api.options")
    finally:
        sys.meta_path.remove(finder)
        gc.freeze()  # modules never become garbage, so no collection need look at them
        gc.enable()


def own_process() -> None:
    """For a process that runs nothing but the command, whose global settings are therefore free to change."""
    # Importing openvino also imports its converter, which reports that to its makers. No command needs it.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
