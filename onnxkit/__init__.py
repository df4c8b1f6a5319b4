"""ONNX graph surgery: smaller, faster models, checked to compute the same thing.

The names in `__all__` are the public interface. Each is imported on first use, because onnx takes a second to load.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxkit.errors import ModelError, OnnxkitError, OptionError, RuleError, VerificationError

if TYPE_CHECKING:
    from onnxkit.exporting import Runner, export
    from onnxkit.interop.graphsurgeon import graphsurgeon_pass
    from onnxkit.interop.source import load
    from onnxkit.io.save import save, to_proto
    from onnxkit.pipeline import Result, slim
    from onnxkit.precision.half import to_half
    from onnxkit.quantization import quantize
    from onnxkit.report.report import Report
    from onnxkit.rewrite import Builder, Rule, RuleSet, op, rule
    from onnxkit.rules import DEFAULT_RULES
    from onnxkit.surgery.cut import select_inputs, select_outputs
    from onnxkit.surgery.input_shapes import fix_shapes
    from onnxkit.surgery.opset import convert_opset
    from onnxkit.tasks.bench import bench
    from onnxkit.tasks.compare import compare
    from onnxkit.tasks.inspect import inspect
    from onnxkit.tasks.rewriting import apply_rules, explain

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
    "Runner",
    "VerificationError",
    "apply_rules",
    "bench",
    "compare",
    "convert_opset",
    "explain",
    "export",
    "fix_shapes",
    "graphsurgeon_pass",
    "inspect",
    "load",
    "op",
    "quantize",
    "rule",
    "save",
    "select_inputs",
    "select_outputs",
    "slim",
    "to_half",
    "to_proto",
]

# No name may be that of a submodule, which would take its place once imported.
_HOMES = {
    "exporting": ("Runner", "export"),
    "interop.graphsurgeon": ("graphsurgeon_pass",),
    "interop.source": ("load",),
    "io.save": ("save", "to_proto"),
    "pipeline": ("Result", "slim"),
    "precision.half": ("to_half",),
    "quantization": ("quantize",),
    "report.report": ("Report",),
    "rewrite": ("Builder", "Rule", "RuleSet", "op", "rule"),
    "rules": ("DEFAULT_RULES",),
    "surgery.cut": ("select_inputs", "select_outputs"),
    "surgery.input_shapes": ("fix_shapes",),
    "surgery.opset": ("convert_opset",),
    "tasks.bench": ("bench",),
    "tasks.compare": ("compare",),
    "tasks.inspect": ("inspect",),
    "tasks.rewriting": ("apply_rules", "explain"),
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("onnxkit.testing")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"onnxkit.{module}"), name)
    raise AttributeError(f"module 'onnxkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
