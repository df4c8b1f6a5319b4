"""Splits the data into what a pass learns from and what is held out to judge it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxkit.compress.statistics.feeds import calibration_feeds, data_warnings
from onnxkit.data.feeds import NamedFeed
from onnxkit.data.reader import Data
from onnxkit.engines.session import Feed, Outputs, RunError, Session
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.metrics.choice import Metrics
from onnxkit.metrics.scoring import Score
from onnxkit.metrics.tolerance import Tolerance, compare
from onnxkit.passes import Context
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.generation.prompts import HELD_OUT_EVERY
from onnxkit.verify.generation.reference import Generation
from onnxkit.verify.generation.rehearsal import rehearsed
from onnxkit.verify.reference import Conditions, Reference

_FEWEST_SAMPLES_TO_CUT = 8
_MOST_CHECKED = 16
"""Of the calibration feeds, and of those held out. Each trial runs them all, and their outputs stay in memory."""
_DECISIONS = 512
"""A share of changed decisions says little of fewer, so more feeds are checked where each makes only a few."""
_PROBE_WORK, _FEWEST_PROBE_ROWS = 2e9, 96
"""In multiply-adds. Probing runs half the model for each layer, on feeds of this much work or else so many rows."""


@dataclass(frozen=True)
class Calibration:
    feeds: list[NamedFeed]
    held_out: int
    """How many further feeds only the reference has."""
    is_generated: bool
    is_batched: bool = False
    """Whether the first axis of every input counts samples that do not affect each other."""
    metrics: Metrics = field(default_factory=Metrics)
    """For the model's own outputs. An encoder's are not what its stack is judged by."""
    is_decoding: bool = False
    leads: Sequence[tuple[NamedFeed, Array]] = ()
    """For a classifier, how close the decision on each sample of the checked feeds is."""
    data_warnings: Sequence[str] = ()

    @classmethod
    def of(cls, sources: Data, model: ir.Model, context: Context) -> Calibration:
        """It gives the context's reference the feeds on which a result must meet the budget."""
        conditions = context.conditions
        if isinstance(generation := conditions.workload, Generation):
            held_out = len(generation.feeds) * generation.prompter.is_held_out
            is_decoding = generation.part != generation.stack.encoder
            metrics = generation.conditions.metrics.built_in if is_decoding else Metrics()
            return cls(
                rehearsed(generation),
                held_out,
                not sources,
                False,
                metrics,
                is_decoding,
                data_warnings=data_warnings(sources),
            )
        feeds = calibration_feeds(sources, model, FeedMaker(model, conditions.distinct_dims)) or _generated(
            model, conditions
        )
        is_batched = _is_batch(model, first := feeds[0], conditions)
        held: list[NamedFeed] = []
        if sources and len(feeds) >= HELD_OUT_EVERY:
            held = feeds[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
            feeds = [feed for number, feed in enumerate(feeds, 1) if number % HELD_OUT_EVERY]
        elif sources and is_batched and (count := _batch_size(first)) >= _FEWEST_SAMPLES_TO_CUT:
            end = count - count // HELD_OUT_EVERY
            feeds = [NamedFeed(first.name, _part(first, 0, end)), *feeds[1:]]
            held = [NamedFeed(f"the end of {first.name}", _part(first, end, count))]
        most = _most_checked(model, first, conditions)
        own, fresh = _spread(feeds, most), _spread(held, most)
        context.measure_on([*own, *fresh], range(len(own), len(own) + len(fresh)))
        if (obstacle := context.reference.obstacle) is not None:
            raise OptionError(obstacle)
        leads = _leads(context.reference, own, is_batched) if conditions.metrics.counts_decisions else []
        return cls(
            feeds,
            len(held),
            not sources,
            is_batched,
            conditions.metrics.built_in,
            leads=leads,
            data_warnings=data_warnings(sources),
        )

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
        count = len(self.feeds)
        text = f"calibrated on {count} {'generated ' * self.is_generated}feed{'s' * (count != 1)}"
        if not self.held_out:
            return f"{text}; too little data to hold any out"
        return (
            text
            if score is None or score.held_out is None
            else f"{text}; the error on held-out data is {score.held_out:.3g}"
        )

    def for_probes(self, rows: Array, sizes: Sequence[int], fewest_rows: int = _FEWEST_PROBE_ROWS) -> list[Feed]:
        """All feeds if that is cheap, or else some that reach every layer.

        `rows` is [layers, feeds], and `sizes` has each layer's count of weights.
        """
        work, chosen = np.asarray(sizes, np.float64) @ rows, list[int]()
        for index in sorted(range(len(self.feeds)), key=lambda it: (it + 1) * 0.618 % 1):  # any start is spread out
            is_cheap = work[[*chosen, index]].sum() <= _PROBE_WORK
            is_needed = (rows[:, index] > 0) & (rows[:, chosen].sum(1) == 0)
            if is_cheap or is_needed.any() or _typical(rows[:, chosen].sum(1)) < fewest_rows:
                chosen.append(index)
        feeds: list[Feed] = [self.feeds[index] for index in chosen]
        if len(chosen) == 1 and self.is_batched and (count := _batch_size(feeds[0])):
            share = max(_PROBE_WORK / (work[chosen[0]] or 1), fewest_rows / (_typical(rows[:, chosen[0]]) or 1))
            return [_part(feeds[0], 0, max(1, round(count * min(share, 1))))]
        return feeds

    def closest_calls(self, instead_of: Sequence[Feed]) -> tuple[Sequence[Feed], float]:
        """As many samples, but those whose decisions would change first, and their share of all samples."""
        if not self.leads:
            return instead_of, 1.0
        every = np.concatenate([leads for _, leads in self.leads])
        count = min(sum(max(_batch_size(feed), 1) for feed in instead_of), len(every))
        is_chosen = np.argsort(np.argsort(every, kind="stable")) < count
        each = np.split(is_chosen, np.cumsum([len(leads) for _, leads in self.leads])[:-1])
        pairs = ((feed, it) for (feed, _), it in zip(self.leads, each, strict=True) if it.any())
        return [
            feed if it.all() else {name: data[it] for name, data in feed.items()} for feed, it in pairs
        ], count / len(every)


def _typical(rows: Array) -> float:
    return float(np.median(rows)) if rows.size else 0.0


def _batch_size(feed: Feed) -> int:
    """The first size that all inputs have in common, or 0."""
    sizes = {len(data) if isinstance(data, np.ndarray) and data.ndim else 0 for data in feed.values()}
    return sizes.pop() if len(sizes) == 1 else 0


def _part(feed: Feed, start: int, stop: int) -> Feed:
    return {name: data[start:stop] for name, data in feed.items()}


def _spread(feeds: list[NamedFeed], most: int) -> list[NamedFeed]:
    return feeds[:: max(1, -(-len(feeds) // most))]


def _most_checked(model: ir.Model, feed: NamedFeed, conditions: Conditions) -> int:
    if not conditions.metrics.counts_decisions:
        return _MOST_CHECKED
    with Executable(model).opened(conditions.runtime) as session:
        arrays = [it for it in _outputs(session, feed).values() if isinstance(it, np.ndarray)]
    return max(_MOST_CHECKED, _DECISIONS // max([1, *(math.prod(it.shape[:-1]) for it in arrays)]))


def _leads(reference: Reference, feeds: Sequence[NamedFeed], is_batched: bool) -> list[tuple[NamedFeed, Array]]:
    """None unless each sample gets one decision. The feeds are the reference's first."""
    found = []
    for index, feed in enumerate(feeds):
        leads = reference.scorer.leads(index)
        if leads is None or len(leads) != (_batch_size(feed) if is_batched else 1):
            return []
        found.append((feed, leads))
    return found


def _generated(model: ir.Model, conditions: Conditions) -> list[NamedFeed]:
    """Ordinary feeds, and those that enter each branch. Extreme ones would set the ranges."""
    plain = Conditions(runtime=conditions.runtime, distinct_dims=conditions.distinct_dims, seeks_extremes=False)
    if (reference := Reference.of(Executable(model), plain)).obstacle is not None:
        cause = reference.obstacle.removeprefix("the original does not run: ")
        raise OptionError(f"the model runs on no generated feed, so it needs --calibration: {cause}")
    return [NamedFeed(f"generated feed {index}", feed) for index, feed in enumerate(reference.feeds)]


def _is_batch(model: ir.Model, feed: NamedFeed, conditions: Conditions) -> bool:
    if _batch_size(feed) < 2:
        return False
    with Executable(model).opened(conditions.runtime) as session:
        both, alone = (_outputs(session, _part(feed, 0, count)) for count in (2, 1))
    return (_batch_size(both), _batch_size(alone)) == (2, 1) and all(
        compare(both[name][:1], alone[name], Tolerance(rtol=1e-3)).passed for name in both
    )


def _outputs(session: Session, feed: Feed) -> Outputs:
    try:
        return session.run(feed)
    except RunError:
        return {}
