"""Frees sizes that an export has fixed."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, marks, walk
from onnxkit.graph.erase import sweep
from onnxkit.graph.names import Names
from onnxkit.graph.select import select
from onnxkit.passes.edit.dynamic.batch import FreeBatch
from onnxkit.passes.edit.dynamic.lengths import FreeLengths
from onnxkit.passes.edit.input_shapes import Size, changed_sizes, dimension_names
from onnxkit.passes.edit.protocol import ModelEdit, pair, pairs
from onnxkit.rewrite import Rewriter
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes.annotate import describe, relabel
from onnxkit.shapes.facts import PLACEHOLDERS, Facts
from onnxkit.verify.claims import Remapped, Resized

_LENGTH_WORDS = re.compile("seq|len|time|frame|step|token|sample|height|width", re.IGNORECASE)
Axes = Mapping[tuple[ir.Value, int], str]
"""The name for each axis of an input."""


@dataclass(frozen=True, eq=False, init=False)
class Dynamic(ModelEdit):
    """Names an axis of an input, for which a glob may stand. Several in a row are freed together."""

    axes: tuple[tuple[str, int, str], ...] = field(default=())
    name, form = "--dynamic", "NAME:AXIS=DIM, such as images:0=batch"

    def __init__(self, input: str, axis: int, dim: str, *further: tuple[str, int, str]) -> None:
        object.__setattr__(self, "axes", ((input, axis, dim), *further))
        for _, _, label in self.axes:
            if not isinstance(label, str) or label in PLACEHOLDERS or label.isdecimal():
                raise OptionError(f"{self.name} needs a name for the size, not {label!r}; --input-shape sets a number")

    @classmethod
    def from_text(cls, text: str) -> Self:
        name, rest = pair(text, ":")
        first, *further = ((name, int(axis), label) for axis, label in pairs(rest))
        return cls(*first, *further)

    def joined(self, later: ModelEdit) -> ModelEdit | None:
        return Dynamic(*self.axes[0], *self.axes[1:], *later.axes) if isinstance(later, Dynamic) else None

    def apply(self, model: ir.Model) -> Remapped | Resized | None:
        inputs, axes = {value.name or "": value for value in walk.required_inputs(model)}, {}
        for pattern, axis, label in self.axes:
            for value in (inputs[name] for name in select("input", pattern, inputs)):
                if type(value.type) is not ir.TensorType or not -len(value.shape or ()) <= axis < len(
                    value.shape or ()
                ):
                    raise OptionError(f"input {value.name!r} has the shape {value.shape}, so it has no axis {axis}")
                axes[value, axis % len(value.shape or ())] = label
        loose = {key: label for key, label in axes.items() if _fixed_size(*key) is None}
        is_renamed = any(str((value.shape or ())[axis]) != label for (value, axis), label in loose.items())
        gone = {str((value.shape or ())[axis]): label for (value, axis), label in loose.items()}
        _name(loose)
        relabel(model, {old: new for old, new in gone.items() if old not in (*dimension_names(model), *PLACEHOLDERS)})
        if not (fixed := {key: label for key, label in axes.items() if key not in loose}):
            return Remapped() if is_renamed else None
        return free(model, fixed, _batches(fixed))


def free_changed_sizes(model: ir.Model, shapes: Mapping[str, Sequence[Size]]) -> Resized | None:
    """Those that these shapes give another number get a name, until they are fixed again."""
    if not (changes := changed_sizes(model, shapes)):
        return None
    moves = {(value, axis): (_fixed_size(value, axis), new) for (value, axis), new in changes.items()}
    leading = {move for (value, axis), move in moves.items() if not axis and len(value.shape or ()) > 1}
    names, labels = Names(dimension_names(model)), {}
    for move in dict.fromkeys(moves.values()):
        labels[move] = move[1] if isinstance(move[1], str) else names.fresh("batch" if move in leading else "length")
    wanted = {label: move[1] for move, label in labels.items() if isinstance(move[1], int)}
    axes = {key: labels[move] for key, move in moves.items()}
    named = _batches({key: label for key, label in axes.items() if label not in wanted})
    return free(model, axes, [*named, *(labels[move] for move in leading if labels[move] in wanted)], wanted)


def _batches(axes: Axes) -> list[str]:
    """By their names, or by coming first."""
    leading = {label for (_, axis), label in axes.items() if not axis and not _LENGTH_WORDS.search(label)}
    return [label for label in dict.fromkeys(axes.values()) if label in leading or "batch" in label.lower()]


def free(model: ir.Model, axes: Axes, batches: Sequence[str], wanted: Mapping[str, int] = {}) -> Resized:
    old_sizes: dict[str, int] = {}
    for (value, axis), label in axes.items():
        if old_sizes.setdefault(label, size := _fixed_size(value, axis) or 0) != size or not size:
            raise OptionError(f"axis {axis} of {value.name!r} has the size {size}, so it cannot become {label!r}")
    inputs = [(value, label) for (value, _), label in axes.items() if label in batches]
    batches = [label for label in batches if all(inputs.count(it) == 1 for it in inputs if it[1] == label)]
    if model.ir_version < 4:
        constants.freeze_initializers(model)
    inline_all(model)
    graph, results = model.graph, {}
    sweep(graph, marks.pinned(graph))
    lengths = {label: size for label, size in old_sizes.items() if label not in batches}
    for labels in (*([label] for label in batches), *[list(lengths)] * bool(lengths)):
        old = _inferred(graph)
        _name({key: label for key, label in axes.items() if label in labels})
        _forget_numbers(graph)
        with Rewriter(model) as rewriter:
            if labels[0] in batches:
                results[labels[0]] = FreeBatch(rewriter, old, labels[0], old_sizes[labels[0]]).run()
            else:
                FreeLengths(rewriter, old, lengths, wanted).visit(graph)
            declared = [it for node in graph for it in node.outputs if it.shape is not None]
            describe(rewriter.facts(), declared, keep_names=True)
        sweep(graph, marks.pinned(graph))
    return Resized(old_sizes, results, wanted)


def _inferred(graph: ir.Graph) -> Facts:
    facts = Facts(graph)
    for value in (value for body in walk.graphs(graph) for value in walk.own_values(body)):
        facts[value]
    return facts


def _fixed_size(value: ir.Value, axis: int) -> int | None:
    return size if isinstance(size := (value.shape or ())[axis], int) and size >= 0 else None


def _name(axes: Axes) -> None:
    for (value, axis), label in axes.items():
        value.shape = ir.Shape([label if at == axis else size for at, size in enumerate(value.shape or ())])


def _forget_numbers(root: ir.Graph) -> None:
    carried = (value for body in walk.graphs(root) if body is not root for value in body.inputs)
    computed = (value for node in walk.nodes(root) if node.op_type != "Constant" for value in node.outputs)
    for value in (value for value in (*carried, *computed) if value.shape is not None):
        value.shape = ir.Shape([None if isinstance(size, int) else size for size in value.shape or ()])
