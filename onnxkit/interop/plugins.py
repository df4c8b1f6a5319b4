"""Loads users' rules."""

from __future__ import annotations

import importlib
from collections.abc import Iterable

from onnxkit.io.load import PathLike
from onnxkit.rewrite import RuleSet
from onnxkit.rules import rules_in


def load_plugins(plugins: Iterable[PathLike]) -> RuleSet:
    return RuleSet(rule for name in plugins for rule in rules_in(importlib.import_module(str(name))))
