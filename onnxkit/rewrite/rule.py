"""Rules, and sets of them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx_ir as ir

from onnxkit.errors import OptionError, unknown_name
from onnxkit.rewrite.builder import Builder
from onnxkit.rewrite.match import Matcher
from onnxkit.rewrite.pattern import Pattern, Variable, root_ops

if TYPE_CHECKING:
    from onnxkit.rewrite.driver import Settings

Replacement: TypeAlias = ir.Value | Sequence[ir.Value | None] | Mapping[ir.Value, ir.Value] | None
"""What a rule returns: a value, one per output, a new value for each of any old ones, or None to decline."""


@dataclass(frozen=True, eq=False)
class Rule:
    """A named rewrite. Rules add up to sets with `+`."""

    name: str
    doc: str = field(repr=False)
    late: bool = field(repr=False)

    def __add__(self, other: Rule | Iterable[Rule]) -> RuleSet:
        return RuleSet(self) + other


@dataclass(frozen=True, eq=False)
class NodeRule(Rule):
    """A rule that is tried at single nodes."""

    ops: frozenset[str] = field(repr=False)
    """Empty for every op."""
    apply: Callable[[Builder], Replacement] = field(repr=False)


@dataclass(frozen=True, eq=False)
class ModelPass(Rule):
    """A rule that edits the whole model, and says how many changes it made."""

    run: Callable[[ir.Model, Settings], int] = field(repr=False)


class RuleSet:
    """Rules in the order in which they are tried. `+` adds rules, and `-` removes a rule or a name."""

    def __init__(self, rules: Rule | Iterable[Rule] = ()) -> None:
        self._rules: dict[str, Rule] = {}
        for item in [rules] if isinstance(rules, Rule) else rules:
            if not isinstance(item, Rule):
                raise OptionError(f"{item!r} is not a rule; decorate it with @onnxkit.rule(...)")
            if self._rules.setdefault(item.name, item) is not item:
                raise OptionError(f"two rules are named {item.name!r}; rename one, or subtract the other first")

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules.values())

    def __len__(self) -> int:
        return len(self._rules)

    def __getitem__(self, name: str) -> Rule:
        if name not in self._rules:
            raise unknown_name("rule", name, self._rules)
        return self._rules[name]

    def __add__(self, other: Rule | Iterable[Rule]) -> RuleSet:
        return RuleSet([*self, *RuleSet(other)])

    def __sub__(self, other: Rule | str | Iterable[Rule | str]) -> RuleSet:
        items = [other] if isinstance(other, (Rule, str)) else other
        unwanted = {self[item if isinstance(item, str) else item.name] for item in items}
        return RuleSet(item for item in self if item not in unwanted)

    def __repr__(self) -> str:
        return f"RuleSet({', '.join(self._rules)})"


def rule(*where: str | Callable[..., Any], late: bool = False) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule of a function, which takes a builder first and returns a replacement, or None to decline.

    With a pattern, `@rule(lambda x: op.Neg(op.Neg(x)))`, the function gets the captures that it names.
    With op names, `@rule("Conv", "com.example::Warp")`, or none for every op, it gets the node.
    A `late` rule waits until the others have cleaned the whole graph once.
    """

    def decorate(function: Callable[..., Replacement]) -> Rule:
        name, doc = function.__name__, inspect.getdoc(function) or ""
        ops = frozenset(item for item in where if isinstance(item, str))
        if len(where) == 1 and callable(where[0]):
            return NodeRule(name, doc, late, *_pattern_rule(where[0], function))
        if not all(isinstance(item, str) for item in where):
            raise TypeError("@rule takes one pattern, such as `lambda x: op.Relu(x)`, or the names of ops")
        return NodeRule(name, doc, late, ops, lambda b: function(b, b.node))

    return decorate


def model_pass(*, late: bool = False) -> Callable[[Callable[[ir.Model, Settings], int]], Rule]:
    """Make a rule that runs before the node rules, or, if `late`, whenever they have nothing left to do."""
    return lambda function: ModelPass(function.__name__, inspect.getdoc(function) or "", late, function)


def _pattern_rule(
    describe: Callable[..., Any], function: Callable[..., Replacement]
) -> tuple[frozenset[str], Callable[[Builder], Replacement]]:
    variables = {name: Variable(name) for name in inspect.signature(describe).parameters}
    described = describe(**variables)
    results: list[Pattern] = list(described) if isinstance(described, (tuple, list)) else [described]
    parameters = list(inspect.signature(function).parameters)[1:]
    if strangers := [name for name in parameters if name not in variables]:
        raise TypeError(f"{function.__name__} takes {strangers[0]!r}, which is not a variable of its pattern")

    def apply(b: Builder) -> Replacement:
        matcher, matched = Matcher(b), False
        for values, captures in matcher.matches(results):
            matched = True
            if (built := function(b, *map(captures.get, parameters))) is not None:
                return built if isinstance(built, Mapping) else pair_up(values, built)
        if not matched and b.explains:
            b.decline(matcher.failure)
        return None

    return root_ops(results[0]), apply


def pair_up(old: Sequence[ir.Value], built: ir.Value | Sequence[ir.Value | None]) -> dict[ir.Value, ir.Value]:
    new: Sequence[Any] = built if isinstance(built, (list, tuple)) else [built]
    if len(new) > len(old) or not all(value is None or isinstance(value, ir.Value) for value in new):
        raise TypeError(f"it must return None or at most {len(old)} values from the builder, not {built!r}")
    return {before: after for before, after in zip(old, new, strict=False) if after is not None}
