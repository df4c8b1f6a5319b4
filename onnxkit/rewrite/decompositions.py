"""Keeps the built-in rules from rebuilding an op that a user's rule has spelled out."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnxkit.graph import marks, walk
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rewrite.listener import Edit, Listener
from onnxkit.rewrite.rule import NodeRule, Rule

_MADE_OF = f"{marks.INHERITED}made_of."
"""Before an op's name, on the nodes that a user's rule made of that op."""
_TAKEN_OUT_OF = f"{marks.INHERITED}taken_out_of."
"""The same where the op is among those nodes. They may be joined once, as the rule may accept the result."""
_CONTESTED = "onnxkit.spelled_out."
"""Before an op's name in a model's metadata, with the rule that a built-in one yielded to.

Marks on nodes end with the run. Without this, the next run would fuse and spell out the op again, under new names.
"""


class DecompositionGuard(Listener):
    def __init__(self, model: ir.Model, rules: Iterable[Rule]) -> None:
        self._model, rules = model, list(rules)
        self._own = {rule.name for rule in rules if not rule.is_built_in}
        self._built_in = {rule.name for rule in rules if rule.is_built_in and isinstance(rule, NodeRule)}
        self._settled = {
            key.removeprefix(_CONTESTED): rule
            for key, rule in model.metadata_props.items()
            if key.startswith(_CONTESTED) and rule in self._own
        }
        """The ops that an earlier run left spelled out, each with the rule that did it."""

    def proposed(self, edit: Edit) -> None:
        if edit.rule in self._own:
            self._mark(edit)
        elif self._own and edit.rule in self._built_in:
            self._require_no_rebuilding(edit)

    def _mark(self, edit: Edit) -> None:
        added = {walk.op_name(node) for node in edit.added}
        for replaced in filter(None, (value.producer() for value in edit.swaps)):
            op = walk.op_name(replaced)
            is_first_time = op in added and _TAKEN_OUT_OF + op not in replaced.metadata_props
            for node in edit.added:
                node.metadata_props[(_TAKEN_OUT_OF if is_first_time else _MADE_OF) + op] = edit.rule

    def _require_no_rebuilding(self, edit: Edit) -> None:
        for op in dict.fromkeys(map(walk.op_name, edit.added)):
            # Where the op is there already, the rule only moves or extends it.
            parts = [node for node in edit.removed if walk.op_name(node) == op] or edit.removed
            makers = (node.metadata_props.get(_MADE_OF + op, self._settled.get(op)) for node in parts)
            if (rule := next(filter(self._own.__contains__, makers), None)) is not None:
                self._model.metadata_props[_CONTESTED + op] = rule
                raise UnbuildableError(f"it would rebuild the {op} that {rule} spelled out")
