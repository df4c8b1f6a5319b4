"""A run of exact passes, which is verified against its own start, and bisected if it is wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.io.copy import copy
from onnxkit.passes import Context, Pass
from onnxkit.rewrite.record import EditCounter, EditSketch, StopAfter, StoppedError, Tally
from onnxkit.shapes.annotate import forget_shapes
from onnxkit.terminal import progress
from onnxkit.verify.claims import Exact
from onnxkit.verify.coverage import Coverage
from onnxkit.verify.decisions import fault_before_decisions
from onnxkit.verify.emulation import with_rounding
from onnxkit.verify.executable import Executable
from onnxkit.verify.inner import Inner, compare_inner
from onnxkit.verify.local.audit import Audit, mark_unshown
from onnxkit.verify.local.check import LocalCheck
from onnxkit.verify.reference import Conditions, Reference
from onnxkit.verify.verdicts import Verification


@dataclass
class Stretch:
    start: Callable[[], ir.Model]
    """Gives a fresh copy of the model before it."""
    half: ir.DataType | None = None
    """The type that an earlier pass converted that model to."""
    passes: list[Pass] = field(default_factory=list)
    """Those that changed something."""
    edits: Counter[str] = field(default_factory=Counter)
    """By rule."""
    end: ir.Model | None = None
    """None for the last stretch, which ends in the result."""
    audit: Audit | None = None
    """Under --verify-edits, it has checked each edit as it was made."""

    def own_verdict(self, result: ir.Model, conditions: Conditions) -> Verification:
        """For a stretch that starts from a lossy pass's result."""
        tolerance = replace(conditions.tolerance, computes_in=self.half.name.lower() if self.half else None)
        try:
            reference = Reference.of(self._runnable(self.start()), replace(conditions, tolerance=tolerance))
        except OptionError as error:  # the lossy pass is at fault, which the verdict on the whole will say
            return Verification("skipped", str(error))
        return self.verdict(reference, self._runnable(self.end or result), conditions)

    def verdict(self, reference: Reference, end: Executable, conditions: Conditions) -> Verification:
        """It passes only if each edit was shown, end to end or locally."""
        if (verification := reference.judge(end, Exact())).status == "failed":
            culprit = self.culprit(
                conditions, lambda it: reference.judge(self._runnable(it), Exact()).status != "failed"
            )
            return verification.noting(culprit, ". ")
        if failure := _failure(verification, self.audit):
            return failure
        if verification.status == "skipped":  # so the feeds have shown nothing
            return self._audited(verification, reference.without_feeds(), Inner())
        if self.edits and (fault := fault_before_decisions(reference, end)):
            culprit = self.culprit(conditions, lambda it: not fault_before_decisions(reference, self._runnable(it)))
            return replace(verification, status="failed", reason=fault).noting(culprit, ". ")
        if not (reference.silent_outputs or reference.branches_not_run):
            count = self.edits.total()
            return replace(verification, coverage=self.audit.coverage() if self.audit else Coverage(count, count))
        inner = compare_inner(reference, end, Exact()) if reference.silent_outputs and self.edits else Inner()
        verification = self._audited(verification, reference, inner)
        if verification.status == "failed" or not inner.failure:
            return verification
        culprit = self.culprit(conditions, lambda it: not compare_inner(reference, self._runnable(it), Exact()).failure)
        return replace(verification, status="failed", reason=inner.failure).noting(culprit, ". ")

    def _audited(self, verification: Verification, reference: Reference, inner: Inner) -> Verification:
        """Make the edits again, and check those that the reference's feeds have not shown."""
        model, conditions = self.start(), reference.conditions
        check = self.audit.check if self.audit else LocalCheck(conditions, reference.small_sizes)
        audit = Audit(check, conditions.verify_edits, mark_unshown(model, reference, inner.agreeing))
        counter = EditCounter()
        with walk.collector_paused():
            for step in self.passes:
                step.run(model, Context(conditions, auditors=[audit, counter]))
        for rule, count in (self.edits - counter.counts).items():
            audit.missed(rule, count)
        if failure := _failure(verification, audit):
            return failure
        coverage = replace(
            audit.coverage(),
            branches_not_run=[str(branch) for branch in reference.branches_not_run],
            silent_outputs=reference.silent_outputs,
        )
        verification = replace(verification, coverage=coverage)
        if coverage.unshown:
            first, cause = coverage.unshown[0], coverage.gap() or verification.reason
            flag = "--feed gives real data" if verification.provider else "--custom-op-library loads kernels"
            reason = f"{cause}; an edit by {first.rule} cannot be checked alone, because {first.reason}; {flag}"
            return replace(verification, status="skipped", reason=reason)
        if verification.status == "skipped" and coverage.edits and not reference.is_exhausted:
            return replace(
                verification, status="passed", reason=f"each edit was checked alone, since {verification.reason}"
            )
        return verification

    def culprit(self, conditions: Conditions, is_right: Callable[[ir.Model], bool]) -> str:
        """A sentence that names the first wrong pass, and within it the first wrong edit."""

        def is_right_unlabelled(model: ir.Model) -> bool:
            forget_shapes(model.graph)
            return is_right(model)

        model = self.start()
        for step in self.passes if is_right_unlabelled(copy(model)) else ():
            before, tally = copy(model), Tally()
            step.run(model, Context(conditions, listeners=[tally]))
            if is_right_unlabelled(copy(model)):
                continue
            if (edit := _first_wrong_edit(step, before, conditions, tally.edits, is_right_unlabelled)) is None:
                return f"No rewrite rule is at fault, but {step.name}."
            return _blaming(edit)
        return "No rewrite rule is at fault."

    def _runnable(self, model: ir.Model) -> Executable:
        """With real rounding, since a runtime that widens half types gives other results for equal models."""
        return Executable(with_rounding(model, self.half) if self.half else model)


def _failure(verification: Verification, audit: Audit | None) -> Verification | None:
    if audit is None or audit.wrong is None:
        return None
    edit, reason = audit.wrong
    return replace(verification, status="failed", reason=f"checked alone, {reason}. {_blaming(edit)}")


def _blaming(edit: EditSketch) -> str:
    if " " in edit.rule:  # a conversion, which is no rule
        return f"The first wrong edit is by {str(edit).removeprefix('rule ')}."
    return f"The first wrong edit is by {edit}; --skip {edit.rule} avoids it."


def _first_wrong_edit(
    step: Pass, start: ir.Model, conditions: Conditions, edits: int, is_right: Callable[[ir.Model], bool]
) -> EditSketch | None:
    """By replaying fewer and fewer of them."""
    culprit, right, wrong = None, 0, edits + 1
    with progress("finding the wrong edit", wrong.bit_length(), "run") as bar:
        while wrong - right > 1:
            middle, model, last = (right + wrong) // 2, copy(start), None
            try:
                step.run(model, Context(conditions, listeners=[StopAfter(middle)]))
            except StoppedError as stop:
                last = stop.last
            if is_right(model):
                right = middle
            else:
                wrong, culprit = middle, last
            bar.update()
    return culprit
