"""Assertions for the tests of a rule."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx

from onnxkit.errors import VerificationError
from onnxkit.io.load import ModelSource
from onnxkit.pipeline import Result, slim
from onnxkit.rewrite import Rule, RuleSet

__all__ = ["assert_declines", "assert_rewrites"]


def assert_rewrites(rule: Rule, model: ModelSource, *, alongside: Rule | Iterable[Rule] = (), **options: Any) -> Result:
    """Assert that the rule fires, and that the result is valid and gives the same outputs.

    `model` may be in ONNX's text syntax. Only the rule runs, and any `alongside` it. The options are `slim`'s.
    """
    result = _verified(rule, model, alongside, options)
    if rule.name not in result.report.rules:
        reasons = [f"\n  {refusal}" for refusal in result.report.refusals if refusal.rule == rule.name]
        raise AssertionError(f"{rule.name} did not fire{''.join(reasons)}")
    return result


def assert_declines(rule: Rule, model: ModelSource, *, alongside: Rule | Iterable[Rule] = (), **options: Any) -> Result:
    """Assert that the rule does not fire on a near miss, and that the near miss is a model that runs."""
    result = _verified(rule, model, alongside, options)
    if count := result.report.rules.get(rule.name):
        raise AssertionError(f"{rule.name} fired {count} times")
    return result


def _verified(rule: Rule, model: ModelSource, alongside: Rule | Iterable[Rule], options: dict[str, Any]) -> Result:
    if isinstance(model, str) and "=>" in model:
        model = onnx.parser.parse_model(model)
    try:
        return slim(model, rules=RuleSet(alongside) + rule, **{"strict": options.get("verify", True), **options})
    except VerificationError as error:
        raise AssertionError(str(error)) from error
