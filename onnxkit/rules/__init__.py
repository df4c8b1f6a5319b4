"""The built-in rules. They use only what a user's rule can."""

from importlib import import_module

from onnxkit.rewrite import Rule, RuleSet

FAMILIES = (
    "cleanup.dead_code",
    "cleanup.merging",
    "cleanup.no_ops",
    "cleanup.casts",
    "shape.shape_arithmetic",
    "cleanup.folding",
    "cleanup.control_flow",
    "cleanup.sequences",
    # Fusions come before the algebra that would take their patterns apart.
    "fusion.norms",
    "fusion.activations",
    "fusion.rotary",
    "fusion.attention",
    "shape.layout",
    "shape.slicing",
    "shape.index_grids",
    "shape.sinking",
    "shape.slice_pushdown",
    "algebra.logic",
    "algebra.linear",
    "algebra.inputs",
    "algebra.arithmetic",
    "algebra.gemm",
    "algebra.padding",
    "fusion.runtime_ops",
    "algebra.products",
    "cleanup.functions",
    "cleanup.failing_branches",
    "cleanup.dead_units",
)
"""The modules that hold the rules, in the order in which those are tried."""


def rules_in(family: str) -> RuleSet:
    """The rules of one module, in the order in which it defines them."""
    return RuleSet(item for item in vars(import_module(f"{__name__}.{family}")).values() if isinstance(item, Rule))


DEFAULT_RULES = RuleSet(rule for family in FAMILIES for rule in rules_in(family))
