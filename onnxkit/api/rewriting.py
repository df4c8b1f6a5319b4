"""Rewriting alone, and finding out why a rule does not fire."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import onnx
import onnx_ir as ir

from onnxkit.errors import ModelError, OptionError
from onnxkit.interop.source import load
from onnxkit.passes.opset import convert_opset
from onnxkit.rewrite import Rule, RuleSet, Settings
from onnxkit.rewrite.driver import rewrite
from onnxkit.rewrite.pattern.misses import progress_of
from onnxkit.rewrite.record import Refusal, Tally
from onnxkit.rewrite.rule import NodeRule
from onnxkit.rules import DEFAULT_RULES
from onnxkit.shapes.annotate import annotate
from onnxkit.shapes.facts import Assumptions, Facts
from onnxkit.targets import target_named
from onnxkit.terminal import printable

_MOST_SHOWN = 10


def apply_rules(
    model: ir.Model, rules: Rule | Iterable[Rule] = DEFAULT_RULES, *, target: str = "onnx", distinct_dims: bool = False
) -> dict[str, int]:
    """Rewrite a loaded model in place until no rule applies, and count each rule's edits. Nothing is verified."""
    if not isinstance(model, ir.Model):
        raise ModelError(f"apply_rules edits the result of onnxkit.load(...) in place, not a {type(model).__name__}")
    rewrite(model, Settings(RuleSet(rules), target_named(target), distinct_dims), [tally := Tally()])
    annotate(Facts(model.graph, Assumptions(distinct_dims)))
    return dict(tally.counts.most_common())


@dataclass(frozen=True)
class Explanation:
    rule: str
    fired: int
    misses: list[Refusal]
    """Each `node` that the rule left alone, with the `reason`. The nearest miss comes first."""
    note: str | None = None
    """Why there was nothing to try, if so."""

    def __str__(self) -> str:
        times = "1 time" if self.fired == 1 else f"{self.fired} times"
        return f"{self.rule} fired {times}\n{self.details}".rstrip()

    @property
    def details(self) -> str:
        lines = [f"  {self.note}"] if self.note else []
        lines += [f"  not at {miss.node}: {miss.reason}" for miss in self.misses[:_MOST_SHOWN]]
        if len(self.misses) > _MOST_SHOWN:
            lines.append(f"  and {len(self.misses) - _MOST_SHOWN} more, none of them nearer")
        return "\n".join(map(printable, lines))


def explain(
    rule: Rule | str,
    model: Any,
    *,
    alongside: Rule | Iterable[Rule] = (),
    opset: int | None = None,
    target: str = "onnx",
    distinct_dims: bool = False,
) -> Explanation:
    """Run a rule on a copy of the model, and say where each near match failed.

    `model` may be in ONNX's text syntax. With `alongside=DEFAULT_RULES` the rule sees the graph as `slim` leaves it.
    """
    if not isinstance(rule := DEFAULT_RULES[rule] if isinstance(rule, str) else rule, Rule):
        raise OptionError(f"explain takes a rule and then a model, not {type(rule).__name__} first")
    copy = load(parsed(model))
    if opset is not None:
        convert_opset(copy, opset)
    settings, tally = Settings(RuleSet(alongside) + rule, target_named(target), distinct_dims, explains=True), Tally()
    refusals = rewrite(copy, settings, [tally]).refusals
    misses = [miss for miss in dict.fromkeys(refusals) if miss.rule == rule.name]
    misses.sort(key=lambda miss: -progress_of(miss.reason))
    explanation = Explanation(rule.name, tally.counts[rule.name], misses)
    if misses or explanation.fired:
        return explanation
    if isinstance(rule, NodeRule):
        ops = " or ".join(sorted(rule.ops))
        return replace(explanation, note=f"the model has no {ops or 'standard'} node that rules can be tried at")
    return replace(explanation, note="it ran on the whole model, and changed nothing")


def parsed(model: Any) -> Any:
    """The model, which is parsed first if it is in ONNX's text syntax."""
    if not isinstance(model, str) or "=>" not in model:
        return model
    try:
        proto = onnx.parser.parse_model(model)
    except onnx.parser.ParseError as error:
        detail = error.args[0].decode() if isinstance(error.args[0], bytes) else error
        raise ModelError(f"cannot parse the model's text: {detail}") from None
    if not proto.opset_import:
        raise ModelError('the text of a model starts with a header, such as <ir_version: 10, opset_import: ["": 21]>')
    return proto
