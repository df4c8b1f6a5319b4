"""ONNX graph surgery: smaller, faster models, checked to compute the same thing.

The names in `__all__` are the public interface. Each is imported on first use, because onnx takes a second to load.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxkit.errors import ModelError, OnnxkitError, OptionError, RuleError, VerificationError

if TYPE_CHECKING:
    from onnxkit.api.bench import bench
    from onnxkit.api.compare import compare
    from onnxkit.api.debug import debug
    from onnxkit.api.diff import diff
    from onnxkit.api.edit import edit, run_passes
    from onnxkit.api.export import export
    from onnxkit.api.half import to_half
    from onnxkit.api.inspect import inspect
    from onnxkit.api.merge import merge
    from onnxkit.api.prune import prune
    from onnxkit.api.quantize import quantize
    from onnxkit.api.rewriting import apply_rules, explain
    from onnxkit.api.runner import Runner
    from onnxkit.api.slim import slim
    from onnxkit.api.split import split
    from onnxkit.api.view import view
    from onnxkit.engines.engine import Engine, Loaded, RefusedError
    from onnxkit.interop.graphsurgeon import graphsurgeon_pass
    from onnxkit.interop.source import load
    from onnxkit.io.save import save, to_proto
    from onnxkit.passes import Context, Outcome, Pass
    from onnxkit.passes.edit.interface import fix_shapes
    from onnxkit.passes.opset import convert_opset
    from onnxkit.pipeline import Result
    from onnxkit.report.report import Report
    from onnxkit.rewrite import Builder, Listener, Rewriter, Rule, RuleSet, lowering, model_pass, op, rule
    from onnxkit.rewrite.cut import select_inputs, select_outputs
    from onnxkit.rules import DEFAULT_RULES
    from onnxkit.verify.claims import Approximate, Exact

__all__ = [
    "DEFAULT_RULES",
    "Approximate",
    "Builder",
    "Context",
    "Engine",
    "Exact",
    "Listener",
    "Loaded",
    "ModelError",
    "OnnxkitError",
    "OptionError",
    "Outcome",
    "Pass",
    "RefusedError",
    "Report",
    "Result",
    "Rewriter",
    "Rule",
    "RuleError",
    "RuleSet",
    "Runner",
    "VerificationError",
    "apply_rules",
    "bench",
    "compare",
    "convert_opset",
    "debug",
    "diff",
    "edit",
    "explain",
    "export",
    "fix_shapes",
    "graphsurgeon_pass",
    "inspect",
    "load",
    "lowering",
    "merge",
    "model_pass",
    "op",
    "prune",
    "quantize",
    "rule",
    "run_passes",
    "save",
    "select_inputs",
    "select_outputs",
    "slim",
    "split",
    "to_half",
    "to_proto",
    "view",
]

# No name may be that of a submodule, which would take its place once imported.
_HOMES = {
    "api.export": ("export",),
    "engines.engine": ("Engine", "Loaded", "RefusedError"),
    "api.runner": ("Runner",),
    "interop.graphsurgeon": ("graphsurgeon_pass",),
    "interop.source": ("load",),
    "io.save": ("save", "to_proto"),
    "pipeline": ("Result",),
    "api.slim": ("slim",),
    "api.half": ("to_half",),
    "api.prune": ("prune",),
    "api.quantize": ("quantize",),
    "report.report": ("Report",),
    "rewrite": ("Builder", "Listener", "Rewriter", "Rule", "RuleSet", "lowering", "model_pass", "op", "rule"),
    "rules": ("DEFAULT_RULES",),
    "rewrite.cut": ("select_inputs", "select_outputs"),
    "passes.edit.interface": ("fix_shapes",),
    **{f"api.{name}": (name,) for name in ("debug", "diff", "merge", "split", "view")},
    "api.edit": ("edit", "run_passes"),
    "passes": ("Context", "Outcome", "Pass"),
    "verify.claims": ("Approximate", "Exact"),
    "passes.opset": ("convert_opset",),
    "api.bench": ("bench",),
    "api.compare": ("compare",),
    "api.inspect": ("inspect",),
    "api.rewriting": ("apply_rules", "explain"),
}


def __getattr__(name: str) -> Any:
    if name in ("edits", "testing"):
        return import_module(f"onnxkit.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"onnxkit.{module}"), name)
    raise AttributeError(f"module 'onnxkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
