"""What results are measured against: feeds, and the outputs that are right for them."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from onnxkit.data.feeds import FeedSpec, bind
from onnxkit.data.samples import Samples
from onnxkit.engines.session import REFERENCE, DeadlineError, Feed, Outputs, ResourceError, RunError, Runtime
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.metrics.choice import Metrics
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.scoring import UNRUN, Score, Scorer
from onnxkit.metrics.tolerance import Difference, Tolerance, compare_runs, worst
from onnxkit.verify import evidence, reach, verdicts
from onnxkit.verify.branches import Branch, live_branches, watching
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.emulation import with_rounding
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.extremes import with_extremes
from onnxkit.verify.feeds.maker import FeedMaker, narrowed
from onnxkit.verify.feeds.steering import Steering
from onnxkit.verify.noise import own_noise
from onnxkit.verify.verdicts import Verification

_MOST_SAMPLE_FEEDS = 8
_FIRST_ATTENTION_OPSET = 23


@dataclass(frozen=True)
class Conditions:
    """Under which models are compared."""

    feeds: Sequence[FeedSpec] = ()
    """Without any, feeds are made up."""
    runtime: Runtime = field(default_factory=Runtime)
    tolerance: Tolerance = field(default_factory=Tolerance)
    distinct_dims: bool = False
    verify_edits: bool = False
    """Whether each edit is checked alone, even if the feeds show it."""
    samples: Samples = field(default_factory=Samples)
    """Text or sound, which becomes further feeds once the model is known."""
    workload: Reference | None = None
    """What a lossy result is held against, if the model is only a part of what its user runs."""
    metrics: Metrics = field(default_factory=Metrics)
    seeks_extremes: bool = True
    """Whether made-up feeds include long ones, and images in each usual range."""
    may_economise: bool = False
    """Whether they hold fewer samples if each takes long."""
    held_out: Collection[int] = ()
    """The numbers of the feeds that no pass has learnt from."""
    warnings: Sequence[str] = ()
    """What the user should know about the data that the feeds came from."""

    def fitted(self, original: Executable) -> Conditions:
        if not self.tolerance.has_masked_scores and _returns_scores(original.model):
            return replace(self, tolerance=replace(self.tolerance, has_masked_scores=True)).fitted(original)
        if not self.samples:
            return self
        feeds = self.samples.beside(original.path).feeds_for(original.model)[:_MOST_SAMPLE_FEEDS]
        return replace(self, feeds=[*self.feeds, *feeds], samples=Samples())

    def suiting(self, model: ir.Model) -> Conditions:
        """The user's feeds are for the final interface. A model with another one gets made-up feeds."""
        if not self.feeds:
            return self
        maker = FeedMaker(model, self.distinct_dims)
        try:
            return replace(self, feeds=[maker.checked(spec) and spec for spec in bind(self.feeds, model)])
        except OptionError:
            return replace(self, feeds=())


def _returns_scores(model: ir.Model) -> bool:
    """Whether an Attention gives its scores with the mask added."""
    if model.opset_imports.get("", 0) < _FIRST_ATTENTION_OPSET:
        return False
    attentions = (node for node in walk.model_nodes(model) if walk.op_name(node) == "Attention")
    return any(len(node.outputs) > 3 and node.attributes.get_int("qk_matmul_output_mode") for node in attentions)


@dataclass(frozen=True)
class Measurement:
    score: Score
    ways: Sequence[Sequence[Outputs]]
    """The outputs on each feed, for each way in which the candidate ran."""
    failure: str = ""
    """Why it did not run in some way."""


class Reference:
    """Runs its original once. Any number of candidates can then be held against it, one in memory at a time."""

    def __init__(
        self,
        conditions: Conditions,
        runs: Sequence[tuple[Feed, Outputs]] = (),
        name: str = "",
        original: Executable | None = None,
    ) -> None:
        """From runs of the original, or of something that is no ONNX model and goes by this name."""
        self.conditions, self.original = conditions, original
        self.runtime, self.tolerance, self.name = conditions.runtime, conditions.tolerance, name
        self.feeds, self.expected = [feed for feed, _ in runs], [outputs for _, outputs in runs]
        self.entered: set[int] = set()
        """The numbers of the original's bodies that ran."""
        self.small_sizes: list[dict[str, int]] = []
        """For local checks, which satisfy the inputs' demands too."""
        self.is_exhausted = False
        """Whether the original ran out of time or memory."""
        self.obstacle: str | None = None
        """Why the original does not run."""
        self.provider: str | None = None
        """The one that really ran the last model."""
        self._seeded_by_name: bool | None = None
        self._kept: tuple[Hashable, Measurement] | None = None

    @classmethod
    def of(cls, original: Executable, conditions: Conditions, rivals: Sequence[ir.Model] = ()) -> Reference:
        """Made-up feeds also take the sizes that the inputs of `rivals` are fixed at."""
        model, conditions = narrowed(original.model, rivals), conditions.fitted(original)
        conditions = replace(conditions, feeds=bind(conditions.feeds, model))
        maker = FeedMaker(model, conditions.distinct_dims, conditions.may_economise)
        for spec in conditions.feeds:
            maker.checked(spec)
        try:
            with watching(original, conditions.runtime) as session:
                runs = maker.find(session, conditions.feeds)
                if not conditions.feeds:
                    runs = with_extremes(maker, session, runs) if conditions.seeks_extremes else runs
                    steering = Steering(maker, session, live_branches(model, conditions.distinct_dims))
                    runs += steering.further_runs([feed for feed, _ in runs])
        except RunError as error:
            reference, is_made_up = cls(conditions, original=original), not conditions.feeds
            advice = ", and --feed gives real data" * (isinstance(error, DeadlineError) and is_made_up)
            reference.obstacle = f"the original does not run: {error}{advice}"
            reference.is_exhausted = isinstance(error, ResourceError)
        else:
            reference = cls(conditions, runs, original=original)
            reference.provider, reference.entered = session.provider, session.entered(*reference.feeds)
        reference.small_sizes = maker.sizes.small_settings()
        return reference

    def without_feeds(self) -> Reference:
        """For feeds that have turned out to show nothing."""
        empty = Reference(self.conditions)
        empty.small_sizes, empty.is_exhausted = self.small_sizes, self.is_exhausted
        return empty

    def on(self, other: Executable) -> Reference:
        """The same feeds, with another original. Raises RunError if it does not run."""
        other = other.seeded(by_name=True)
        runs = list(zip(self.feeds, other.run(self.feeds, self.runtime), strict=True))
        reference = Reference(replace(self.conditions, metrics=Metrics()), runs, original=other)
        reference._seeded_by_name = True
        return reference

    @cached_property
    def silent_outputs(self) -> list[str]:
        """Those that are no evidence, because they are empty or do not respond to the feeds."""
        if self.original is None or not self.feeds:
            return []
        return evidence.silent(self.original.model, self.original.model.graph.outputs, self.feeds, self.expected)

    @cached_property
    def noise(self) -> dict[str, Difference]:
        """How far rounding alone moves each output. Raises RunError if a probe does not run."""
        assert self.original is not None
        return own_noise(self.original, self.feeds, self.expected, self.runtime)

    @cached_property
    def branches_not_run(self) -> list[Branch]:
        """Of those that can."""
        live = live_branches(self.original.model, self.conditions.distinct_dims) if self.original else []
        return [branch for branch in live if branch.number not in self.entered]

    def unshown(self, model: ir.Model, inner: Collection[str] = ()) -> set[ir.Node]:
        """The nodes of a copy of the original that the outputs did not show, nor these inner tensors."""
        ends = [it for it in model.graph.outputs if self.feeds and it.name not in self.silent_outputs]
        ends += [it for it in walk.own_values(model.graph) if it.name in inner]
        return reach.unshown(model, ends, live_branches(model, self.conditions.distinct_dims), self.entered)

    def judge(self, candidate: Executable, claim: Exact | Approximate) -> Verification:
        if self.obstacle is not None:
            return Verification("skipped", self.obstacle)
        if isinstance(claim, Exact):
            return verdicts.exact(self, candidate, self.tolerance)
        return (verdicts.within_budget if self.has_budget(claim) else verdicts.in_half)(self, candidate, claim)

    def has_budget(self, claim: Approximate) -> bool:
        """Whether the metrics alone judge it. Half precision is otherwise held to a tolerance for each element."""
        return bool(claim.is_deployed or (claim.max_error and self.conditions.metrics))

    def allowance(self, budget: float) -> float:
        """How much of the budget for the whole may be spent so far."""
        return budget

    @cached_property
    def layouts(self) -> Layouts:
        """Where the outputs have their parts and their padding."""
        return Layouts(self.original.model if self.original else None, self.feeds)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.conditions.metrics, self.expected, self.layouts, self.conditions.held_out)

    def measure(self, candidate: Executable, claim: Approximate, limit: float = math.inf) -> Measurement:
        """A half model counts by the worse of two runs: really rounded, and as it is.

        The last candidate within the budget is remembered, since a search's choice is what is judged in the end.
        It is given up at a feed that puts it past `limit`, and then has no outputs.
        """
        key = (claim.half, candidate.fingerprint) if claim.chosen_by else None
        if self._kept is not None and self._kept[0] == key:
            return self._kept[1]
        ways = [] if claim.half is None else [Executable(with_rounding(candidate.model, claim.half))]
        # The reference evaluator ignores `stash_type`, and so overflows where the specification forbids it.
        ways += [] if ways and self.provider == REFERENCE else [candidate]
        runs, failure = [], ""
        for way in ways:
            try:
                runs.append(outputs := list[Outputs]())
                for run in self.each_run(way, optimize=claim.is_deployed):
                    if limit < math.inf and (least := self.scorer.least(len(outputs), run)).error > limit:
                        return Measurement(least, [])
                    outputs.append(run)
            except RunError as error:
                runs, failure = runs[:-1], f"it does not run: {error}"
        found = self.measured(runs, failure)
        if key is not None and found.score.upper_bound <= self.allowance(claim.max_error or math.inf):
            self._kept = key, found
        return found

    def measured(self, ways: Sequence[Sequence[Outputs]], failure: str) -> Measurement:
        return Measurement(max(map(self.score, ways), key=lambda it: it.error, default=UNRUN), ways, failure)

    def score(self, runs: Sequence[Outputs]) -> Score:
        return self.scorer.score(runs)

    def differences(self, found: Measurement) -> dict[str, Difference]:
        each = [compare_runs(self.expected, runs, self.tolerance, self.layouts) for runs in found.ways]
        unrun = Difference(False, mismatch=found.failure)
        return {name: worst(way[name] for way in each) if each else unrun for name in self.expected[0]}

    def run(self, candidate: Executable, optimize: bool = False) -> list[Outputs]:
        """Its outputs on each feed. Raises RunError if it does not run."""
        return [*self.each_run(candidate, optimize)]

    def each_run(self, candidate: Executable, optimize: bool = False) -> Iterator[Outputs]:
        candidate = self.comparable(candidate)
        with candidate.opened(self.runtime, optimize) as session:
            self.provider = session.provider
            for index, feed in enumerate(self.feeds):
                try:
                    yield session.run(candidate.adapted(feed))
                except RunError as error:
                    error.feed, error.is_loaded = index, True
                    raise

    def comparable(self, candidate: Executable) -> Executable:
        """The candidate with its randomness pinned as the original's is."""
        if self.original is None or not (drawn := self.original.random_outputs):
            return candidate
        by_name = set(candidate.random_outputs) <= set(drawn)
        if by_name != self._seeded_by_name:
            self._seeded_by_name, self.original = by_name, self.original.seeded(by_name)
            self.expected = self.original.run(self.feeds, self.runtime)
            vars(self).pop("scorer", None)
        return candidate.seeded(by_name)
