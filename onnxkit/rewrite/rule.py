"""Rules, and sets of them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

import onnx_ir as ir

from onnxkit.errors import OptionError, RuleError, unknown_name
from onnxkit.graph import walk
from onnxkit.rewrite.builder import Builder
from onnxkit.rewrite.pattern.language import Pattern, Variable, parts, require_op, root_ops
from onnxkit.rewrite.pattern.match import Matcher
from onnxkit.rewrite.pattern.misses import Misses
from onnxkit.rewrite.pattern.prefilter import OpPrefilter
from onnxkit.rewrite.rewriter import Rewriter

Replacement: TypeAlias = ir.Value | Sequence[ir.Value | None] | Mapping[ir.Value, ir.Value] | None
"""What a rule returns: a value, one per output, a new value for each of any old ones, or None to decline."""


@dataclass(frozen=True, eq=False)
class Rule:
    """A named rewrite. Rules add up to sets with `+`."""

    name: str
    doc: str = field(repr=False)
    late: bool = field(repr=False)
    is_built_in: bool = field(default=True, repr=False, kw_only=True)

    def __add__(self, other: Rule | Iterable[Rule]) -> RuleSet:
        return RuleSet(self) + other


@dataclass(frozen=True, eq=False)
class NodeRule(Rule):
    """A rule that is tried at single nodes."""

    ops: frozenset[str] = field(repr=False)
    """Empty for every op."""
    apply: Callable[[Builder, ir.Node], Replacement] = field(repr=False)
    explain: Callable[[Builder, ir.Node], Replacement] = field(repr=False)
    """Like `apply`, and it also says where a pattern fails to match."""
    admits: Callable[[str, Collection[str]], bool] = field(default=lambda op_type, sources: True, repr=False)
    """Whether it can apply at such a node, whose inputs come from these ops."""
    keeps_function: bool = field(default=False, repr=False)


@dataclass(frozen=True, eq=False)
class ModelPass(Rule):
    """A rule that edits the whole model."""

    run: Callable[[Rewriter], None] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Lowering(Rule):
    """A rule that is tried only at nodes that the target finds illegal."""

    ops: frozenset[str] = field(repr=False)
    """Empty for every op."""
    apply: Callable[[Builder, ir.Node], Replacement] = field(repr=False)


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

    def __contains__(self, item: object) -> bool:
        return item in self._rules or item in self._rules.values()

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


def rule(
    *where: str | Callable[..., Any], late: bool = False, name: str | None = None, keep_function: bool = False
) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule of a function, which takes a builder first and returns a replacement, or None to decline.

    With a pattern, `@rule(lambda x: op.Neg(op.Neg(x)))`, the function gets the captures that it names.
    With op names, `@rule("Conv", "com.example::Warp")`, or none for every op, it gets the node.
    A `late` rule waits until the others have cleaned the whole graph once.
    With `keep_function`, the rule builds one op of another domain, and the nodes that it replaces become its function.
    """
    pattern = _described(where[0]) if len(where) == 1 and callable(where[0]) else None
    ops = frozenset(item for item in where if isinstance(item, str))
    if pattern is None and not all(isinstance(item, str) for item in where):
        raise TypeError("@rule takes one pattern, such as `lambda x: op.Relu(x)`, or the names of ops")
    for op in ops:
        require_op(op)

    def decorate(function: Callable[..., Replacement]) -> Rule:
        label = name or function.__name__, inspect.getdoc(function) or "", late
        traits: dict[str, Any] = {"is_built_in": _is_built_in(function), "keeps_function": keep_function}
        if pattern is None:
            return NodeRule(*label, ops, function, function, **traits)
        prefilter = cache(lambda: OpPrefilter(pattern[0]))
        match = _matching(pattern, function)
        return NodeRule(
            *label,
            root_ops(pattern[0]),
            lambda b, node: match(b, None) if prefilter().passes(node) else None,
            lambda b, node: match(b, Misses()),
            lambda op_type, sources: prefilter().admits(op_type, sources),
            **traits,
        )

    return decorate


def lowering(*ops: str, name: str | None = None) -> Callable[[Callable[[Builder, ir.Node], Replacement]], Lowering]:
    """Make a lowering of a function that takes a builder and a node of these ops, and spells the node in other ops.

    It runs only where the target lacks the node or `--lower` names it. What it builds is lowered in turn.
    """
    return lambda function: Lowering(
        name or function.__name__, inspect.getdoc(function) or "", True, frozenset(ops), function
    )


def model_pass(*, late: bool = False, name: str | None = None) -> Callable[[Callable[[Rewriter], None]], Rule]:
    """Make a rule of a function that edits the whole model through the rewriter that it is given.

    It runs before the node rules, or, if `late`, whenever they have nothing left to do.
    """
    return lambda function: ModelPass(
        name or function.__name__, inspect.getdoc(function) or "", late, function, is_built_in=_is_built_in(function)
    )


def _is_built_in(function: Callable[..., Any]) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("onnxkit.")


def _described(describe: Callable[..., Any]) -> list[Pattern]:
    """The pattern of each value that the rule replaces."""
    described = describe(**{name: Variable(name) for name in inspect.signature(describe).parameters})
    results = list(described) if isinstance(described, (tuple, list)) else [described]
    for result in results or [None]:
        root_ops(result)
    return results


def _matching(
    results: list[Pattern], function: Callable[..., Replacement]
) -> Callable[[Builder, Misses | None], Replacement]:
    variables = {part.name for part in parts(results) if isinstance(part, Variable)}
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or parameters.pop(0).name in variables - {"b"}:
        raise TypeError(f"{function.__name__} must take the builder first, and then its pattern's variables")
    for parameter in parameters:
        if parameter.name not in variables and parameter.default is parameter.empty:
            raise TypeError(f"{function.__name__} takes {parameter.name!r}, which its pattern does not capture")
    wanted = [parameter.name for parameter in parameters if parameter.name in variables]

    def apply(b: Builder, misses: Misses | None) -> Replacement:
        for values, captures in Matcher(b, misses).matches(results):
            misses = None
            if (built := function(b, **{name: captures.get(name) for name in wanted})) is not None:
                return pair_up(values, built)
        if misses is not None:
            b.decline(misses.reason())
        return None

    return apply


def pair_up(old: Sequence[ir.Value], built: Replacement) -> Mapping[ir.Value, ir.Value]:
    if isinstance(built, ir.Value) and old:
        return {old[0]: built}
    if isinstance(built, Mapping):
        return built
    new: Sequence[Any] = built if isinstance(built, (list, tuple)) else [built]
    if len(new) > len(old) or not all(value is None or isinstance(value, ir.Value) for value in new):
        raise TypeError(f"it must return None or at most {len(old)} values from the builder, not {built!r}")
    return {before: after for before, after in zip(old, new, strict=False) if after is not None}


def rule_failure(rule: Rule, node: ir.Node | None, error: Exception) -> RuleError:
    place = "" if node is None else f" at {walk.describe(node)}"
    return RuleError(f"rule {rule.name} raised {type(error).__name__}{place}: {error}; --skip {rule.name} avoids it")
