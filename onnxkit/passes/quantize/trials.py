"""Builds the model for a assignment of schemes, and runs it as users will."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.graph import constants
from onnxkit.io.load import load
from onnxkit.io.write import SingleFile
from onnxkit.passes.frontier import Assignment
from onnxkit.passes.opset import convert_opset
from onnxkit.passes.quantize.error import output_error
from onnxkit.passes.quantize.layers import Layer, values_by_name
from onnxkit.passes.quantize.lowering import Context, Lowering
from onnxkit.passes.quantize.schemes import FLOAT, Scheme, opset_for
from onnxkit.passes.quantize.sketch import Sketch
from onnxkit.runtime.session import Feed, Outputs, RunError
from onnxkit.shapes.annotate import forget_shapes
from onnxkit.verify.difference import Difference, Tolerance, compare, worst
from onnxkit.verify.executable import Executable


@dataclass(frozen=True)
class Trial:
    assignment: Assignment
    model: ir.Model
    size: int
    errors: dict[str, float]
    """By feed."""
    differences: dict[str, Difference]
    """By output."""
    provider: str

    @property
    def error(self) -> float:
        return max(self.errors.values())


def at_opset(model: ir.Model, opset: int) -> ir.Model:
    """A copy whose opset is at least that."""
    copy = load(model)
    if copy.opset_imports.get("", 0) < opset:
        convert_opset(copy, opset)
    if copy.ir_version < 4:  # new weights would have to be inputs
        constants.freeze_initializers(copy)
    return copy


class Trials:
    def __init__(
        self, model: ir.Model, context: Context, runs: Mapping[str, tuple[Feed, Outputs]], provider: str | None
    ) -> None:
        """`runs` are feeds by name, with the float model's outputs."""
        self._model, self._context, self._runs, self._provider = model, context, runs, provider
        self._lowerings: dict[tuple[Layer, Scheme], Lowering] = {}

    def run(self, assignment: Assignment) -> Trial:
        model, errors = self._build(assignment), {}
        differences: dict[str, Difference] = {}
        with Executable(model).opened(self._provider, optimize=True) as session:
            for name, (feed, expected) in self._runs.items():
                try:
                    actual = session.run(feed)
                except RunError:  # the error changed a size or an index
                    errors[name] = math.inf
                    continue
                errors[name] = output_error(expected, actual)
                for output in expected:
                    found = compare(expected[output], actual[output], Tolerance())
                    differences[output] = worst([differences.get(output, found), found])
        return Trial(assignment, model, SingleFile(model).size, errors, differences, session.provider)

    def _build(self, assignment: Assignment) -> ir.Model:
        target = self._context.target
        model = at_opset(self._model, max((opset_for(*pair, target) for pair in assignment.items()), default=1))
        sketch, values = Sketch(model.graph), values_by_name(model)
        # In the order of their outputs, so that what two layers share stands before both.
        order = {name: index for index, name in enumerate(values)}
        for layer, scheme in sorted(assignment.items(), key=lambda pair: order[pair[0].output]):
            if scheme != FLOAT:
                lowering = self._lowerings.setdefault((layer, scheme), Lowering(layer, scheme, self._context))
                result = lowering.write(sketch, values[layer.input])
                if layer.addend is not None:
                    result = sketch.op("Add", result, values[layer.addend])
                sketch.replace(values[layer.output], result)
        # Declared shapes make onnxruntime fuse residuals into norms, with a kernel that is slower than the two ops.
        forget_shapes(model.graph)
        return model
