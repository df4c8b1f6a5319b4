"""ONNX graph surgery: smaller, faster models, checked to compute the same thing.

The names in `__all__` are the public interface. Each is imported on first use, because onnx takes a second to load.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxkit.errors import ModelError, OnnxkitError, OptionError, RuleError, VerificationError

if TYPE_CHECKING:
    from onnxkit.io.load import load
    from onnxkit.io.save import save
    from onnxkit.pipeline import Result, slim
    from onnxkit.report.report import Report
    from onnxkit.rewrite import Builder, Rule, RuleSet, op, rule
    from onnxkit.rules import DEFAULT_RULES

__all__ = [
    "DEFAULT_RULES",
    "Builder",
    "ModelError",
    "OnnxkitError",
    "OptionError",
    "Report",
    "Result",
    "Rule",
    "RuleError",
    "RuleSet",
    "VerificationError",
    "load",
    "op",
    "rule",
    "save",
    "slim",
]

_HOMES = {
    "io.load": ("load",),
    "io.save": ("save",),
    "pipeline": ("Result", "slim"),
    "report.report": ("Report",),
    "rewrite": ("Builder", "Rule", "RuleSet", "op", "rule"),
    "rules": ("DEFAULT_RULES",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"onnxkit.{module}"), name)
    raise AttributeError(f"module 'onnxkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
