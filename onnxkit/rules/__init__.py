"""The built-in rules, one file per family."""

from types import ModuleType

from onnxkit.rewrite import Rule, RuleSet
from onnxkit.rules import casts, control_flow, dead_code, folding, functions, layout, merging, no_ops, shape_arithmetic


def rules_in(module: ModuleType) -> RuleSet:
    """The rules that a module holds, in the order in which it defines them."""
    return RuleSet(item for item in vars(module).values() if isinstance(item, Rule))


_FAMILIES = (dead_code, merging, no_ops, casts, shape_arithmetic, folding, layout, control_flow, functions)

DEFAULT_RULES = RuleSet(rule for family in _FAMILIES for rule in rules_in(family))
