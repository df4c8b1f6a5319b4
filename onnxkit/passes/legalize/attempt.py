"""One way to lower a model: at an opset, for a target."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.passes.legalize import declarations, opsets
from onnxkit.passes.lowering import legalizer_for
from onnxkit.passes.opset import ConvertOpset, ir_versions
from onnxkit.passes.protocol import Context, Outcome, Pass
from onnxkit.passes.rewrite import Inline, InnerAnnotations, Rewrite
from onnxkit.rewrite import Edit, Listener, RuleSet, Settings
from onnxkit.targets.audit import illegal_nodes
from onnxkit.targets.limits import UnwantedOps
from onnxkit.targets.onnxruntime import ONNX
from onnxkit.targets.target import PLAIN_SHAPES, TIED_NAMES, Target


@dataclass(frozen=True)
class Attempt(Pass):
    settings: Settings
    opset: int
    stores: InnerAnnotations | None
    is_plain: bool = False
    """Whether the model's declarations are cut down to what any engine takes."""
    shunned: tuple[str, ...] = ()
    """Ops that are lowered in all their forms where that can be done, and not only in those that are illegal."""
    name = "the lowering"
    reports_rewrites = True

    def for_target(self, target: Target) -> Attempt:
        return replace(self, settings=replace(self.settings, target=target))

    def run(self, model: ir.Model, context: Context) -> Outcome:
        """Raises OptionError if the model does not convert to the opset."""
        target, is_changed = self.settings.target, False
        if "" not in model.opset_imports and illegal_nodes(model, target):
            model.opset_imports[""] = opsets.opset_of(model)
        if model.functions and illegal_nodes(model, target):  # types and sizes differ from call to call
            is_changed |= Inline().run(model, context).changed
        if self.opset != opsets.opset_of(model):
            self._convert(model, context)
            is_changed = True
        if self.shunned:
            without = replace(self.settings, target=target.limited_by(UnwantedOps(self.shunned)))
            is_changed |= Rewrite(_with_lowerings(without)).run(model, context).changed
        outcome = Rewrite(_with_lowerings(self.settings), self.stores).run(model, context)

        declared = _declarations(model)
        if self.is_plain or PLAIN_SHAPES in target.features:
            declarations.declare_plainly(model)
        elif TIED_NAMES in target.features:
            declarations.untie_placeholders(model)
        if self.is_plain:
            model.ir_version = ir_versions.least(model)
        return replace(outcome, changed=outcome.changed or is_changed or declared != _declarations(model))

    def _convert(self, model: ir.Model, context: Context) -> None:
        """The ops that the opset lacks are lowered first, since the conversion knows only the standard's spelling."""
        if missing := opsets.missing_at(model, self.opset):
            without = replace(self.settings, target=ONNX.limited_by(UnwantedOps(missing)))
            Rewrite(_with_lowerings(without)).run(model, context)
        ConvertOpset(self.opset).run(model, context)


def _declarations(model: ir.Model) -> list[str]:
    return [str(model.ir_version), *(str(value.shape) for value in (*model.graph.inputs, *model.graph.outputs))]


def _with_lowerings(settings: Settings) -> Settings:
    return replace(settings, rules=RuleSet(settings.rules) + legalizer_for(settings).as_rule())


class LoweringRecord(Listener):
    """Counts the lowered nodes, by op and lowering."""

    def __init__(self, settings: Settings) -> None:
        self._names = legalizer_for(settings).names
        self.counts: Counter[tuple[str, str]] = Counter()

    def proposed(self, edit: Edit) -> None:
        if edit.rule in self._names and (node := next(iter(edit.swaps)).producer()) is not None:
            self.counts[walk.op_name(node), edit.rule] += 1
