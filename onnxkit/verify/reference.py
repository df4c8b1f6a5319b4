"""What results are measured against: feeds, and the outputs that are right for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.runtime.session import REFERENCE, DeadlineError, Feed, Outputs, RunError, Runtime
from onnxkit.verify import verdicts
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.difference import Difference, Tolerance, compare_runs, error_of, worst
from onnxkit.verify.emulation import with_rounding
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker, FeedSpec, narrowed
from onnxkit.verify.verdicts import Verification


@dataclass(frozen=True)
class Conditions:
    """Under which models are compared."""

    feeds: Sequence[FeedSpec] = ()
    """Without any, feeds are made up."""
    runtime: Runtime = field(default_factory=Runtime)
    tolerance: Tolerance = field(default_factory=Tolerance)
    distinct_dims: bool = False


class Reference:
    """Runs its original once. Any number of candidates can then be held against it, one in memory at a time."""

    def __init__(self, conditions: Conditions, runs: Sequence[tuple[Feed, Outputs]] = (), name: str = "") -> None:
        """From runs of something that is no ONNX model, and goes by this name."""
        self.runtime, self.tolerance, self.name = conditions.runtime, conditions.tolerance, name
        self.feeds, self.expected = [feed for feed, _ in runs], [outputs for _, outputs in runs]
        self.original: Executable | None = None
        self.obstacle: str | None = None
        """Why the original does not run."""
        self.provider: str | None = None
        """The one that really ran the last model."""
        self._seeded_by_name: bool | None = None

    @classmethod
    def of(cls, original: Executable, conditions: Conditions, rivals: Sequence[ir.Model] = ()) -> Reference:
        """Made-up feeds also take the sizes that the inputs of `rivals` are fixed at."""
        maker, reference = FeedMaker(narrowed(original.model, rivals), conditions.distinct_dims), cls(conditions)
        for spec in conditions.feeds:
            maker.checked(spec)
        try:
            with original.opened(conditions.runtime) as session:
                reference = cls(conditions, maker.find(session, conditions.feeds))
                reference.provider = session.provider
        except RunError as error:
            is_made_up = isinstance(error, DeadlineError) and not conditions.feeds
            reference.obstacle = f"the original does not run: {error}" + ", and --feed gives real data" * is_made_up
        reference.original = original
        return reference

    def judge(self, candidate: Executable, claim: Exact | Approximate) -> Verification:
        if self.obstacle is not None:
            return Verification("skipped", self.obstacle)
        if isinstance(claim, Exact):
            return verdicts.exact(self, candidate, self.tolerance)
        return (verdicts.within_budget if claim.quantized_by else verdicts.in_half)(self, candidate, claim)

    def error(self, candidate: Executable, claim: Approximate) -> float:
        """The one number that a budget bounds."""
        return max(map(error_of, self.measure(candidate, claim)))

    def measure(self, candidate: Executable, claim: Approximate) -> list[dict[str, Difference]]:
        """For each feed and output. A half model counts by the worse of two runs: really rounded, and as it is."""
        ways = [] if claim.half is None else [Executable(with_rounding(candidate.model, claim.half))]
        # The reference evaluator ignores `stash_type`, and so overflows where the specification forbids it.
        ways += [] if ways and self.provider == REFERENCE else [candidate]
        runs, failure = [], ""
        for way in ways:
            try:
                runs.append(self.run(way, optimize=claim.quantized_by is not None))
            except RunError as error:
                failure = f"it does not run: {error}"
        found = [
            [compare_runs([want], [run[index]], self.tolerance) for run in runs]
            or [dict.fromkeys(want, Difference(False, mismatch=failure))]
            for index, want in enumerate(self.expected)
        ]
        return [{name: worst(way[name] for way in each) for name in each[0]} for each in found]

    def run(self, candidate: Executable, optimize: bool = False) -> list[Outputs]:
        """Its outputs on each feed. Raises RunError if it does not run."""
        candidate = self.comparable(candidate)
        with candidate.opened(self.runtime, optimize) as session:
            self.provider = session.provider
            runs: list[Outputs] = []
            try:
                runs.extend(session.run(candidate.adapted(feed)) for feed in self.feeds)
            except RunError as error:
                error.feed = len(runs)
                raise
        return runs

    def comparable(self, candidate: Executable) -> Executable:
        """The candidate with its randomness pinned as the original's is."""
        if self.original is None or not (drawn := self.original.random_outputs):
            return candidate
        by_name = set(candidate.random_outputs) <= set(drawn)
        if by_name != self._seeded_by_name:
            self._seeded_by_name, self.original = by_name, self.original.seeded(by_name)
            self.expected = self.original.run(self.feeds, self.runtime)
        return candidate.seeded(by_name)
