"""Holds a model whose fixed sizes were freed to its claim."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.data.feeds import FeedSpec, UnboundFeed
from onnxkit.engines.session import Feed, Outputs, ResourceError, RunError, Runtime, shapes_in, spell_feed
from onnxkit.io.copy import copy
from onnxkit.metrics.layout import Layouts
from onnxkit.verify import evidence
from onnxkit.verify.checks import examine
from onnxkit.verify.claims import Resized
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.coverage import Coverage
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.findings import Fault, Finding, Gap, Unreached, has_fault, is_clear, reworded, without
from onnxkit.verify.reference import Reference, VerificationOptions
from onnxkit.verify.remapping import as_one_edit
from onnxkit.verify.workload import Single, Workload

_ROWS = 3
_ROWS_FOR_LABELS = 17
"""For a model with an output that did not respond to the feeds, as a label may well not to two."""

Axes = Mapping[str, int]
"""The axis that a dimension takes in each input or output that has it."""


def examine_resized(
    before: Executable, after: Executable, claim: Resized, conditions: VerificationOptions
) -> list[Finding]:
    """Run the result at the old sizes, against each further export, row by row, and at another length."""
    axes = {label: _axes_named(after.model, label) for label in claim.old_sizes}
    before = _at_old_sizes(before, axes, claim.old_sizes)
    specs = conditions.feeds
    if any(isinstance(spec, UnboundFeed) for spec in specs):
        specs = conditions.suiting(after.model).feeds
    for label in claim.batches:
        specs = [_with_rows(spec, axes[label], list(range(claim.old_sizes[label]))) for spec in specs]
    reference = Reference.of(before, replace(conditions, feeds=specs).suiting(before.model))

    findings = _against(reference, after)
    if not is_clear(findings):
        return reworded(findings, after="; that is at the old size") if has_fault(findings) else findings
    for name, export in claim.exports:
        findings = _against(Reference.of(Executable(export), conditions.suiting(export)), after)
        if not is_clear(findings):
            return reworded(findings, after=f"; that is against --like {name}")

    maker = FeedMaker(after.model, conditions.distinct_dims)
    constant_outputs = reference.silent_outputs
    for label, output_axes in claim.batches.items():
        rows = _RowByRow(reference, axes[label], output_axes, claim.old_sizes[label])
        try:
            by_row = rows.reference_for(after, maker, uses_all_feeds=bool(reference.entered or specs))
        except RunError as error:
            return [Gap(f"the original does not run on made-up rows: {error}")]
        findings = _against(by_row, after)
        if not is_clear(findings):
            return findings
        still_constant = evidence.constant(before.model, before.model.graph.outputs, by_row.feeds, by_row.expected)
        constant_outputs = [name for name in constant_outputs if name in still_constant]

    if (finding := _check_lengths(maker, after, claim, conditions)) is not None:
        return [finding]
    branches = [str(branch) for branch in reference.branches_not_run]
    gap = Coverage(branches_not_run=branches, silent_outputs=constant_outputs).gap()
    return as_one_edit([Gap(f"{gap}; --feed gives real data")] if gap else [])


def _against(reference: Reference, after: Executable) -> list[Finding]:
    """What the feeds did not reach is judged once, after the batches, which may reach more."""
    return without(Unreached, examine(Comparison(reference, Single(after))))


def _axes_named(model: ir.Model, label: str) -> Axes:
    axes = {}
    for value in model.graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if str(size) == label:
                axes[value.name or ""] = axis
    return axes


def _at_old_sizes(before: Executable, axes: Mapping[str, Axes], sizes: Mapping[str, int]) -> Executable:
    """An original may declare a size free that only one number suits. It is then fed that number."""
    old = {(name, axis): sizes[label] for label, places in axes.items() for name, axis in places.items()}

    def narrowed(value: ir.Value) -> ir.Shape | None:
        if not value.shape:
            return value.shape
        return ir.Shape([old.get((value.name or "", axis), size) for axis, size in enumerate(value.shape)])

    if all(narrowed(value) == value.shape for value in before.model.graph.inputs):
        return before
    model = copy(before.model)
    for value in model.graph.inputs:
        value.shape = narrowed(value)
    return Executable(model)


def _with_rows(spec: FeedSpec, axes: Axes, rows: list[int]) -> Feed:
    """The feed with only these rows, which wrap around."""
    taken = dict(spec)
    for name, axis in axes.items():
        given = spec.get(name)
        if isinstance(given, tuple):
            taken[name] = (*given[:axis], len(rows), *given[axis + 1 :])
        elif given is not None and np.ndim(given) > axis and np.shape(given)[axis]:
            taken[name] = np.take(given, rows, axis, mode="wrap")
    return taken


class _RowByRow(Workload):
    """The original on each row of a batch alone. One that was fixed at several rows gets copies of that row."""

    differs = "the rows of output {!r} differ"
    outputs_name = "the original's on each row alone"

    def __init__(self, at_old_size: Reference, inputs: Axes, outputs: Axes, old_size: int) -> None:
        super().__init__(at_old_size.workload.models)
        self._at_old_size, self._inputs, self._outputs, self._old_size = at_old_size, inputs, outputs, old_size
        if at_old_size.silent_outputs:
            self._rows = _ROWS_FOR_LABELS
        else:
            self._rows = _ROWS + 1 if old_size == _ROWS else _ROWS

    def reference_for(self, after: Executable, maker: FeedMaker, uses_all_feeds: bool) -> Reference:
        """Batches that start with the feeds at the old size, with the right outputs. Raises RunError."""
        feeds = self._at_old_size.feeds
        if not uses_all_feeds and len(feeds) > 2:
            feeds = [feeds[0], feeds[-1]]
        batches = [self._batch(maker, feed, index) for index, feed in enumerate(feeds)]
        expected = self.run(batches, self._at_old_size.runtime)
        reference = Reference(self._at_old_size.conditions, self, list(zip(batches, expected, strict=True)))
        reference.layouts = Layouts(after.model, batches)
        return reference

    def each_run(self, cases: Sequence[Feed], runtime: Runtime, optimize: bool = False) -> Iterator[Outputs]:
        (original,) = self.models.values()
        with original.opened(runtime, optimize) as session:
            for batch in cases:
                feeds = (_with_rows(batch, self._inputs, [row] * self._old_size) for row in range(self._rows))
                runs = [session.run(feed) for feed in feeds]
                joined = {name: self._joined([run[name] for run in runs], axis) for name, axis in self._outputs.items()}
                yield runs[0] | joined

    def _batch(self, maker: FeedMaker, feed: Feed, index: int) -> Feed:
        """A batch whose first row is the feed's, and whose others are made up."""
        old_shapes = {name: feed[name].shape for name in self._inputs if name in feed}
        shapes = _with_rows(old_shapes, self._inputs, list(range(self._rows)))
        batch = dict(next(maker.candidates(index + 1, {**feed, **shapes})))
        for name in shapes:
            axis = self._inputs[name]
            first, others = np.take(feed[name], [0], axis), np.take(batch[name], range(1, self._rows), axis)
            batch[name] = np.concatenate([first, others], axis)
        return batch

    def _joined(self, results: list[Any], axis: int) -> Any:
        """The first copy in each run's result. A sequence, such as ZipMap's, has a member for each row."""
        if isinstance(results[0], list):
            return [member for result in results for member in result[: len(result) // self._old_size]]
        return np.concatenate([np.split(result, self._old_size, axis)[0] for result in results], axis)


def _check_lengths(
    maker: FeedMaker, after: Executable, claim: Resized, conditions: VerificationOptions
) -> Finding | None:
    """The model must run with each length at the size that is wanted, or else at twice its old one."""
    lengths = claim.old_sizes.keys() - claim.batches.keys()
    if not lengths:
        return None
    sizes = dict(claim.old_sizes)
    for label in lengths:
        sizes[label] = claim.wanted.get(label, 2 * sizes[label])
    fixed = {symbol: sizes[label] for symbol, label in maker.facts.labels.items() if label in sizes}
    # One that has matched an export at another size does run there, and twice the size may not suit the module.
    is_excused = bool(claim.exports) and not lengths <= claim.wanted.keys()

    finding: Finding = Gap("no feed could be made up at another size")
    for feed in islice(maker.at_sizes(0, fixed), 2):
        try:
            after.run([feed], conditions.runtime)
        except RunError as error:
            kind = Gap if is_excused or isinstance(error, ResourceError) else Fault
            advice = "" if claim.exports else "; --like OTHER.onnx, an export at another size, shows what must change"
            cause = claim.guesses[0] if claim.guesses else f"{error}{advice}"
            finding = kind(f"it does not run at {spell_feed(shapes_in(feed))}: {cause}")
        else:
            return None
    return finding
