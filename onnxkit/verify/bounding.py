"""Holds a bounded model to its original: at many true sizes, with garbage in the padding."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from onnxkit.data.feeds import bind
from onnxkit.engines.session import Feed, Outputs, RunError, Runtime, Session
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.io.copy import copy
from onnxkit.shapes.bounds import Bounds
from onnxkit.shapes.polynomial import Sizes, lone_atom
from onnxkit.verify.checks import examine
from onnxkit.verify.claims import Approximate, Bounded, Exact
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker, if_it_runs
from onnxkit.verify.findings import Finding, Gap
from onnxkit.verify.reference import ORIGINAL_DOES_NOT_RUN, Reference, VerificationOptions
from onnxkit.verify.remapping import as_one_edit
from onnxkit.verify.workload import Single, Workload

_MOST_GIVEN_FEEDS = 4
_SIZES_BETWEEN = 8
_OUT_OF_RANGE = 10**6
_SATURATING_OPS = ("Sigmoid", "Tanh")


def examine_bounded(
    before: Executable,
    after: Executable,
    claim: Bounded,
    conditions: VerificationOptions,
    loss: Approximate | None = None,
) -> list[Finding]:
    """With a `loss`, the bounded model has been compressed too, and is held to that on any data that was given."""
    if before.random_outputs:
        return as_one_edit([Gap("the model draws random numbers, which are others at another size")])
    saturating = set() if loss else _saturating_outputs(before) & _saturating_outputs(after)
    before, after = _without_saturation(before, saturating), _without_saturation(after, saturating)
    maker = FeedMaker(before.model, conditions.distinct_dims)
    try:
        with before.opened(conditions.runtime) as session:
            trial = partial(_runs_at, session, maker, claim.bounds)
            runs = [run for number, sizes in enumerate(claim.sizes, 1) for run in trial(number, sizes)]
            is_usual = _is_telling if any(map(_is_telling, runs)) else bool
            least = (run for sizes in claim.least for run in trial(0, sizes))
            runs = [*islice(filter(is_usual, least), 1), *filter(is_usual, runs)]
            given = _given_runs(session, maker, before, claim.bounds, conditions, None if loss else _MOST_GIVEN_FEEDS)
            runs = given if loss and given else [*runs, *given]
    except RunError as error:
        return as_one_edit([Gap(f"{ORIGINAL_DOES_NOT_RUN}: {error}")])
    if not runs:
        return as_one_edit(
            [Gap(f"{ORIGINAL_DOES_NOT_RUN} on made-up inputs within the bounds; --feed gives real data")]
        )
    reference = Reference(replace(conditions, feeds=conditions.feeds if loss else ()), Single(before), runs)
    return as_one_edit(examine(Comparison(reference, _OnPaddedInputs(after, claim.bounds), loss or Exact())))


def claim_of(bounds: Bounds) -> Bounded:
    """For a model of which only its metadata is known."""
    least, most = (np.array([getattr(size, end) for size in bounds.sizes]) for end in ("least", "most"))
    between = np.random.default_rng(0).integers(least, most + 1, (_SIZES_BETWEEN, len(least)))
    settings = [
        dict(zip((size.name for size in bounds.sizes), row.tolist(), strict=True)) for row in (least, most, *between)
    ]
    return Bounded(bounds, settings[:1], settings[1:])


def _is_telling(run: tuple[Feed, Outputs]) -> bool:
    """The deviation of one element is 0, or NaN where it divides. Any rounding then seems to be a fault."""
    floats = [data for data in run[1].values() if isinstance(data, np.ndarray) and data.dtype.kind == "f"]
    return all(data.any() and not np.isnan(data).any() for data in floats)


def _saturating_outputs(executable: Executable) -> set[str | None]:
    producers = {value.name: value.producer() for value in executable.model.graph.outputs if not value.uses()}
    return {name for name, node in producers.items() if node is not None and walk.op_name(node) in _SATURATING_OPS}


def _without_saturation(executable: Executable, outputs: Collection[str | None]) -> Executable:
    """A detector that finds nothing in noise returns zeros, which show nothing. The scores before them do."""
    if not outputs:
        return executable
    model = copy(executable.model)
    for node in (value.producer() for value in model.graph.outputs if value.name in outputs):
        assert node is not None
        node.op_type = "Identity"
    return Executable(model)


def _runs_at(
    session: Session, maker: FeedMaker, bounds: Bounds, number: int, sizes: Mapping[str, int]
) -> list[tuple[Feed, Outputs]]:
    """One run at these true sizes, or none if the original does not take them or returns nothing."""
    shapes = {value.name: maker.facts[value].shape or () for value in maker.facts.root.inputs}
    fixed: Sizes = {}
    for size in bounds.sizes:
        for name, axes in size.axes.items():
            fixed |= {symbol: sizes[size.name] for axis in axes if (symbol := lone_atom(shapes[name][axis]))}
    # The third of the usual feeds has a batch of 1, which would show nothing of the other rows.
    feeds = maker.at_sizes(number + (number % 3 == 2), fixed)
    runs = if_it_runs(session, islice(feeds, 2))
    return [(feed, outputs) for feed, outputs in runs if all(map(np.size, outputs.values()))]


def _given_runs(
    session: Session,
    maker: FeedMaker,
    before: Executable,
    bounds: Bounds,
    conditions: VerificationOptions,
    most: int | None,
) -> list[tuple[Feed, Outputs]]:
    """The user's feeds may be for the bounded model, and then hold padding."""
    specs = [bounds.unpadded(spec) for spec in conditions.feeds[:most]]
    try:
        return maker.given(session, bind(specs, before.model))
    except OptionError:  # they are for the interface that a later edit makes
        return []


class _OnPaddedInputs(Workload):
    """The bounded model in the place of the original: it pads each feed, and cuts each output to its valid size."""

    outputs_name = "the original's"

    def __init__(self, bounded: Executable, bounds: Bounds) -> None:
        super().__init__({"": bounded})
        self._bounds = bounds

    def each_run(self, cases: Sequence[Feed], runtime: Runtime, optimize: bool = False) -> Iterator[Outputs]:
        with self.models[""].opened(runtime, optimize) as session:
            self.provider = session.provider
            for number, case in enumerate(cases):
                feed = self._bounds.padded(case, partial(self._garbage, case, np.random.default_rng(number), number))
                outputs = self._among_other_rows(session, feed) if self._bounds.row_axes else self._run(session, feed)
                sizes = self._bounds.true_sizes(case)
                yield {name: self._bounds.cropped(name, data, sizes, case) for name, data in outputs.items()}

    def _run(self, session: Session, feed: Feed) -> Outputs:
        return session.run(self.models[""].adapted(feed))

    def _among_other_rows(self, session: Session, feed: Feed) -> Outputs:
        """The even rows from a run in which the odd ones have another size, and the other way round."""
        runs = []
        for parity in (0, 1):
            mixed = dict(feed)
            for size in (size for size in self._bounds.sizes if size.per_row and size.mask is None):
                mixed[size.name] = true = np.array(feed[size.name])
                true[1 - parity :: 2] = size.least if true[0] > size.least else size.most
                if true.max() <= feed[size.name][0]:
                    continue
                for name in size.axes:
                    mixed[name] = _without_garbage(mixed[name], slice(1 - parity, None, 2))
            runs.append(self._run(session, mixed))
        for name, axis in self._bounds.row_axes.items():
            np.moveaxis(runs[0][name], axis, 0)[1::2] = np.moveaxis(runs[1][name], axis, 0)[1::2]
        return runs[0]

    def _garbage(self, case: Feed, rng: np.random.Generator, number: int, name: str, zeros: Array) -> Array:
        """Under a model's own mask, integers stay in their range, since they may be looked up before it applies."""
        if any(size.mask == name for size in self._bounds.sizes) or zeros.dtype.kind not in "fiub":
            return zeros
        if zeros.dtype.kind == "f":
            return (
                np.full_like(zeros, np.nan) if number % 2 == 0 else rng.normal(0, 1000, zeros.shape).astype(zeros.dtype)
            )
        if zeros.dtype.kind == "b" or any(size.mask for size in self._bounds.sizes):
            return np.asarray(rng.choice(np.ravel(case[name]), zeros.shape))
        return rng.integers(-_OUT_OF_RANGE, _OUT_OF_RANGE, zeros.shape).astype(zeros.dtype)


def _without_garbage(array: Array, rows: slice) -> Array:
    array = array.copy()
    array[rows] = 0
    return array
