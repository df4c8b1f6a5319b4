"""Changes that the user asks for: to a model's inputs, outputs and shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.graph import constants, walk
from onnxkit.graph.select import NameList
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.passes.edit.cut import select_inputs, select_outputs
from onnxkit.passes.edit.input_shapes import Size, dimension_names, fix_shapes, fixed_already
from onnxkit.report import advice
from onnxkit.report.summary import Port
from onnxkit.verify.claims import Remapped


@dataclass(frozen=True)
class EditInterface(Pass):
    freeze_initializers: bool = False
    outputs: NameList = ()
    inputs: NameList = ()
    input_shapes: Mapping[str, Sequence[Size]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    name = "the edit of the inputs and outputs"

    def run(self, model: ir.Model, context: Context) -> Outcome:
        before, dims, warnings = _interface(model), dict(self.dims), []
        if self.freeze_initializers:
            constants.freeze_initializers(model)
        if self.outputs:
            unread = advice.unread_inputs(model)
            select_outputs(model, self.outputs)
            warnings += [text for text in advice.unread_inputs(model) if text not in unread and not self.inputs]
        if self.inputs:
            # The sizes of the new inputs follow from those of the old ones, whose names go with them.
            if early := {name: dims.pop(name) for name in dimension_names(model) if name in dims}:
                fix_shapes(model, {}, early)
            select_inputs(model, self.inputs)
        for name in fixed_already(model, dims, is_cut=bool(self.inputs)):
            del dims[name]
            if dimension_names(model):
                warnings.append(f"no input dimension is named {name!r}, so it is taken to be fixed already")
        if self.input_shapes or dims:
            fix_shapes(model, self.input_shapes, dims, context.conditions.distinct_dims)
        return Outcome(_interface(model) != before, Remapped(), warnings=warnings)


def _interface(model: ir.Model) -> object:
    return walk.op_counts(model), *([*map(Port.of, side)] for side in (model.graph.inputs, model.graph.outputs))
