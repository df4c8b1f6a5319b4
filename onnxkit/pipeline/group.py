"""A group of exact passes, which is verified against its own start, and bisected if it is wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.io.copy import copy
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.rewrite import Edit, Listener
from onnxkit.rewrite.record import EditSketch, StopAfter, StoppedError, Tally
from onnxkit.shapes.annotate import forget_shapes
from onnxkit.terminal import progress
from onnxkit.verify.checks import examine
from onnxkit.verify.claims import Exact
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.emulation import with_rounding
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import Finding, Inconclusive
from onnxkit.verify.local.audit import Audit, blame
from onnxkit.verify.reference import Reference, VerificationOptions
from onnxkit.verify.workload import Single


def run_pass(step: Pass, model: ir.Model, context: Context) -> Outcome:
    """Run a pass. The checks hear of its change even if the pass does not tell them."""
    outcome = step.run(model, context)
    if outcome.changed and isinstance(outcome.claim, Exact) and not step.reports_rewrites:
        for listener in context.check_listeners:
            listener.committed(Edit(str(step)))
    return outcome


@dataclass
class PassGroup:
    """The exact passes between two edits or lossy passes. To the checks, they are the `Rewrites` of a comparison."""

    start: Callable[[], ir.Model]
    """Gives a fresh copy of the model before the passes."""
    conditions: VerificationOptions
    half: ir.DataType | None = None
    """The type that an earlier pass converted the model to."""
    audit: Audit | None = None
    """The local checks that follow the rewrites as they are made."""
    passes: list[Pass] = field(default_factory=list)
    """The passes that changed something."""
    counts: Counter[str] = field(default_factory=Counter)
    """How many rewrites each rule made."""
    end: ir.Model | None = None
    """The model after the passes, if a lossy pass follows."""

    def examine(self, reference: Reference, end: Executable) -> list[Finding]:
        """Hold the model after the passes against a reference of the model before them."""
        return examine(Comparison(reference, Single(end), rewrites=self))

    def examine_alone(self, end: ir.Model, conditions: VerificationOptions) -> list[Finding]:
        """Like `examine`, for a group whose start nothing else needs a reference of."""
        half_name = self.half.name.lower() if self.half else None
        conditions = replace(conditions, tolerance=replace(conditions.tolerance, computes_in=half_name))
        try:
            reference = Reference.of(self._runnable(self.start()), conditions)
        except OptionError as error:  # the lossy pass before it is at fault, which the check of the whole will say
            return [Inconclusive(str(error))]
        return self.examine(reference, self._runnable(end))

    def replay(self, model: ir.Model, listeners: Sequence[Listener]) -> None:
        with walk.collector_paused():
            for step in self.passes:
                run_pass(step, model, Context(self.conditions, check_listeners=listeners))

    def culprit(self, is_right: Callable[[Executable], bool]) -> str:
        return self.bisect(lambda model: is_right(self._runnable(model)))

    def bisect(self, is_right: Callable[[ir.Model], bool]) -> str:
        """A sentence that names the first wrong pass, and within it the first wrong rewrite."""

        def is_right_without_shapes(model: ir.Model) -> bool:
            forget_shapes(model.graph)  # halfway through the rewriting, stored shapes may be stale
            return is_right(model)

        model = self.start()
        if is_right_without_shapes(copy(model)):
            for step in self.passes:
                before, tally = copy(model), Tally()
                step.run(model, Context(self.conditions, listeners=[tally]))
                if not is_right_without_shapes(copy(model)):
                    rewrite = self._first_wrong_rewrite(step, before, tally.edits, is_right_without_shapes)
                    return f"No rewrite rule is at fault, but {step}." if rewrite is None else blame(rewrite)
        return "No rewrite rule is at fault."

    def _first_wrong_rewrite(
        self, step: Pass, start: ir.Model, count: int, is_right: Callable[[ir.Model], bool]
    ) -> EditSketch | None:
        """Replay the pass, and stop it after fewer and fewer of its `count` rewrites."""
        culprit, right, wrong = None, 0, count + 1
        with progress("finding the wrong edit", wrong.bit_length(), "run") as bar:
            while wrong - right > 1:
                middle = (right + wrong) // 2
                model, last = copy(start), None
                try:
                    step.run(model, Context(self.conditions, listeners=[StopAfter(middle)]))
                except StoppedError as stop:
                    last = stop.last
                if is_right(model):
                    right = middle
                else:
                    wrong, culprit = middle, last
                bar.update()
        return culprit

    def _runnable(self, model: ir.Model) -> Executable:
        """A half model gets real rounding, since a runtime that widens it gives other results for equal models."""
        return Executable(with_rounding(model, self.half) if self.half else model)
