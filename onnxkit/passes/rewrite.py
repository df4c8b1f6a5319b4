"""The exact passes that run the rules, and that inline functions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from onnxkit.passes import Context, Outcome, Pass
from onnxkit.report import advice
from onnxkit.rewrite import Settings
from onnxkit.rewrite.driver import rewrite
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes.annotate import annotate, annotate_attention, forget_shapes, strip_shapes
from onnxkit.shapes.facts import Assumptions, Facts
from onnxkit.targets.onnxruntime import ONLY_ONNXRUNTIME
from onnxkit.verify.claims import Exact

InnerAnnotations = Literal["types and shapes", "types", "nothing"]
"""What a model stores about its inner tensors."""


@dataclass(frozen=True)
class Rewrite(Pass):
    settings: Settings
    stores: InnerAnnotations | None = None
    """Only the last rewrite of a pipeline decides what is stored."""
    name = "the rewriting"
    reports_rewrites = True

    def run(self, model: ir.Model, context: Context) -> Outcome:
        result = rewrite(model, self.settings, [*context.listeners, *context.check_listeners])
        if self.stores is None:
            if result.facts is not None:
                annotate_attention(result.facts)
            return Outcome(result.edits > 0, Exact())
        # What is stored must be true at every size, and the next run must write the same labels.
        if (facts := result.facts) is None or facts.rests_on_minimums:
            facts = Facts(model.graph, Assumptions(self.settings.distinct_dims, learns_minimums=False))
        annotate(facts, with_formulas=ONLY_ONNXRUNTIME in self.settings.target.features)
        if self.stores != "types and shapes":
            forget_shapes(model.graph)
        if self.stores == "nothing":
            strip_shapes(model)
        warnings = advice.frozen_dimensions(facts)
        return Outcome(result.edits > 0, Exact(), warnings=warnings, refusals=result.refusals)


class Inline(Pass):
    """For passes that treat each call of a function in its own way."""

    name = "the inlining"
    reports_rewrites = True

    def run(self, model: ir.Model, context: Context) -> Outcome:
        return Outcome(inline_all(model, context.check_listeners) > 0, Exact())
