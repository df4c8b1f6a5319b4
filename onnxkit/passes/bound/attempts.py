"""Tries the padder on a model as it is, and then on plainer forms of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.io.copy import copy
from onnxkit.passes import Context
from onnxkit.passes.bound.padder import NodeNotPaddedError
from onnxkit.passes.lowering import legalizer_for
from onnxkit.passes.rewrite import Rewrite
from onnxkit.rewrite import RuleSet, Settings
from onnxkit.rewrite.inlining import inline_all
from onnxkit.rules import DEFAULT_RULES, rules_in
from onnxkit.targets.limits import UnwantedOps
from onnxkit.targets.onnxruntime import ONNX

_FUSIONS = ("fusion.rotary", "fusion.attention", "fusion.runtime_ops")
"""These would hide the positions inside one op. They get their turn afterwards."""

Result = TypeVar("Result")


def with_fewest_changes(
    model: ir.Model, context: Context, pad: Callable[[ir.Model], Result]
) -> tuple[ir.Model, Result]:
    """A copy that `pad` has worked on. Each op whose padding is not known is first spelled in others, if it can be.

    Raises NodeNotPaddedError for a node of the model itself, as far as that is possible.
    """
    simplify(plain := copy(model), context)
    own_ops, lowered, last = set(walk.op_counts(plain)), list[str](), None
    while True:
        try:
            return (trial := copy(plain)), pad(trial)
        except NodeNotPaddedError as error:
            last = error if last is None or error.op in own_ops else last
            if error.op in lowered:
                raise last from None
            lowered.append(error.op)
        simplify(plain, context, lowered)


def simplify(model: ir.Model, context: Context, lowered: Sequence[str] = ()) -> None:
    """Inline the functions, run the rules, and spell these ops in others."""
    inline_all(model)
    fusions = {rule.name for family in _FUSIONS for rule in rules_in(family)}
    rules = RuleSet(rule for rule in DEFAULT_RULES if rule.name not in fusions)
    settings = Settings(rules, ONNX, distinct_dims=context.conditions.distinct_dims)
    if lowered:
        settings = replace(settings, target=ONNX.limited_by(UnwantedOps(tuple(lowered))))
        settings = replace(settings, rules=rules + legalizer_for(settings).as_rule())
    Rewrite(settings).run(model, Context(context.conditions))
