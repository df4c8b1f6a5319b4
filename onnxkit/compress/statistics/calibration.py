"""Splits the data into what a pass learns from and what is held out to judge it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxkit.compress.statistics.feeds import calibration_feeds, data_warnings
from onnxkit.compress.statistics.measurements import Measurements
from onnxkit.compress.statistics.moments import Observed
from onnxkit.compress.statistics.observation import Port, Watch
from onnxkit.data.feeds import FeedSpec, NamedFeed
from onnxkit.data.reader import Data
from onnxkit.engines.session import Feed, Outputs, RunError, Session
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.metrics.choice import Metrics
from onnxkit.metrics.scoring import Score
from onnxkit.metrics.tolerance import Tolerance, compare
from onnxkit.passes import Context
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.reference import ORIGINAL_DOES_NOT_RUN, Reference, VerificationOptions
from onnxkit.workloads.decode.generation import Generation
from onnxkit.workloads.decode.prompts import HELD_OUT_EVERY
from onnxkit.workloads.decode.recording import calibration_inputs

_FEWEST_SAMPLES_TO_CUT = 8
_PROBE_WORK, _FEWEST_PROBE_ROWS = 2e9, 96
"""Probing runs a part of the model for each layer, on feeds of so many multiply-adds, or else of so many rows."""
_MOST_PROBE_FEEDS = 16
"""Each run has a cost of its own, however small the model."""
_EXACT_TYPES = (ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
_GOLDEN_RATIO = 0.618
"""The fractions of this number's multiples are spread out evenly, however few of them are taken."""


@dataclass(frozen=True)
class Calibration:
    feeds: list[NamedFeed]
    """The feeds that passes learn from."""
    held_out: int
    """How many further feeds only the reference has."""
    is_generated: bool
    is_batched: bool = False
    """Whether the first axis of every input counts samples that do not affect each other."""
    metrics: Metrics = field(default_factory=Metrics)
    """The metrics for the model's own outputs. An encoder's outputs are not what its chain is judged by."""
    is_decoding: bool = False
    leads: Sequence[tuple[NamedFeed, Array]] = ()
    """For a classifier, each feed with how close the decision on each of its samples is."""
    data_warnings: Sequence[str] = ()
    observed: Mapping[Port, Observed] = field(default_factory=dict)
    """The statistics of the ports that were watched."""
    gains: dict[Hashable, float] = field(default_factory=dict)
    """As in `Measurements`, which has this very dict."""

    @property
    def can_be_fitted(self) -> bool:
        """Weights that are fitted to data look better on it than they are, so other data must judge them."""
        return self.held_out > 0

    @property
    def warnings(self) -> list[str]:
        if self.is_generated:
            return ["calibrated on generated feeds, so the error on real data may differ; pass --calibration"]
        return list(self.data_warnings)

    def describe(self, score: Score | None) -> str:
        noun = "generated feed" if self.is_generated else "feed"
        text = f"calibrated on {len(self.feeds)} {noun}{'' if len(self.feeds) == 1 else 's'}"
        if not self.held_out:
            return f"{text}; too little data to hold any out"
        if score is None or score.held_out is None:
            return text
        return f"{text}; the error on held-out data is {score.held_out:.3g}"

    def for_probes(
        self, rows: Array, sizes: Sequence[int], fewest_rows: int = _FEWEST_PROBE_ROWS, most_work: float = _PROBE_WORK
    ) -> list[Feed]:
        """As many feeds as is cheap, and enough to reach every layer.

        `rows` is [layers, feeds], and `sizes` has each layer's count of weights.
        """
        work = np.asarray(sizes, np.float64) @ rows
        chosen: list[int] = []
        for index in sorted(range(len(self.feeds)), key=lambda index: (index + 1) * _GOLDEN_RATIO % 1):
            rows_so_far = rows[:, chosen].sum(1)
            is_cheap = len(chosen) < _MOST_PROBE_FEEDS and work[[*chosen, index]].sum() <= most_work
            reaches_new_layer = ((rows[:, index] > 0) & (rows_so_far == 0)).any()
            if is_cheap or reaches_new_layer or _typical(rows_so_far) < fewest_rows:
                chosen.append(index)
        feeds: list[Feed] = [self.feeds[index] for index in chosen]
        if len(chosen) == 1 and self.is_batched and (count := _batch_size(feeds[0])):
            affordable = most_work / (work[chosen[0]] or 1)
            needed = fewest_rows / (_typical(rows[:, chosen[0]]) or 1)
            share = min(max(affordable, needed), 1)
            return [_samples_of(feeds[0], 0, max(1, round(count * share)))]
        return feeds

    def closest_calls(self, instead_of: Sequence[Feed]) -> tuple[Sequence[Feed], float]:
        """As many samples as these feeds have, but those whose decisions would change first, and their share of all."""
        if not self.leads:
            return instead_of, 1.0
        all_leads = np.concatenate([leads for _, leads in self.leads])
        count = min(sum(max(_batch_size(feed), 1) for feed in instead_of), len(all_leads))
        is_chosen = np.argsort(np.argsort(all_leads, kind="stable")) < count
        ends = np.cumsum([len(leads) for _, leads in self.leads])
        feeds: list[Feed] = []
        for (feed, _), picks in zip(self.leads, np.split(is_chosen, ends[:-1]), strict=True):
            if picks.any():
                feeds.append(feed if picks.all() else {name: data[picks] for name, data in feed.items()})
        return feeds, count / len(all_leads)


def calibrate(
    sources: Data,
    model: ir.Model,
    context: Context,
    watches: Mapping[Port, Watch] | None = None,
    measured: Measurements | None = None,
) -> Calibration:
    """Read and split the data, and observe the ports on it.

    The context's reference gets all the data, so a result must meet the budget on all.
    """
    conditions = context.conditions
    measured = Measurements() if measured is None or context.claim is not None else measured
    if context.generation is not None:
        calibration = _from_generation(sources, context.generation)
        watches = _as_needed(watches or {}, calibration.can_be_fitted)
        observed = measured.observe(model, watches, calibration.feeds, conditions.runtime)
        return replace(calibration, observed=observed, gains=measured.gains)

    feeds = calibration_feeds(sources, model, FeedMaker(model, conditions.distinct_dims))
    feeds = feeds or _generated_feeds(model, conditions)
    is_batched = _is_batch(model, feeds[0], conditions)
    own, held_out = _split(feeds, is_batched) if sources else (feeds, [])
    judged, held_out_indices = [*own, *held_out], range(len(own), len(own) + len(held_out))

    # The original itself runs on the rest, so a result is never held against the rewritten model alone.
    kept = min(len(own), len(judged) - 1) if context.claim is None and _stands_for_the_original(model) else 0
    observed = measured.observe(model, _as_needed(watches or {}, bool(held_out)), own, conditions.runtime, kept)
    if conditions.held_out != held_out_indices or not _are_same(conditions.feeds, judged):  # as after pruning
        context.measure_on(judged, held_out_indices, measured.outputs)
    if (obstacle := context.reference.obstacle) is not None:
        raise OptionError(obstacle)
    return Calibration(
        own,
        len(held_out),
        is_generated=not sources,
        is_batched=is_batched,
        metrics=conditions.metrics.built_in,
        leads=_leads(context.reference, own, is_batched) if conditions.metrics.counts_decisions else [],
        data_warnings=data_warnings(sources),
        observed=observed,
        gains=measured.gains,
    )


def _as_needed(watches: Mapping[Port, Watch], can_be_fitted: bool) -> dict[Port, Watch]:
    """Only fitted rounding reads Gram matrices."""
    return {port: watch if can_be_fitted else replace(watch, widest_gram=0) for port, watch in watches.items()}


def _stands_for_the_original(model: ir.Model) -> bool:
    """Whether a run in optimised stages gives all that a run of the original would: no branch, chance or rounding."""
    graph = model.graph
    if len(list(walk.graphs(graph))) > 1 or Executable(model).random_outputs:
        return False
    if not all(isinstance(value.type, ir.TensorType) for value in graph.outputs):
        return False
    return all(value.dtype in _EXACT_TYPES for value in (*graph.initializers.values(), *graph.outputs))


def _from_generation(sources: Data, generation: Generation) -> Calibration:
    is_decoding = generation.part != generation.chain.encoder
    return Calibration(
        calibration_inputs(generation),
        len(generation.feeds) if generation.prompter.is_held_out else 0,
        is_generated=not sources,
        metrics=generation.conditions.metrics.built_in if is_decoding else Metrics(),
        is_decoding=is_decoding,
        data_warnings=data_warnings(sources),
    )


def _split(feeds: list[NamedFeed], is_batched: bool) -> tuple[list[NamedFeed], list[NamedFeed]]:
    """The feeds to learn from, and those to hold out."""
    if len(feeds) >= HELD_OUT_EVERY:
        own = [feed for number, feed in enumerate(feeds, 1) if number % HELD_OUT_EVERY]
        return own, feeds[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
    first, *others = feeds
    count = _batch_size(first)
    if not is_batched or count < _FEWEST_SAMPLES_TO_CUT:
        return feeds, []
    cut = count - count // HELD_OUT_EVERY
    start = NamedFeed(first.name, _samples_of(first, 0, cut))
    end = NamedFeed(f"the end of {first.name}", _samples_of(first, cut, count))
    return [start, *others], [end]


def _are_same(specs: Sequence[FeedSpec], feeds: Sequence[Feed]) -> bool:
    def is_same(spec: FeedSpec, feed: Feed) -> bool:
        return spec.keys() == feed.keys() and all(
            isinstance(data, np.ndarray) and np.array_equal(spec[name], data) for name, data in feed.items()
        )

    return len(specs) == len(feeds) and all(map(is_same, specs, feeds))


def _typical(rows: Array) -> float:
    return float(np.median(rows)) if rows.size else 0.0


def _batch_size(feed: Feed) -> int:
    """The first size that all inputs have in common, or 0."""
    sizes = {len(data) if isinstance(data, np.ndarray) and data.ndim else 0 for data in feed.values()}
    return sizes.pop() if len(sizes) == 1 else 0


def _samples_of(feed: Feed, start: int, stop: int) -> Feed:
    return {name: data[start:stop] for name, data in feed.items()}


def _leads(reference: Reference, feeds: Sequence[NamedFeed], is_batched: bool) -> list[tuple[NamedFeed, Array]]:
    """The leads of the reference's first feeds, which are these. There are none unless each sample has one."""
    found = []
    for index, feed in enumerate(feeds):
        leads = reference.scorer.leads(index)
        if leads is None or len(leads) != (_batch_size(feed) if is_batched else 1):
            return []
        found.append((feed, leads))
    return found


def _generated_feeds(model: ir.Model, conditions: VerificationOptions) -> list[NamedFeed]:
    """Ordinary feeds, and those that enter each branch. Extreme ones would set the ranges."""
    plain = VerificationOptions(
        runtime=conditions.runtime, distinct_dims=conditions.distinct_dims, seeks_extremes=False
    )
    reference = Reference.of(Executable(model), plain)
    if reference.obstacle is not None:
        cause = reference.obstacle.removeprefix(f"{ORIGINAL_DOES_NOT_RUN}: ")
        raise OptionError(f"the model runs on no generated feed, so it needs --calibration: {cause}")
    return [NamedFeed(f"generated feed {index}", feed) for index, feed in enumerate(reference.feeds)]


def _is_batch(model: ir.Model, feed: NamedFeed, conditions: VerificationOptions) -> bool:
    """Whether the feed's first sample gives the same outputs alone as beside the second."""
    if _batch_size(feed) < 2:
        return False
    with Executable(model).opened(conditions.runtime) as session:
        both = _outputs_or_nothing(session, _samples_of(feed, 0, 2))
        alone = _outputs_or_nothing(session, _samples_of(feed, 0, 1))
    if (_batch_size(both), _batch_size(alone)) != (2, 1):
        return False
    return all(compare(both[name][:1], alone[name], Tolerance(rtol=1e-3)).passed for name in both)


def _outputs_or_nothing(session: Session, feed: Feed) -> Outputs:
    try:
        return session.run(feed)
    except RunError:
        return {}
