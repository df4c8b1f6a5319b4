"""Holds a model whose fixed sizes were freed to its claim."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.data.feeds import FeedSpec, UnboundFeed
from onnxkit.engines.session import Feed, Outputs, ResourceError, RunError, Session
from onnxkit.io.copy import copy
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.tolerance import compare_runs
from onnxkit.verify import evidence
from onnxkit.verify.claims import Exact, Resized
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.reference import Conditions, Reference
from onnxkit.verify.remapping import shown
from onnxkit.verify.verdicts import Verification, is_within, spell_feed

_ROWS = 3
_ROWS_FOR_LABELS = 17
"""For a model with an output that did not respond to the feeds, as a label may well not to two."""


def verdict(before: Executable, after: Executable, claim: Resized, conditions: Conditions) -> Verification:
    axes = {label: _axes_named(after.model, label) for label in claim.old_sizes}
    before, specs = _at_old_sizes(before, axes, claim.old_sizes), conditions.feeds
    if any(isinstance(spec, UnboundFeed) for spec in specs):
        specs = conditions.suiting(after.model).feeds
    for label in claim.batches:
        specs = [_taken(spec, axes[label], list(range(claim.old_sizes[label]))) for spec in specs]
    reference = Reference.of(before, replace(conditions, feeds=specs).suiting(before.model))
    if (verification := reference.judge(after, Exact())).status != "passed":
        return verification.noting("that is at the old size" * (verification.status == "failed"))
    for name, model in claim.exports:
        other = Reference.of(Executable(model), conditions.suiting(model))
        if (found := other.judge(after, Exact())).status != "passed":
            return found.noting(f"that is against --like {name}")
    maker, responsive = FeedMaker(after.model, conditions.distinct_dims), set[str]()
    for label, results in claim.batches.items():
        size = claim.old_sizes[label]
        count = _ROWS_FOR_LABELS if reference.silent_outputs else _ROWS + (size == _ROWS)
        feeds = reference.feeds if reference.entered or specs else [reference.feeds[0], *reference.feeds[1:][-1:]]
        batches = [_batch(maker, feed, axes[label], count, index) for index, feed in enumerate(feeds)]
        if fault := _row_fault(reference, after, batches, _Rows(axes[label], results, size, count), responsive):
            return fault
    if fault := _length_fault(maker, after, claim, conditions):
        return fault
    reference.silent_outputs = [name for name in reference.silent_outputs if name not in responsive]
    return shown(reference, verification)


def _axes_named(model: ir.Model, label: str) -> dict[str, int]:
    inputs = model.graph.inputs
    return {it.name or "": axis for it in inputs for axis, size in enumerate(it.shape or ()) if str(size) == label}


def _at_old_sizes(before: Executable, axes: Mapping[str, Mapping[str, int]], sizes: Mapping[str, int]) -> Executable:
    """An original may declare a size free that only one number suits. It is then fed that number."""
    old = {(name, axis): sizes[label] for label, places in axes.items() for name, axis in places.items()}

    def narrowed(value: ir.Value) -> ir.Shape | None:
        return value.shape and ir.Shape([old.get((value.name or "", at), size) for at, size in enumerate(value.shape)])

    if all(narrowed(value) == value.shape for value in before.model.graph.inputs):
        return before
    model = copy(before.model)
    for value in model.graph.inputs:
        value.shape = narrowed(value)
    return Executable(model)


def _taken(spec: FeedSpec, axes: Mapping[str, int], rows: list[int]) -> Feed:
    """With only these rows, which wrap around."""
    taken = dict(spec)
    for name, axis in ((name, axis) for name, axis in axes.items() if name in spec):
        if isinstance(given := spec[name], tuple):
            taken[name] = (*given[:axis], len(rows), *given[axis + 1 :])
        elif np.ndim(given) > axis and np.shape(given)[axis]:
            taken[name] = np.take(given, rows, axis, mode="wrap")
    return taken


def _batch(maker: FeedMaker, feed: Feed, axes: Mapping[str, int], rows: int, index: int) -> Feed:
    """The first row is the feed's, and the others are made up."""
    shapes = _taken({name: feed[name].shape for name in axes if name in feed}, axes, list(range(rows)))
    batch = {**next(maker.candidates(index + 1, {**feed, **shapes}))}
    for name in shapes:
        parts = np.take(feed[name], [0], axes[name]), np.take(batch[name], range(1, rows), axes[name])
        batch[name] = np.concatenate(parts, axes[name])
    return batch


class _Rows:
    """Runs the original on each row of a batch alone. One that was fixed at several rows gets copies of it."""

    def __init__(self, inputs: Mapping[str, int], outputs: Mapping[str, int], old_size: int, count: int) -> None:
        self._inputs, self._outputs, self._old_size, self._count = inputs, outputs, old_size, count

    def run(self, original: Session, batch: Feed) -> Outputs:
        runs = [original.run(_taken(batch, self._inputs, [row] * self._old_size)) for row in range(self._count)]
        return runs[0] | {name: self._joined([run[name] for run in runs], axis) for name, axis in self._outputs.items()}

    def _joined(self, results: list[Any], axis: int) -> Any:
        """The first copy in each run's result. A sequence, such as ZipMap's, has a member for each row."""
        if isinstance(results[0], list):
            return [member for result in results for member in result[: len(result) // self._old_size]]
        return np.concatenate([np.split(result, self._old_size, axis)[0] for result in results], axis)


def _row_fault(
    reference: Reference, after: Executable, batches: list[Feed], rows: _Rows, responsive: set[str]
) -> Verification | None:
    """The outputs that responded to the batches are added to `responsive`."""
    assert reference.original is not None
    try:
        with reference.original.opened(reference.runtime) as original:
            expected = [rows.run(original, batch) for batch in batches]
    except RunError as error:
        return Verification("skipped", f"the original does not run on made-up rows: {error}")
    outputs = reference.original.model.graph.outputs
    responsive |= expected[0].keys() - set(evidence.silent(reference.original.model, outputs, batches, expected))
    try:
        layouts = Layouts(after.model, batches)
        differences = compare_runs(expected, after.run(batches, reference.runtime), reference.tolerance, layouts)
    except RunError as error:
        status = "skipped" if isinstance(error, ResourceError) else "failed"
        return Verification(status, f"it does not run on a batch: {error}")  # type: ignore[arg-type]
    if not (failed := {name: it for name, it in differences.items() if not it.passed}):
        return None
    name, difference = next(iter(failed.items()))
    reason = f"the rows of output {name!r} differ from the original on each row alone: {difference}"
    if after.random_outputs:
        return Verification("skipped", "the model draws random numbers, which differ from row to row")
    if not reference.tolerance.is_given and all(is_within(it, reference.noise[name]) for name, it in failed.items()):
        return Verification("skipped", f"{reason}, but rounding alone moves the original as far")
    return Verification("failed", reason)


def _length_fault(maker: FeedMaker, after: Executable, claim: Resized, conditions: Conditions) -> Verification | None:
    """Unless the model runs with each length at the size that is wanted, or else at twice its old one."""
    if not (lengths := claim.old_sizes.keys() - claim.batches.keys()):
        return None
    sizes = {**claim.old_sizes, **{label: claim.wanted.get(label, 2 * claim.old_sizes[label]) for label in lengths}}
    fixed = {symbol: sizes[label] for symbol, label in maker.facts.labels.items() if label in sizes}
    # One that has matched an export at another size does run there, and twice the size may not suit the module.
    is_excused = bool(claim.exports) and not lengths <= claim.wanted.keys()
    failure = Verification("skipped", "no feed could be made up at another size")
    for feed in islice(maker.at_sizes(0, fixed), 2):
        try:
            after.run([feed], conditions.runtime)
        except RunError as error:
            shapes = spell_feed({name: list(np.shape(data)) for name, data in feed.items()})
            advice = "" if claim.exports else "; --like OTHER.onnx, an export at another size, shows what must change"
            cause = claim.guesses[0] if claim.guesses else f"{error}{advice}"
            failure = Verification("failed", f"it does not run at {shapes}: {cause}")
            failure = replace(failure, status="skipped") if is_excused or isinstance(error, ResourceError) else failure
        else:
            return None
    return failure
