"""The rewriter, patterns, the builder and the driver. Nothing here knows what a particular op computes."""

from onnxkit.rewrite.builder import Builder
from onnxkit.rewrite.listener import Edit, Listener
from onnxkit.rewrite.pattern.language import op
from onnxkit.rewrite.rewriter import Rewriter
from onnxkit.rewrite.rule import Lowering, Replacement, Rule, RuleSet, lowering, model_pass, rule
from onnxkit.rewrite.settings import VERBATIM, Settings

__all__ = [
    "VERBATIM",
    "Builder",
    "Edit",
    "Listener",
    "Lowering",
    "Replacement",
    "Rewriter",
    "Rule",
    "RuleSet",
    "Settings",
    "lowering",
    "model_pass",
    "op",
    "rule",
]
