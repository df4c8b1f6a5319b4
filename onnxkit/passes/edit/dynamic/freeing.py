"""Frees the batches of a model one by one, and then its other sizes together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, marks, walk
from onnxkit.graph.erase import sweep
from onnxkit.io.copy import copy
from onnxkit.passes.edit.dynamic.batch import FreeBatch
from onnxkit.passes.edit.dynamic.exports import Axes, OtherExport
from onnxkit.passes.edit.dynamic.twins import Twins
from onnxkit.rewrite import Rewriter
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes.annotate import describe
from onnxkit.shapes.facts import Facts
from onnxkit.verify.claims import Resized


def free(
    model: ir.Model,
    axes: Axes,
    batches: Sequence[str],
    wanted: Mapping[str, int] = {},
    exports: Sequence[OtherExport] = (),
) -> Resized:
    """Free these axes in place. `wanted` has the sizes that some will be fixed at again."""
    old_sizes: dict[str, int] = {}
    for (value, axis), label in axes.items():
        size = fixed_size(value, axis) or 0
        if not size or old_sizes.setdefault(label, size) != size:
            raise OptionError(f"axis {axis} of {value.name!r} has the size {size}, so it cannot become {label!r}")
    # A size that one input has twice, as a square mask does, is no batch.
    counts = Counter((value, label) for (value, _), label in axes.items())
    repeated = {label for (_, label), count in counts.items() if count > 1}
    batches = [label for label in batches if label not in repeated]
    originals = [(export.name, copy(export.model)) for export in exports]
    results: dict[str, dict[str, int]] = {}
    guesses: list[str] = []
    _prepare(model)
    for label in batches:
        is_called_batch = "batch" in label.lower() and label not in wanted
        is_shown = any(export.sizes[label] != old_sizes[label] for export in exports)
        results[label], doubts = _free_batch(model, axes, label, is_called_batch, is_shown)
        guesses += doubts
    lengths = {label: size for label, size in old_sizes.items() if label not in batches}
    for export in exports:
        if not lengths:
            export.require_weights_of(model)
            continue
        _prepare(export.model)
        for label in batches:  # so that the two graphs stay alike
            _free_batch(export.model, export.axes_like(axes), label, is_called_batch=True, is_shown=True)
    if lengths:
        guesses += _free_lengths(model, axes, lengths, wanted, exports)
    return Resized(old_sizes, results, wanted, guesses, originals)


def _prepare(model: ir.Model) -> None:
    if model.ir_version < 4:
        constants.freeze_initializers(model)
    inline_all(model)
    _sweep(model)


def _free_batch(
    model: ir.Model, axes: Axes, label: str, is_called_batch: bool, is_shown: bool
) -> tuple[dict[str, int], list[str]]:
    """Free one batch. Returns its axis in each output that has one, and the first thing that was guessed."""
    own = {key: name for key, name in axes.items() if name == label}
    size = fixed_size(*next(iter(own))) or 0
    old = _loosened(model, own)
    with Rewriter(model) as rewriter:
        walker = FreeBatch(rewriter, old, label, size, is_called_batch, is_shown)
        results = walker.run()
        _describe(rewriter)
    _sweep(model)
    return results, walker.guesses[:1]


def _free_lengths(
    model: ir.Model, axes: Axes, sizes: Mapping[str, int], wanted: Mapping[str, int], exports: Sequence[OtherExport]
) -> list[str]:
    """Free the sizes that are no batch. Returns what was guessed."""
    from onnxkit.passes.edit.dynamic.lengths import FreeLengths  # every command imports the edits, and few need this

    others = [Twins(model, export, _inferred(export.model.graph)) for export in exports]
    old = _loosened(model, {key: label for key, label in axes.items() if label in sizes})
    with Rewriter(model) as rewriter:
        walker = FreeLengths(rewriter, old, sizes, wanted, others)
        walker.visit(model.graph)
        walker.mend_outputs()
        _describe(rewriter)
    _sweep(model)
    return walker.doubts.guesses()


def fixed_size(value: ir.Value, axis: int) -> int | None:
    return size if isinstance(size := (value.shape or ())[axis], int) and size >= 0 else None


def name_axes(axes: Axes) -> None:
    for (value, axis), label in axes.items():
        value.shape = ir.Shape([label if other == axis else size for other, size in enumerate(value.shape or ())])


def _loosened(model: ir.Model, axes: Axes) -> Facts:
    """Name these axes, and drop the numbers that are stored for what follows. Returns all that held before."""
    root = model.graph
    old = _inferred(model.graph)
    name_axes(axes)
    carried = (value for body in walk.graphs(root) if body is not root for value in body.inputs)
    computed = (value for node in walk.nodes(root) if node.op_type != "Constant" for value in node.outputs)
    for value in (*carried, *computed):
        if value.shape is not None:
            value.shape = ir.Shape([None if isinstance(size, int) else size for size in value.shape or ()])
    return old


def _inferred(graph: ir.Graph) -> Facts:
    facts = Facts(graph)
    for value in walk.all_values(graph):
        facts[value]
    return facts


def _describe(rewriter: Rewriter) -> None:
    declared = [value for node in rewriter.model.graph for value in node.outputs if value.shape is not None]
    describe(rewriter.facts(), declared, keep_names=True)


def _sweep(model: ir.Model) -> None:
    sweep(model.graph, marks.pinned(model.graph))
