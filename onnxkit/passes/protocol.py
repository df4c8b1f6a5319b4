"""What a pass is, what it is given, and what it gives back."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import onnx_ir as ir

from onnxkit.data.feeds import FeedSpec
from onnxkit.metrics.scoring import Score
from onnxkit.report.section import Section
from onnxkit.rewrite import Listener
from onnxkit.rewrite.record import Refusal
from onnxkit.verify.claims import Approximate, Claim
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Conditions, Reference


@dataclass(frozen=True)
class Outcome:
    changed: bool
    claim: Claim
    section: Section | None = None
    """The pass's part of the report."""
    warnings: Sequence[str] = ()
    refusals: Sequence[Refusal] = ()


class Pass(ABC):
    """It holds only its options, so that it can run again, on a copy or to find a fault."""

    name: ClassVar[str]
    is_edit: ClassVar[bool] = False
    """Whether its claim is `Remapped` or `Resized`. What follows is then held against its result."""
    is_lossy: ClassVar[bool] = False
    """Whether its claim may be `Approximate`. The runner then keeps the model from both sides of it."""

    def __str__(self) -> str:
        return self.name

    def resolve(self, model: ir.Model) -> None:  # noqa: B027 (most passes are given no names)
        """Look up the user's names in the input, before any pass has run, and leave inherited marks for `run`."""

    @abstractmethod
    def run(self, model: ir.Model, context: Context) -> Outcome:
        """Edit the model in place."""


@dataclass
class Context:
    conditions: Conditions
    originals: list[Callable[[], Executable]] = field(default_factory=list)
    """The float original, and then stand-ins for one that the runtime cannot load."""
    listeners: Sequence[Listener] = ()
    auditors: Sequence[Listener] = ()
    """Listeners that also hear of a conversion's edits, after which the model is not yet valid."""
    tidying: Sequence[Pass] = ()
    """The exact passes that follow the current one."""
    claim: Approximate | None = None
    """Of the lossy passes so far."""
    _has_stand_in: bool = False
    _reference: Reference | None = None

    @property
    def reference(self) -> Reference:
        """Every lossy pass measures against this one, so that their errors add up."""
        if self.conditions.workload is not None:
            return self.conditions.workload
        if self._reference is None:
            for index, original in enumerate(self.originals):
                self._reference, self._has_stand_in = Reference.of(original(), self.conditions), index > 0
                if self._reference.obstacle is None:
                    break
        assert self._reference is not None
        return self._reference

    def measures_original(self, conditions: Conditions) -> bool:
        """Whether `reference` is the original itself, run under these conditions."""
        is_own = self.conditions is conditions and conditions.workload is None
        return is_own and self.reference.obstacle is None and not self._has_stand_in

    def measure_on(self, feeds: Sequence[FeedSpec], held_out: Collection[int] = ()) -> None:
        self.conditions, self._reference = replace(self.conditions, feeds=feeds, held_out=held_out), None

    def error(self, candidate: ir.Model, claim: Approximate) -> float:
        """What the final verdict will measure if the current pass chooses this candidate, which is used up."""
        return self.score(self.finished(candidate), claim).error

    def score(self, finished: Executable, claim: Approximate, limit: float = math.inf) -> Score:
        return self.reference.measure(finished, self.claim.then(claim) if self.claim else claim, limit).score

    def finished(self, candidate: ir.Model) -> Executable:
        """The candidate, edited in place into what would be written if the current pass chose it."""
        for step in self.tidying:
            step.run(candidate, Context(self.conditions))
        return Executable(candidate)
