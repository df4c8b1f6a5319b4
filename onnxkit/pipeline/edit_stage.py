"""An edit that the user asked for, between the models before and after it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field

import onnx_ir as ir

from onnxkit.metrics.tolerance import Difference
from onnxkit.pipeline.group import PassGroup
from onnxkit.report.section import Section, Table
from onnxkit.verify.bounding import examine_bounded
from onnxkit.verify.checker import check
from onnxkit.verify.claims import Bounded, EditClaim, Remapped, Resized, Retyped
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import Finding, Gap, Measured, is_clear, reworded, without
from onnxkit.verify.outputs import differences_in
from onnxkit.verify.reference import Reference, VerificationOptions
from onnxkit.verify.remapping import examine_remapped
from onnxkit.verify.resizing import examine_resized
from onnxkit.verify.retyping import examine_retyped


@dataclass
class EditStage:
    name: str
    claim: EditClaim
    lead_in: PassGroup
    """The exact passes since the last edit, which end in the model before this one."""
    before: Callable[[], Executable]
    after: ir.Model
    moved: Mapping[str, Difference] = field(default_factory=dict)
    """How far a deliberate change has moved the outputs, once that is measured."""

    @property
    def guesses(self) -> Sequence[str]:
        return () if isinstance(self.claim, (Bounded, Retyped)) else self.claim.guesses

    def examine(self, conditions: VerificationOptions) -> list[Finding]:
        """The findings on the edit and its lead-in. They have no measurements, since a report's are of the result."""
        before = self.before()
        findings: list[Finding] = []
        if self.lead_in.passes:
            findings += self.lead_in.examine_alone(before.model, conditions.suiting(before.model))
        own = self._examine_claim(before, conditions)
        if self.guesses and is_clear(own):
            own.append(Gap(f"a guess is left unchecked: {self.guesses[0]}"))
        findings += reworded(own, before=f"after {self.name}, ")
        return without(Measured, findings)

    def _examine_claim(self, before: Executable, conditions: VerificationOptions) -> list[Finding]:
        after = Executable(self.after)
        if isinstance(self.claim, Resized):
            return examine_resized(before, after, self.claim, conditions)
        if isinstance(self.claim, Bounded):
            return examine_bounded(before, after, self.claim, conditions)
        if isinstance(self.claim, Retyped):
            return examine_retyped(before, after, self.claim, conditions)
        findings = examine_remapped(before, after, self.claim, conditions)
        if self.claim.stand_ins == "differ":
            self.moved = differences_in(findings)
        return findings

    def ran_before(self, conditions: VerificationOptions) -> bool:
        """Whether the model ran before this edit."""
        before = self.before()
        return Reference.of(before, conditions.suiting(before.model)).obstacle is None

    def checker_fault(self) -> str | None:
        """A complaint of the checker that is new with this edit."""
        if isinstance(self.claim, Remapped) and not (self.claim.adapters or self.claim.stand_ins):
            return None  # choosing tensors of unknown rank gives one that runtimes do not mind
        fault = check(self.after).new_since(lambda: check(self.before().model))
        return fault and f"after {self.name}, the model fails the ONNX checker: {fault}"


def movement_section(stages: Sequence[EditStage]) -> Section | None:
    """The part of the report that says how far deliberate changes have moved the outputs."""
    rows, entries = [], []
    for stage in stages:
        for output, moved in stage.moved.items():
            largest = moved.mismatch or f"{moved.max_abs_error:.3g}"
            rows.append([stage.name, output, largest, f"{moved.relative_l2:.3g}"])
            entries.append({"edit": stage.name, "output": output, **asdict(moved)})
    if not rows:
        return None
    table = Table(["edit", "output", "largest change", "relative L2"], rows)
    return Section("moved", "the outputs moved, as the edits are meant to", tables=[table], data={"outputs": entries})
