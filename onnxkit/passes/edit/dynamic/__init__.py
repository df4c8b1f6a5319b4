"""Frees sizes that an export has fixed."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.graph.names import Names
from onnxkit.graph.select import select
from onnxkit.io.load import PathLike
from onnxkit.pairs import pair, pairs
from onnxkit.passes import Context, Outcome
from onnxkit.passes.edit.dynamic.declared import held_sizes
from onnxkit.passes.edit.dynamic.exports import Axes, Like, Sources, exports_of, usable
from onnxkit.passes.edit.dynamic.freeing import fixed_size, free, name_axes
from onnxkit.passes.edit.input_shapes import Size, changed_sizes, dimension_names
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.shapes.annotate import relabel
from onnxkit.shapes.facts import PLACEHOLDERS
from onnxkit.verify.claims import Remapped, Resized

_LENGTH_WORDS = re.compile("seq|len|time|frame|step|token|sample|height|width", re.IGNORECASE)


@dataclass(frozen=True, eq=False, init=False)
class Dynamic(ModelEdit):
    """Names an axis of an input, for which a glob may stand. Several in a row are freed together.

    `like` is an export of the same module at another size, or a list of them.
    """

    axes: tuple[tuple[str, int, str], ...] = field(default=())
    like: Like = field(default=Like(), repr=False)
    name, form = "--dynamic", "NAME:AXIS=DIM, such as images:0=batch"

    def __init__(
        self, input: str, axis: int, dim: str, *further: tuple[str, int, str], like: Sources | Like = ()
    ) -> None:
        object.__setattr__(self, "axes", ((input, axis, dim), *further))
        object.__setattr__(self, "like", Like.of(like))
        for _, _, label in self.axes:
            if not isinstance(label, str) or label in PLACEHOLDERS or label.isdecimal():
                raise OptionError(f"{self.name} needs a name for the size, not {label!r}; --input-shape sets a number")

    @classmethod
    def from_text(cls, text: str) -> Self:
        name, rest = pair(text, ":")
        first, *further = ((name, int(axis), label) for axis, label in pairs(rest))
        return cls(*first, *further)

    @property
    def files(self) -> Sequence[PathLike]:
        return self.like.files

    def joined(self, later: ModelEdit) -> ModelEdit | None:
        if not isinstance(later, Dynamic):
            return None
        return Dynamic(*self.axes[0], *self.axes[1:], *later.axes, like=self.like.adding(later.like.sources))

    def run(self, model: ir.Model, context: Context) -> Outcome:
        claim = self.apply(model, context)
        return Outcome(claim is not None, claim or Remapped())

    def apply(self, model: ir.Model, context: Context | None = None) -> Remapped | Resized | None:
        axes = self._axes_of(model)
        loose = _declared_free(axes)
        is_renamed = any(str((value.shape or ())[axis]) != label for (value, axis), label in loose.items())
        fixed = {key: label for key, label in axes.items() if key not in loose}
        fixed |= _take_over(model, loose)
        if not fixed:
            if self.like.sources and self.like.is_last:
                raise OptionError("--like needs two exports at fixed sizes, and the model declares these sizes free")
            return Remapped() if is_renamed else None
        exports = exports_of(model, self.like, context)
        for export in exports:
            _take_over(export.model, _declared_free(export.axes_like(axes)))
        return free(model, fixed, _batches(fixed), exports=usable(exports, self.like, model, fixed))

    def _axes_of(self, model: ir.Model) -> Axes:
        inputs = {value.name or "": value for value in walk.required_inputs(model)}
        axes: dict[tuple[ir.Value, int], str] = {}
        for pattern, axis, label in self.axes:
            for name in select("input", pattern, inputs):
                value = inputs[name]
                rank = len(value.shape or ())
                if type(value.type) is not ir.TensorType or not -rank <= axis < rank:
                    raise OptionError(f"input {name!r} has the shape {value.shape}, so it has no axis {axis}")
                axes[value, axis % rank] = label
        return axes


def _declared_free(axes: Axes) -> Axes:
    return {(value, axis): label for (value, axis), label in axes.items() if fixed_size(value, axis) is None}


def _take_over(model: ir.Model, loose: Axes) -> dict[tuple[ir.Value, int], str]:
    """Name these axes, which are declared free. Those that the graph holds at one number get it, and are returned."""
    if not loose:
        return {}
    gone = {str((value.shape or ())[axis]): label for (value, axis), label in loose.items()}
    name_axes(loose)
    relabel(model, {old: new for old, new in gone.items() if old not in (*dimension_names(model), *PLACEHOLDERS)})
    held = held_sizes(model, loose.values(), _batches(loose))
    axes: dict[tuple[ir.Value, int], str] = {}
    for value in walk.required_inputs(model):
        named = {(value, axis): str(size) for axis, size in enumerate(value.shape or ()) if str(size) in held}
        if named:
            value.shape = ir.Shape([held.get(str(size), size) for size in value.shape or ()])
        axes |= named
    return axes


def free_changed_sizes(
    model: ir.Model, shapes: Mapping[str, Sequence[Size]], like: Like | None = None, context: Context | None = None
) -> Resized | None:
    """Free the fixed sizes that these shapes give another number. They keep a name until they are fixed again."""
    changes = changed_sizes(model, shapes)
    if not changes:
        return None
    like = like or Like()
    exports = exports_of(model, like, context)
    elsewhere = [{value.name: value.shape or () for value in export.model.graph.inputs} for export in exports]
    # A size that only the exports change is freed too, and then fixed as it was.
    for value in walk.required_inputs(model):
        for axis, size in enumerate(value.shape or ()):
            if (
                value.name in shapes
                and isinstance(size, int)
                and any(other[value.name][axis] != size for other in elsewhere)
            ):
                changes.setdefault((value, axis), size)
    moves = _moves(changes, elsewhere)
    leading = {move for (value, axis), move in moves.items() if axis == 0 and len(value.shape or ()) > 1}
    names = Names(dimension_names(model))
    labels: dict[_Move, str] = {}
    for move in dict.fromkeys(moves.values()):
        labels[move] = move.new if isinstance(move.new, str) else names.fresh("batch" if move in leading else "length")
    wanted = {label: move.new for move, label in labels.items() if isinstance(move.new, int)}
    axes = {key: labels[move] for key, move in moves.items()}
    batches = _batches({key: label for key, label in axes.items() if label not in wanted})
    batches += [label for move, label in labels.items() if move in leading and label in wanted]
    return free(model, axes, batches, wanted, usable(exports, like, model, axes))


def _moves(
    changes: Mapping[tuple[ir.Value, int], int | str], elsewhere: Sequence[Mapping[str | None, ir.Shape | tuple[()]]]
) -> dict[tuple[ir.Value, int], _Move]:
    """How each axis changes. Axes that change alike are taken for one size, if they are in different inputs."""
    moves: dict[tuple[ir.Value, int], _Move] = {}
    for (value, axis), new in changes.items():
        move = _Move(fixed_size(value, axis), new, tuple(str(shapes[value.name][axis]) for shapes in elsewhere))
        in_same_input = [moves.get((value, other)) for other in range(len(value.shape or ()))]
        while isinstance(new, int) and move in in_same_input:
            move = move._replace(turn=move.turn + 1)
        moves[value, axis] = move
    return moves


class _Move(NamedTuple):
    old: int | None
    new: int | str
    elsewhere: tuple[str, ...]
    """The size in each further export."""
    turn: int = 0
    """Tells apart the axes of one input."""


def _batches(axes: Axes) -> list[str]:
    """The labels that stand for a batch, because they say so or name a first axis."""
    leading = {label for (_, axis), label in axes.items() if not axis and not _LENGTH_WORDS.search(label)}
    return [label for label in dict.fromkeys(axes.values()) if label in leading or "batch" in label.lower()]
