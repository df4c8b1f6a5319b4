"""The built-in lowerings, each of which spells an op in others. None knows a target, and they chain."""

from onnxkit.rewrite import RuleSet
from onnxkit.rules import rules_in

FAMILIES = (
    # The same op on other axes or in another type is better than a formula, so these come first.
    "ranks",
    "types",
    "activations",
    "elementary",
    "arithmetic",
    "logic",
    "reductions",
    "cumulative",
    "norms",
    "losses",
    "gathers",
    "scatters",
    "masked_updates",
    "layout",
    "generators",
    "padding",
    "resizing",
    "sampling",
    "pools",
    "convolutions",
    "products",
    "einsum",
    "signals",
    "sorting",
    "attention",
    "branches",
    "loops",
    "recurrent",
    "sequences",
    "quantization",
    "integer_layers",
    "packed_weights",
    "runtime_layers",
    "runtime_attention",
    "classical",
    "trees",
)
"""The modules that hold the lowerings. For each op the first that gives legal nodes is taken."""

LOWERINGS = RuleSet(rule for family in FAMILIES for rule in rules_in(f"lowering.{family}"))
