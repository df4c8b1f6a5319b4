"""`--bound`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Self

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.graph.names import Names
from onnxkit.io.copy import copy
from onnxkit.passes import Context, Outcome
from onnxkit.passes.bound.attempts import with_fewest_changes
from onnxkit.passes.bound.bounding import CONTEXT, Bounding, BoundRequest
from onnxkit.passes.edit.dynamic import Dynamic
from onnxkit.passes.edit.input_shapes import dimension_names, set_shapes
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.report.section import Section, Table
from onnxkit.shapes.bounds import Bounds
from onnxkit.verify.bounding import examine_bounded
from onnxkit.verify.claims import Bounded, Remapped
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import is_clear

_LARGEST_BOUND = 1 << 30
_PER_ROW, _CHUNK = ",per-row", ",chunk="


@dataclass(frozen=True, eq=False, init=False)
class Bound(ModelEdit):
    """Fixes a dynamic size at its largest, and adds an input for its true one. Several in a row are made together.

    `Bound("x", 1, 400)` takes an input and its axis, and `Bound("length", 400)` the name of a dimension.
    For a folder that generates, `Bound("context", 512)` makes the decoder static.
    """

    requests: tuple[BoundRequest, ...] = field(default=())
    name, form = "--bound", "INPUT:AXIS=MOST or DIM=MOST, such as x:1=400, and then perhaps ,per-row"
    least_opset = 13
    follows_new_outputs = True

    def __init__(self, name: str, *axis_and_most: int, per_row: bool = False, chunk: int | None = None) -> None:
        if len(axis_and_most) not in (1, 2) or not all(isinstance(number, Integral) for number in axis_and_most):
            raise OptionError("Bound takes an input, its axis and the largest size, or a dimension and that size")
        *axis, most = map(int, axis_and_most)
        for number in (most, 1 if chunk is None else chunk):
            if not isinstance(number, Integral) or not 1 <= int(number) <= _LARGEST_BOUND:
                raise OptionError(f"a bound is a whole number from 1 to {_LARGEST_BOUND}, not {number!r}")
        if chunk is not None and (axis or name != CONTEXT):
            raise OptionError(f"only the bound of the {CONTEXT} takes a chunk")
        object.__setattr__(self, "requests", (BoundRequest(name, next(iter(axis), None), most, per_row, chunk),))

    @classmethod
    def from_text(cls, text: str) -> Self:
        rest, _, chunk = text.partition(_CHUNK)
        place, most = rest.removesuffix(_PER_ROW).rsplit("=", 1)
        name, _, axis = place.rpartition(":")
        numbers = [int(axis)] if name and axis.lstrip("-").isdecimal() else []
        return cls(
            name if numbers else place,
            *numbers,
            int(most),
            per_row=rest.endswith(_PER_ROW),
            chunk=int(chunk) if rest != text else None,
        )

    def joined(self, later: ModelEdit) -> Bound | None:
        if not isinstance(later, Bound):
            return None
        both = Bound.__new__(Bound)
        object.__setattr__(both, "requests", (*self.requests, *later.requests))
        return both

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if (earlier := Bounds.of(model)) is not None:
            if all(request.is_among(earlier, model) for request in self.requests):
                return Outcome(False, Remapped())
            raise OptionError("the model is bounded already; give all its bounds in a row, on the original")
        original = copy(model)
        rows = self._free_rows(model)
        result, claim = self._by_masks(model, context) or with_fewest_changes(
            model, context, lambda trial: Bounding(trial, self.requests, context.conditions.distinct_dims).padded()
        )
        model.graph = result.graph
        model.functions.clear()
        model.functions.update(result.functions)
        if rows:
            set_shapes(model, {}, rows)
        claim.bounds.store(model)
        return Outcome(True, claim, _section(claim.bounds, original))

    def _free_rows(self, model: ir.Model) -> dict[str, int]:
        """Rows are told from other axes by their symbol, so a fixed batch gets one. Returns it with its size."""
        inputs = walk.required_inputs(model)
        named = (value for request in self.requests if request.per_row for value, _ in request.axes_in(model))
        count = next((value.shape[0] for value in named if value.shape), None)
        if not isinstance(count, int) or count <= 1:
            return {}
        label = Names(dimension_names(model)).unused("rows")
        first, *others = ((value.name or "", 0, label) for value in inputs if value.shape and value.shape[0] == count)
        Dynamic(*first, *others).apply(model)
        return {label: count}

    def _by_masks(self, model: ir.Model, context: Context) -> tuple[ir.Model, Bounded] | None:
        """The model with only its sizes fixed, if it has masks, and a test shows that those hide the padding."""
        trial = copy(model)
        if (claim := Bounding(trial, self.requests, context.conditions.distinct_dims).masked()) is None:
            return None
        conditions = replace(context.conditions, feeds=())
        return (
            (trial, claim)
            if is_clear(examine_bounded(Executable(model), Executable(trial), claim, conditions))
            else None
        )


def _section(bounds: Bounds, original: ir.Model) -> Section:
    lines = []
    for size in bounds.sizes:
        places = ", ".join(f"{name}:{axis}" for name, axes in size.axes.items() for axis in axes)
        if size.mask is None:
            source = f"the new input {size.name!r} holds the true size{' of each row' if size.per_row else ''}"
        else:
            source = f"the model's own {size.mask!r} hides the padding, and {size.name} is the true size"
        lines.append(f"padded to {size.most}: {places}; {source}")
    rows: Sequence[list[str]] = [
        [value.name or "", f"[{', '.join(formula or 'all' for formula in bounds.outputs[value.name or ''])}]"]
        for value in original.graph.outputs
        if value.name in bounds.outputs
    ]
    tables = [Table(["output", "valid size"], rows)] if rows else []
    return Section("bounds", "bounded", lines, tables, data=bounds.to_dict())
