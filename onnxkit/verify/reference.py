"""What results are measured against: a workload, its cases, and the outputs that are right for them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from onnxkit.data.feeds import FeedSpec, bind
from onnxkit.data.samples import Samples
from onnxkit.engines.session import (
    REFERENCE,
    DeadlineError,
    Feed,
    Outputs,
    ResourceError,
    RunError,
    Runtime,
    shapes_in,
    spell_feed,
)
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.metrics.choice import Metrics
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.metric import Sample
from onnxkit.metrics.scoring import UNRUN, Score, Scorer
from onnxkit.metrics.tolerance import Difference, Tolerance, compare_runs, worst
from onnxkit.verify import evidence, reach
from onnxkit.verify.branches import Branch, live_branches, watching
from onnxkit.verify.claims import Approximate
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.extremes import with_extremes
from onnxkit.verify.feeds.maker import FeedMaker, narrowed
from onnxkit.verify.feeds.steering import Steering
from onnxkit.verify.workload import Single, Workload

ORIGINAL_DOES_NOT_RUN = "the original does not run"
_MOST_SAMPLE_FEEDS = 8
_FIRST_ATTENTION_OPSET = 23


@dataclass(frozen=True)
class VerificationOptions:
    """How models are compared: on which data, in which runtime, and within which tolerance."""

    feeds: Sequence[FeedSpec] = ()
    """Without any, feeds are made up."""
    runtime: Runtime = field(default_factory=Runtime)
    tolerance: Tolerance = field(default_factory=Tolerance)
    distinct_dims: bool = False
    verify_edits: bool = False
    """Whether each edit is checked alone, even if the feeds show it."""
    samples: Samples = field(default_factory=Samples)
    """Text or sound, which becomes further feeds once the model is known."""
    uses_all_samples: bool = False
    """A budget must hold on all of the samples, where a few batches do for a tolerance."""
    metrics: Metrics = field(default_factory=Metrics)
    seeks_extremes: bool = True
    """Whether made-up feeds include long ones, and images in each usual range."""
    own_rules: Collection[str] = ()
    """The names of the user's rules. No test has vouched for them, so their rewrites are always checked alone."""
    held_out: Collection[int] = ()
    """The numbers of the feeds that no pass has learnt from."""
    warnings: Sequence[str] = ()
    """What the user should know about the data that the feeds came from."""

    def checks_locally(self, rule: str) -> bool:
        """Whether this rule's rewrites are checked alone even if the feeds cover them."""
        return self.verify_edits or rule in self.own_rules

    def fitted(self, original: Executable) -> VerificationOptions:
        """These options with the text and sound made into feeds, and with the tolerance that this model needs."""
        if not self.tolerance.has_masked_scores and _returns_scores(original.model):
            return replace(self, tolerance=replace(self.tolerance, has_masked_scores=True)).fitted(original)
        if not self.samples:
            return self
        feeds = self.samples.beside(original.path).feeds_for(original.model)
        if not self.uses_all_samples:
            feeds = feeds[:_MOST_SAMPLE_FEEDS]
        return replace(self, feeds=[*self.feeds, *feeds], samples=Samples())

    def suiting(self, model: ir.Model) -> VerificationOptions:
        """The user's feeds are for the final interface. A model with another one gets made-up feeds."""
        if not self.feeds:
            return self
        maker = FeedMaker(model, self.distinct_dims)
        try:
            feeds = bind(self.feeds, model)
            for spec in feeds:
                maker.checked(spec)
        except OptionError:
            return replace(self, feeds=())
        return replace(self, feeds=feeds)


def _returns_scores(model: ir.Model) -> bool:
    """Whether an Attention gives its scores with the mask added."""
    if model.opset_imports.get("", 0) < _FIRST_ATTENTION_OPSET:
        return False
    attentions = (node for node in walk.model_nodes(model) if walk.op_name(node) == "Attention")
    return any(len(node.outputs) > 3 and node.attributes.get_int("qk_matmul_output_mode") for node in attentions)


@dataclass(frozen=True)
class ScoredRuns:
    score: Score
    ways: Sequence[Sequence[Outputs]]
    """The outputs on each feed, for each way in which the candidate ran."""
    failure: RunError | None = None
    """Why it did not run in some way."""


class Reference:
    """Runs its original once. Any number of candidates can then be held against it, one in memory at a time."""

    def __init__(
        self, conditions: VerificationOptions, workload: Workload, runs: Sequence[tuple[Feed, Outputs]] = ()
    ) -> None:
        """`runs` holds each case with the workload's outputs on it."""
        self.conditions, self.workload = conditions, workload
        self.runtime, self.tolerance = conditions.runtime, conditions.tolerance
        self.feeds = [feed for feed, _ in runs]
        self.expected = [outputs for _, outputs in runs]
        self.noise: dict[ir.DataType | None, dict[str, Difference]] = {}
        """What `measure_noise` has found so far, by the half type that it perturbed the weights in."""
        self.entered: set[int] = set()
        """The numbers of the original's bodies that ran."""
        self.small_sizes: list[dict[str, int]] = []
        """For local checks, which satisfy the inputs' demands too."""
        self.is_exhausted = False
        """Whether the original ran out of time or memory."""
        self.obstacle: str | None = None
        """Why the original does not run."""
        self.provider: str | None = None
        """The execution provider that really ran the last model."""
        self._seeded_by_name: bool | None = None
        self._kept: dict[Hashable, ScoredRuns] = {}
        self._last_errors: dict[int, float] = {}

    @classmethod
    def of(
        cls,
        original: Executable,
        conditions: VerificationOptions,
        rivals: Sequence[ir.Model] = (),
        known: Sequence[Outputs] = (),
    ) -> Reference:
        """Made-up feeds also take the sizes that the inputs of `rivals` are fixed at.

        `known` has the outputs on the first of the given feeds, which must be whole.
        """
        model, conditions = narrowed(original.model, rivals), conditions.fitted(original)
        conditions = replace(conditions, feeds=bind(conditions.feeds, model))
        maker = FeedMaker(model, conditions.distinct_dims)
        for spec in conditions.feeds:
            maker.checked(spec)
        try:
            with watching(original, conditions.runtime) as session:
                runs: list[tuple[Feed, Outputs]] = [*zip(conditions.feeds, known, strict=False)]
                runs += maker.find(session, conditions.feeds[len(known) :])
                if not conditions.feeds:
                    runs = with_extremes(maker, session, runs) if conditions.seeks_extremes else runs
                    steering = Steering(maker, session, live_branches(model, conditions.distinct_dims))
                    runs += steering.further_runs([feed for feed, _ in runs])
        except RunError as error:
            reference = cls(conditions, Single(original))
            reference.obstacle = f"{ORIGINAL_DOES_NOT_RUN}: {error}"
            if isinstance(error, DeadlineError) and not conditions.feeds:
                reference.obstacle += ", and --feed gives real data"
            reference.is_exhausted = isinstance(error, ResourceError)
        else:
            reference = cls(conditions, Single(original), runs)
            reference.provider, reference.entered = session.provider, session.entered(*reference.feeds)
        reference.small_sizes = maker.sizes.small_settings()
        return reference

    @property
    def original(self) -> Executable | None:
        """The original, if it is one model whose outputs are the reference's."""
        return self.workload.single

    def with_result(self, result: Executable) -> Workload:
        """The workload, with this model in the place of the original that passes are working on."""
        return Single(result)

    def without_feeds(self) -> Reference:
        """The same reference, for feeds that have turned out to show nothing."""
        empty = Reference(self.conditions, self.workload)
        empty.branches_not_run = []
        empty.small_sizes, empty.is_exhausted = self.small_sizes, self.is_exhausted
        return empty

    def on(self, other: Executable) -> Reference:
        """The same feeds, with another original. Raises RunError if it does not run."""
        other = other.seeded(by_name=True)
        runs = list(zip(self.feeds, other.run(self.feeds, self.runtime), strict=True))
        reference = Reference(replace(self.conditions, metrics=Metrics()), Single(other), runs)
        reference._seeded_by_name = True
        return reference

    @cached_property
    def silent_outputs(self) -> list[str]:
        """The outputs that are no evidence, because they are empty or do not respond to the feeds."""
        if self.original is None or not self.feeds:
            return []
        return evidence.constant(self.original.model, self.original.model.graph.outputs, self.feeds, self.expected)

    @cached_property
    def branches_not_run(self) -> list[Branch]:
        """The original's branches that can run, and that no feed entered."""
        live = live_branches(self.original.model, self.conditions.distinct_dims) if self.original else []
        return [branch for branch in live if branch.number not in self.entered]

    def uncovered(self, model: ir.Model, inner: Collection[str] = ()) -> set[ir.Node]:
        """The nodes of a copy of the original that neither the outputs nor these inner tensors are evidence for."""
        ends = [value for value in walk.own_values(model.graph) if value.name in inner]
        if self.feeds:
            ends += [value for value in model.graph.outputs if value.name not in self.silent_outputs]
        return reach.uncovered(model, ends, live_branches(model, self.conditions.distinct_dims), self.entered)

    def has_budget(self, claim: Approximate) -> bool:
        """Whether the metrics alone judge the claim. Half precision is otherwise held to a tolerance."""
        return bool(claim.is_deployed or claim.half is None or (claim.max_error and self.conditions.metrics))

    def has_made_up_feeds(self, claim: Approximate) -> bool:
        return claim.is_on_made_up_data or not self.conditions.feeds

    def describe_difference(self, name: str, result: Workload, runs: Sequence[Outputs], tolerance: Tolerance) -> str:
        """The start of a sentence which says that this output is out of tolerance, and where if that helps."""
        differs = self.workload.differs.format(name)
        other = self.workload.outputs_name or result.outputs_name
        if not other:
            return differs
        for feed, expected, actual in zip(self.feeds, self.expected, runs, strict=True):
            if not compare_runs([expected], [actual], tolerance, Layouts())[name].passed:
                return f"{differs} from {other} at {spell_feed(shapes_in(feed))}"
        return f"{differs} from {other}"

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

    def measure(self, candidate: Workload, claim: Approximate, limit: float = math.inf) -> ScoredRuns:
        """A half model counts by the worse of two runs: really rounded, and as it is.

        The last candidate within the budget is remembered, since a search's choice is what is judged in the end.
        It is given up at a feed that puts it past `limit`, and then has no outputs.
        """
        key = (claim.half, *(model.fingerprint for model in candidate.models.values())) if claim.chosen_by else None
        if key in self._kept:
            return self._kept[key]
        ways = [] if claim.half is None else [candidate.rounded(claim.half)]
        # The reference evaluator ignores `stash_type`, and so overflows where the specification forbids it.
        if not ways or self.provider != REFERENCE:
            ways.append(candidate)
        runs, scores, failure = [], [], None
        for way in ways:
            try:
                score, outputs = self._scored(way, claim.is_deployed, limit)
            except RunError as error:
                failure = error.with_traceback(None)  # whose frames would keep the session alive
                continue
            if outputs is None:
                return ScoredRuns(score, [])
            runs.append(outputs)
            scores.append(score)
        found = ScoredRuns(max(scores, key=lambda score: score.error, default=UNRUN), runs, failure)
        figure = found.score.upper_bound if self._kept else found.score.error
        if key is not None and figure <= self.allowance(claim.max_error or math.inf):
            self._kept.clear()
            self._kept[key] = found
        return found

    def score(self, runs: Sequence[Outputs], known: Sequence[Sequence[Sample]] = ()) -> Score:
        """`known` has the scorer's samples on these runs, if they have been taken already."""
        return self.scorer.score(runs, known)

    def differences(self, found: ScoredRuns) -> dict[str, Difference]:
        by_way = [compare_runs(self.expected, runs, self.tolerance, self.layouts) for runs in found.ways]
        return {name: worst(way[name] for way in by_way) for name in self.expected[0]}

    def run(self, candidate: Workload, optimize: bool = False) -> list[Outputs]:
        """The candidate's outputs on each feed. Raises RunError if it does not run."""
        return list(self._each_run(candidate, range(len(self.feeds)), optimize))

    def _scored(self, candidate: Workload, optimize: bool, limit: float) -> tuple[Score, list[Outputs] | None]:
        """There are no outputs if some feeds put it past the limit. The likeliest to do so run first."""
        order = list(range(len(self.feeds)))
        are_runs_independent = self.original is not None and not self.original.random_outputs
        if limit < math.inf and are_runs_independent and self.scorer.judges_the_worst_feed:
            order.sort(key=lambda index: (-self._last_errors.get(index, 0.0), index not in self.conditions.held_out))
        outputs: dict[int, Outputs] = {}
        samples: dict[int, list[Sample]] = {}
        for run, index in zip(self._each_run(candidate, order, optimize), order, strict=True):
            outputs[index], samples[index] = run, self.scorer.samples(index, run)
            self._last_errors[index] = self.scorer.on_one_feed(samples[index])
            if limit < math.inf and (stopped := self.scorer.beyond([*samples.values()], limit)) is not None:
                return stopped, None
        runs = [outputs[index] for index in sorted(order)]
        return self.score(runs, [samples[index] for index in sorted(order)]), runs

    def _each_run(self, candidate: Workload, order: Sequence[int], optimize: bool) -> Iterator[Outputs]:
        candidate = self.comparable(candidate)
        try:
            yield from candidate.each_run([self.feeds[index] for index in order], self.runtime, optimize)
        except RunError as error:
            error.feed = order[error.feed] if error.is_loaded else error.feed
            raise
        finally:
            self.provider = candidate.provider or self.provider

    def comparable(self, candidate: Workload) -> Workload:
        """The candidate with its randomness pinned as the original's is."""
        drawn = self.original.random_outputs if self.original else []
        if not drawn:
            return candidate
        if candidate.single is None:  # two parts of a chain may use one name
            by_name = Counter(candidate.random_outputs) <= Counter(drawn)
        else:
            by_name = set(candidate.random_outputs) <= set(drawn)

        def seeded(model: Executable) -> Executable:
            return model.seeded(by_name)

        if by_name != self._seeded_by_name:
            self._seeded_by_name, self.workload = by_name, self.workload.changed(seeded)
            self.expected = self.workload.run(self.feeds, self.runtime)
            vars(self).pop("scorer", None)
        return candidate.changed(seeded)
