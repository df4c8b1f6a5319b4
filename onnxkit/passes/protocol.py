"""What a pass is, what it is given, and what it gives back."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import onnx_ir as ir

from onnxkit.data.feeds import FeedSpec
from onnxkit.engines.session import Outputs
from onnxkit.metrics.scoring import Score
from onnxkit.report.section import Section
from onnxkit.report.summary import Summary
from onnxkit.rewrite import Listener
from onnxkit.rewrite.record import Refusal
from onnxkit.verify.claims import Approximate, Claim, Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import Finding
from onnxkit.verify.reference import Reference, VerificationOptions
from onnxkit.workloads.decode.generation import Generation
from onnxkit.workloads.decode.wiring import ModelChain


@dataclass(frozen=True)
class Outcome:
    """What a pass has done to a model."""

    changed: bool
    claim: Claim = field(default_factory=Exact)
    section: Section | None = None
    """The pass's part of the report."""
    warnings: Sequence[str] = ()
    refusals: Sequence[Refusal] = ()
    findings: Sequence[Finding] = ()
    """What the pass itself knows to be wrong or unproved. It counts towards the verdict."""
    replay: Sequence[Pass] = ()
    """For an exact pass that searches: passes that make the same change again. The search for a fault runs those."""
    hints: Sequence[str] = ()
    """What other options would gain."""
    details: object = None
    """For the function that ran the pass. The runner does not look at it."""


class Pass(ABC):
    """A change to one model. It holds only its options, so that it can run again, on a copy or to find a fault."""

    name: ClassVar[str] = ""
    """What messages call the pass. By default they use the name of its class."""
    is_edit: ClassVar[bool] = False
    """Whether its claim is `Remapped` or `Resized`. What follows is then held against its result."""
    is_lossy: ClassVar[bool] = False
    """Whether its claim may be `Approximate`. The runner then keeps the model from both sides of it."""
    reports_rewrites: ClassVar[bool] = False
    """Whether it tells the context's listeners of each change. Otherwise all its work counts as one rewrite."""

    def __str__(self) -> str:
        return self.name or type(self).__name__

    @property
    def follows_lowering(self) -> bool:
        """For a lossy pass, whether what the target lacks is lowered before it as well as after."""
        return True

    def resolve(self, model: ir.Model) -> None:  # noqa: B027 (most passes are given no names)
        """Look up the user's names in the input, before any pass has run, and leave inherited marks for `run`."""

    @abstractmethod
    def run(self, model: ir.Model, context: Context) -> Outcome:
        """Edit the model in place."""


@dataclass(frozen=True)
class BundleOutcome:
    """The models that a bundle pass has made, and how they are held against those that it was given."""

    models: Mapping[str, ir.Model]
    """By their file names."""
    examine: Callable[[Mapping[str, Executable], VerificationOptions], list[Finding]]
    """Verifies the new models, which it is given as they are written."""
    describe: Callable[[Mapping[str, Summary]], Section]
    """Makes the pass's part of the report, from the summaries of the new models."""
    warnings: Sequence[str] = ()
    findings: Sequence[Finding] = ()
    """What the pass itself knows to be wrong. It counts even if verification is off."""
    chains: Mapping[ModelChain, ModelChain] = field(default_factory=dict)
    """For models that generated together, those that do now. These are verified by generating."""


class BundlePass(ABC):
    """A change to which models there are, such as joining or cutting them."""

    @abstractmethod
    def run(self, models: Mapping[str, Executable]) -> BundleOutcome:
        """Make new models of these, which must stay as they are. The passes that follow run on each new one."""


@dataclass
class Context:
    """What a pass knows of the run that it is part of."""

    conditions: VerificationOptions
    originals: list[Callable[[], Executable]] = field(default_factory=list)
    """The float original, and then stand-ins for one that the runtime cannot load."""
    listeners: Sequence[Listener] = ()
    """They hear of the rewrites that rules make."""
    check_listeners: Sequence[Listener] = ()
    """They also hear of the steps of a conversion, after which the model is not yet valid."""
    cleanup: Sequence[Pass] = ()
    """The exact passes that follow the current one."""
    claim: Approximate | None = None
    """The claim of the lossy passes so far."""
    generation: Generation | None = None
    """If the model generates, what the originals have generated. The model's error is measured on that."""
    _known: Sequence[Outputs] = ()
    _has_stand_in: bool = False
    _reference: Reference | None = None

    @property
    def is_trial(self) -> bool:
        """Whether the pass runs on a candidate or a copy, whose outcome is not reported."""
        return not self.originals

    @property
    def reference(self) -> Reference:
        """Every lossy pass measures against this one, so that their errors add up."""
        if self.generation is not None:
            return self.generation
        if self._reference is None:
            for index, original in enumerate(self.originals):
                self._reference = Reference.of(original(), self.conditions, known=self._known)
                self._has_stand_in = index > 0
                if self._reference.obstacle is None:
                    break
        assert self._reference is not None
        return self._reference

    def measures_original(self, conditions: VerificationOptions) -> bool:
        """Whether `reference` is the original alone, run under these conditions."""
        if self.conditions is not conditions or self.generation is not None:
            return False
        return self.reference.obstacle is None and not self._has_stand_in

    def measure_on(
        self, feeds: Sequence[FeedSpec], held_out: Collection[int] = (), known: Sequence[Outputs] = ()
    ) -> None:
        """From now on, measure errors on these feeds. `held_out` has the indices of those that no pass learns from.

        `known` has the float model's outputs on the first feeds, which then need no further run.
        """
        self.conditions = replace(self.conditions, feeds=feeds, held_out=held_out)
        self._reference, self._known = None, known

    def error(self, candidate: ir.Model, claim: Approximate) -> float:
        """What the final verdict will measure if the current pass chooses this candidate, which is used up."""
        return self.score(self.finished(candidate), claim).error

    def score(self, finished: Executable, claim: Approximate, limit: float = math.inf) -> Score:
        """The error of a finished candidate. Measuring stops at a feed that puts it past `limit`."""
        total_claim = self.claim.then(claim) if self.claim else claim
        return self.reference.measure(self.reference.with_result(finished), total_claim, limit).score

    def finished(self, candidate: ir.Model) -> Executable:
        """The candidate, edited in place into what would be written if the current pass chose it."""
        for step in self.cleanup:
            step.run(candidate, Context(self.conditions))
        return Executable(candidate)
