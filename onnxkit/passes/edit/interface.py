"""Cuts a graph and sets its sizes. On `slim`, these edits happen together and in a fixed order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.graph import constants, walk
from onnxkit.graph.select import NameList
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.passes.edit.dynamic import free_changed_sizes
from onnxkit.passes.edit.input_shapes import Size, changed_sizes, dimension_names, fixed_already, set_shapes
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.passes.opset import ConvertOpset
from onnxkit.report import advice
from onnxkit.report.summary import Port
from onnxkit.rewrite.cut import select_inputs, select_outputs
from onnxkit.verify.claims import Remapped, Resized


def fix_shapes(
    model: ir.Model, shapes: Mapping[str, Sequence[Size]], sizes: Mapping[str, int], distinct_dims: bool = False
) -> None:
    """Set whole input shapes, and named dimensions wherever they occur. The outputs' shapes follow.

    A number that a shape gives to a named dimension also fixes the other inputs that use the name. A size that was
    fixed at another number is freed first.
    """
    free_changed_sizes(model, shapes)
    set_shapes(model, shapes, sizes, distinct_dims)


@dataclass(frozen=True, eq=False)
class Interface(ModelEdit):
    freeze_initializers: bool = False
    outputs: NameList = ()
    inputs: NameList = ()
    input_shapes: Mapping[str, Sequence[Size]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    name = "the edit of the inputs and outputs"

    @property
    def is_blank(self) -> bool:
        return not any(vars(self).values())

    def passes(self) -> Sequence[Pass]:
        """Shapes that change a fixed size wait until that is freed."""
        later = [_FreeChangedSizes(self.input_shapes), Interface(input_shapes=self.input_shapes)]
        return [self, *later] if self.input_shapes else [self]

    def joined(self, later: ModelEdit) -> ModelEdit | None:
        """A flag that is repeated adds to its list, and sizes are set together."""
        if not isinstance(later, Interface):
            return None
        given = {name for it in (self, later) for name, value in vars(it).items() if value}
        if given not in ({"outputs"}, {"inputs"}) and not given <= {"input_shapes", "dims"}:
            return None
        shapes, dims = {**self.input_shapes, **later.input_shapes}, {**self.dims, **later.dims}
        return Interface(False, (*self.outputs, *later.outputs), (*self.inputs, *later.inputs), shapes, dims)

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
                set_shapes(model, {}, early)
            select_inputs(model, self.inputs)
        for name in fixed_already(model, dims, is_cut=bool(self.inputs)):
            del dims[name]
            if dimension_names(model):
                warnings.append(f"no input dimension is named {name!r}, so it is taken to be fixed already")
        shapes = {} if changed_sizes(model, self.input_shapes) else self.input_shapes
        if shapes or dims:
            set_shapes(model, shapes, dims, context.conditions.distinct_dims)
        return Outcome(_interface(model) != before, self._claim(model), warnings=warnings)

    def _claim(self, model: ir.Model) -> Remapped:
        fed = [value.name or "" for value in model.graph.inputs] if self.inputs else []
        returned = [value.name or "" for value in model.graph.outputs] if self.outputs else None
        return Remapped(dict(zip(fed, fed, strict=True)), outputs=returned, dims=self.dims)


def _interface(model: ir.Model) -> object:
    return walk.op_counts(model), *([*map(Port.of, side)] for side in (model.graph.inputs, model.graph.outputs))


@dataclass(frozen=True, eq=False)
class _FreeChangedSizes(ModelEdit):
    shapes: Mapping[str, Sequence[Size]]
    name = "--input-shape"

    def apply(self, model: ir.Model) -> Remapped | Resized | None:
        return free_changed_sizes(model, self.shapes)


def _listed(names: NameList) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


class Outputs(Interface):
    """These tensors become the outputs."""

    def __init__(self, names: NameList) -> None:
        super().__init__(outputs=_listed(names))


class Inputs(Interface):
    """The graph starts at these tensors."""

    def __init__(self, names: NameList) -> None:
        super().__init__(inputs=_listed(names))


class InputShapes(Interface):
    def __init__(self, shapes: Mapping[str, Sequence[Size]]) -> None:
        super().__init__(input_shapes=shapes)


class Dims(Interface):
    def __init__(self, sizes: Mapping[str, int]) -> None:
        super().__init__(dims=sizes)


class FreezeInitializers(Interface):
    def __init__(self) -> None:
        super().__init__(freeze_initializers=True)


@dataclass(frozen=True, eq=False)
class Opset(ModelEdit):
    version: int
    name = "--opset"

    def passes(self) -> Sequence[Pass]:
        return [ConvertOpset(self.version)]
