"""An edit that the user asked for, between the models before and after it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

import onnx_ir as ir

from onnxkit.metrics.tolerance import Difference
from onnxkit.passes.stretch import Stretch
from onnxkit.report.section import Section, Table
from onnxkit.verify import remapping, resizing
from onnxkit.verify.checker import check
from onnxkit.verify.claims import Remapped, Resized
from onnxkit.verify.coverage import Coverage
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Conditions, Reference
from onnxkit.verify.verdicts import Verification


@dataclass
class EditStage:
    name: str
    claim: Remapped | Resized
    lead_in: Stretch
    """The exact passes since the last edit, which end in the model before this one."""
    before: Callable[[], Executable]
    after: ir.Model
    moved: dict[str, Difference] | None = None
    """How far a deliberate change has moved the outputs, once that is measured."""

    def verdicts(self, conditions: Conditions) -> list[Verification]:
        before, after, found = self.before(), Executable(self.after), []
        if self.lead_in.passes:
            found.append(self.lead_in.own_verdict(before.model, conditions.suiting(before.model)))
        if isinstance(self.claim, Resized):
            own = resizing.verdict(before, after, self.claim, conditions)
        else:
            own = remapping.verdict(before, after, self.claim, conditions)
            self.moved = own.outputs if self.claim.stand_ins == "differ" else None
        if own.status == "passed" and self.claim.guesses:
            own = replace(own, status="skipped", reason=f"a guess is left unchecked: {self.claim.guesses[0]}")
        return [*found, own if own.status == "passed" else replace(own, reason=f"after {self.name}, {own.reason}")]

    def ran(self, conditions: Conditions) -> bool:
        """Whether the model did before this edit."""
        before = self.before()
        return Reference.of(before, conditions.suiting(before.model)).obstacle is None

    def checker_fault(self) -> str | None:
        """A new one. Choosing tensors of unknown rank gives one that runtimes do not mind."""
        if isinstance(self.claim, Remapped) and not (self.claim.adapters or self.claim.stand_ins):
            return None
        fault = check(self.after).new_since(lambda: check(self.before().model))
        return fault and f"after {self.name}, the model fails the ONNX checker: {fault}"


def joined(edits: Sequence[Verification], rest: Verification, may_pass_alone: bool) -> Verification:
    """The verdict on a run, from those on its edits and on what follows them."""
    if not edits or rest.status == "failed":
        return rest
    coverage = Coverage.total([rest.coverage or Coverage(), *(it.coverage for it in edits if it.coverage)])
    if (doubt := next((it for it in edits if it.status == "skipped"), None)) is not None:
        return replace(rest, status="skipped", reason=doubt.reason, coverage=coverage)
    if rest.status == "skipped" and may_pass_alone and rest.coverage and not rest.coverage.edits:
        return replace(
            rest, status="passed", reason=f"each edit was checked alone, since {rest.reason}", coverage=coverage
        )
    return replace(rest, coverage=coverage)


def movements(stages: Sequence[EditStage]) -> list[Section]:
    moved = [(stage.name, name, it) for stage in stages for name, it in (stage.moved or {}).items()]
    rows = [[edit, name, it.mismatch or f"{it.max_abs_error:.3g}", f"{it.relative_l2:.3g}"] for edit, name, it in moved]
    table = Table(["edit", "output", "largest change", "relative L2"], rows)
    data = {"outputs": [{"edit": edit, "output": name, **asdict(it)} for edit, name, it in moved]}
    return [Section("moved", "the outputs moved, as the edits are meant to", tables=[table], data=data)] * bool(moved)
