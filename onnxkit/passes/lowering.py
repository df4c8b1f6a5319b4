"""Gathers the lowerings of a run."""

from __future__ import annotations

from onnxkit.passes.definitions import DEFINITIONS
from onnxkit.rewrite import Lowering, Settings
from onnxkit.rewrite.legalize import Legalizer
from onnxkit.rules import DEFAULT_RULES
from onnxkit.rules.lowering import LOWERINGS

BUILT_IN_LOWERINGS = LOWERINGS + DEFINITIONS
_FOLDS = ("remove_identity", "remove_idle_cast", "resolve_cast_like", "fold_sizes", "fold_constants")


def legalizer_for(settings: Settings) -> Legalizer:
    """The user's own lowerings are tried before the built-in ones."""
    own = [rule for rule in settings.rules if isinstance(rule, Lowering)]
    built_in = [rule for rule in BUILT_IN_LOWERINGS if isinstance(rule, Lowering) and rule.name not in settings.skipped]
    return Legalizer([*own, *built_in], [DEFAULT_RULES[name] for name in _FOLDS])
