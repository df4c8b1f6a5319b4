"""Assertions for the tests of a rule."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Unpack

from onnxkit.api.rewriting import explain, parsed
from onnxkit.api.slim import slim
from onnxkit.errors import VerificationError
from onnxkit.options.keywords import SlimKeywords
from onnxkit.pipeline import Result
from onnxkit.rewrite import Rule, RuleSet

__all__ = ["assert_declines", "assert_rewrites"]
__tracebackhide__ = True  # so that pytest points at the test


def assert_rewrites(
    rule: Rule, model: Any, *, alongside: Rule | Iterable[Rule] = (), **options: Unpack[SlimKeywords]
) -> Result:
    """Assert that the rule fires, and that the result is valid and gives the same outputs, as does each edit alone.

    `model` may be in ONNX's text syntax. Only the rule runs, and any `alongside` it. The options are `slim`'s.
    """
    rules = RuleSet(alongside) + rule
    result = _verified(rules, model, options)
    if rule.name not in result.report.rules:
        target, distinct_dims = options.get("target") or "onnx", bool(options.get("distinct_dims"))
        explanation = explain(rule, result.model, target=target, distinct_dims=distinct_dims)
        raise AssertionError(f"{rule.name} did not fire\n{explanation.details}")
    return result


def assert_declines(
    rule: Rule, model: Any, *, alongside: Rule | Iterable[Rule] = (), **options: Unpack[SlimKeywords]
) -> Result:
    """Assert that the rule does not fire on a near miss, and that the near miss is a model that runs."""
    result = _verified(RuleSet(alongside) + rule, model, options)
    if count := result.report.rules.get(rule.name):
        raise AssertionError(f"{rule.name} fired {count} time{'s' * (count != 1)}")
    return result


def _verified(rules: RuleSet, model: Any, options: SlimKeywords) -> Result:
    verify = options.get("verify", True)
    keywords: SlimKeywords = {"strict": verify, "verify_edits": verify, **options, "rules": rules}
    try:
        return slim(parsed(model), **keywords)
    except VerificationError as error:
        hint = "\nFor ops that onnxruntime lacks, pass verify=False." if "does not run" in str(error) else ""
        raise AssertionError(f"{error}{hint}") from None
