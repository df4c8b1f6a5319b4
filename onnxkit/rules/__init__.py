"""The built-in rules, one file per family."""

from types import ModuleType

from onnxkit.rewrite import Rule, RuleSet
from onnxkit.rules import (
    activations,
    arithmetic,
    attention,
    casts,
    control_flow,
    dead_code,
    failing_branches,
    folding,
    functions,
    gemm,
    layout,
    linear,
    logic,
    merging,
    narrowing,
    no_ops,
    norms,
    padding,
    rotary,
    runtime_ops,
    sequences,
    shape_arithmetic,
    sinking,
    slicing,
)


def rules_in(module: ModuleType) -> RuleSet:
    """The rules that a module holds, in the order in which it defines them."""
    return RuleSet(item for item in vars(module).values() if isinstance(item, Rule))


# Fusions come before the algebra that would take their patterns apart.
_FAMILIES = (
    *(dead_code, merging, no_ops, casts, shape_arithmetic, folding, control_flow, sequences),
    *(norms, activations, rotary, attention),
    *(layout, slicing, sinking, narrowing, logic, linear, arithmetic, gemm, padding, runtime_ops, functions),
    failing_branches,
)

DEFAULT_RULES = RuleSet(rule for family in _FAMILIES for rule in rules_in(family))
