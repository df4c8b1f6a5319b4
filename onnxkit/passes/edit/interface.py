"""Cuts a graph and sets its sizes. On `slim`, these edits happen together and in a fixed order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from warnings import warn

import onnx_ir as ir

from onnxkit.graph import constants, walk
from onnxkit.graph.select import NameList
from onnxkit.io.load import PathLike
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.passes.edit.dynamic import free_changed_sizes
from onnxkit.passes.edit.dynamic.exports import Like, Sources
from onnxkit.passes.edit.input_shapes import Size, changed_sizes, dimension_names, fixed_already, set_shapes
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.passes.opset import ConvertOpset
from onnxkit.report import advice
from onnxkit.report.summary import Port
from onnxkit.rewrite.cut import select_inputs, select_outputs
from onnxkit.verify.claims import Remapped


def fix_shapes(
    model: ir.Model,
    shapes: Mapping[str, Sequence[Size]],
    sizes: Mapping[str, int],
    distinct_dims: bool = False,
    *,
    like: Sources = (),
) -> None:
    """Set whole input shapes, and named dimensions wherever they occur. The outputs' shapes follow.

    A number that a shape gives to a named dimension also fixes the other inputs that use the name. A size that was
    fixed at another number is freed first, with a Python warning for each number whose meaning has to be guessed.
    `like` is the same module exported at another size, which settles them.
    """
    claim = free_changed_sizes(model, shapes, Like.of(like))
    if claim:
        for guess in claim.guesses:
            warn(guess, stacklevel=2)
    set_shapes(model, shapes, sizes, distinct_dims)


@dataclass(frozen=True, eq=False)
class Interface(ModelEdit):
    """The edits of inputs, outputs and sizes, which `slim` makes together."""

    freeze_initializers: bool = False
    outputs: NameList = ()
    inputs: NameList = ()
    input_shapes: Mapping[str, Sequence[Size]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    like: Like = field(default=Like(), repr=False)
    name = "the edit of the inputs and outputs"

    @property
    def is_blank(self) -> bool:
        return not self._given

    @property
    def _given(self) -> set[str]:
        return {name for name, value in vars(self).items() if value and name != "like"}

    @property
    def files(self) -> Sequence[PathLike]:
        return self.like.files

    @property
    def without_shapes(self) -> Interface:
        return Interface(self.freeze_initializers, self.outputs, self.inputs, {}, self.dims)

    def passes(self) -> Sequence[Pass]:
        """Shapes that change a fixed size wait until that is freed."""
        like = replace(self.like, earlier=[*self.like.earlier, self.without_shapes])
        later = [_FreeChangedSizes(self.input_shapes, like), Interface(input_shapes=self.input_shapes)]
        return [self, *later] if self.input_shapes else [self]

    def joined(self, later: ModelEdit) -> ModelEdit | None:
        """A flag that is repeated adds to its list, and sizes are set together."""
        if not isinstance(later, Interface):
            return None
        given = self._given | later._given
        if given not in ({"outputs"}, {"inputs"}) and not given <= {"input_shapes", "dims"}:
            return None
        shapes = {**self.input_shapes, **later.input_shapes}
        dims = {**self.dims, **later.dims}
        outputs, inputs = (*self.outputs, *later.outputs), (*self.inputs, *later.inputs)
        return Interface(False, outputs, inputs, shapes, dims, self.like.adding(later.like.sources))

    def run(self, model: ir.Model, context: Context) -> Outcome:
        before = _interface(model)
        dims = dict(self.dims)
        warnings = []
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
    """All that an `Interface` edit may change, for telling whether it has."""
    inputs = [Port.of(value) for value in model.graph.inputs]
    outputs = [Port.of(value) for value in model.graph.outputs]
    return walk.op_counts(model), inputs, outputs


@dataclass(frozen=True, eq=False)
class _FreeChangedSizes(ModelEdit):
    shapes: Mapping[str, Sequence[Size]]
    like: Like
    name = "--input-shape"

    def run(self, model: ir.Model, context: Context) -> Outcome:
        claim = free_changed_sizes(model, self.shapes, self.like, context)
        return Outcome(claim is not None, claim or Remapped())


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
    """Sets whole shapes of inputs. `like` is an export at another size, or a list of them, for sizes to free first."""

    def __init__(self, shapes: Mapping[str, Sequence[Size]], *, like: Sources = ()) -> None:
        super().__init__(input_shapes=shapes, like=Like.of(like))


class Dims(Interface):
    """Fixes named dimensions in every input."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        super().__init__(dims=sizes)


class FreezeInitializers(Interface):
    """Makes constants of the inputs that have a stored default."""

    def __init__(self) -> None:
        super().__init__(freeze_initializers=True)


@dataclass(frozen=True, eq=False)
class Opset(ModelEdit):
    """Converts the model to another opset."""

    version: int
    name = "--opset"

    def passes(self) -> Sequence[Pass]:
        return [ConvertOpset(self.version)]
