"""Shortens the start of the command, which is most of its time on a small model."""

from __future__ import annotations

import gc
import importlib
import sys
from types import ModuleType
from typing import Any

_FOR_FORMULAS = ("sympy", "onnx_ir._symbolic_shapes")
"""onnx-ir imports these for arithmetic on dimensions, which onnxkit does itself. They take a third of a second."""


class _Deferred(ModuleType):
    """Imports the real module when something is asked of it."""

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self:
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)


def import_library() -> None:
    if "onnx_ir" in sys.modules or "sympy" in sys.modules:
        return
    gc.disable()
    sys.modules.update({name: _Deferred(name) for name in _FOR_FORMULAS})
    try:
        importlib.import_module("onnxkit.pipeline")
    finally:
        for name in _FOR_FORMULAS:
            del sys.modules[name]
        gc.freeze()  # modules never become garbage, so no collection need look at them
        gc.enable()
