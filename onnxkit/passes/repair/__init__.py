"""Mends a model that no runtime would load, where the fault has only one cure."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.passes.protocol import Context, Outcome, Pass
from onnxkit.passes.repair import forms, header, types
from onnxkit.report.section import Section
from onnxkit.verify.claims import Repaired


@dataclass(frozen=True)
class Repair(Pass):
    opset: int | None = None
    """What a model that imports no opset is taken to be written for."""
    promotion: types.Promotion = types.Promotion.NONE
    name = "the repair"
    is_edit = True

    def run(self, model: ir.Model, context: Context) -> Outcome:
        """Raises ModelError for a fault that leaves a choice."""
        done = [
            *header.rename_duplicate_nodes(model),
            *header.add_missing_imports(model, self.opset),
            *forms.fit_nodes_to_the_opset(model),
            *types.settle_types(model, self.promotion),
            *header.fit_ir_version(model),
        ]
        if not done:
            return Outcome(False)
        return Outcome(True, Repaired(), Section("repairs", "repaired", done, data={"done": done}))
