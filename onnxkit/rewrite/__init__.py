"""Patterns, the builder and the driver. Nothing here knows what a particular op computes."""

from onnxkit.rewrite.builder import Builder
from onnxkit.rewrite.driver import Settings
from onnxkit.rewrite.pattern.language import op
from onnxkit.rewrite.rule import Replacement, Rule, RuleSet, model_pass, rule

__all__ = ["Builder", "Replacement", "Rule", "RuleSet", "Settings", "model_pass", "op", "rule"]
