"""A run of exact passes, which is verified against its own start, and bisected if it is wrong."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.io.copy import copy
from onnxkit.passes import Context, Pass
from onnxkit.rewrite.record import EditSketch, StopAfter, StoppedError, Tally
from onnxkit.shapes.annotate import forget_shapes
from onnxkit.terminal import progress
from onnxkit.verify.claims import Exact
from onnxkit.verify.emulation import with_rounding
from onnxkit.verify.executable import Executable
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
    end: ir.Model | None = None
    """None for the last stretch, which ends in the result."""

    def own_verdict(self, result: ir.Model, conditions: Conditions) -> Verification:
        """For a stretch that starts from a lossy pass's result."""
        tolerance = replace(conditions.tolerance, computes_in=self.half.name.lower() if self.half else None)
        try:
            reference = Reference.of(self._runnable(self.start()), replace(conditions, tolerance=tolerance))
        except OptionError as error:  # the lossy pass is at fault, which the verdict on the whole will say
            return Verification("skipped", str(error))
        return self.verdict(reference, self._runnable(self.end or result), conditions)

    def verdict(self, reference: Reference, end: Executable, conditions: Conditions) -> Verification:
        if (verification := reference.judge(end, Exact())).status != "failed":
            return verification
        culprit = self.culprit(conditions, lambda it: reference.judge(self._runnable(it), Exact()).status != "failed")
        return verification.noting(culprit, ". ")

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
            return f"The first wrong edit is by {edit}; --skip {edit.rule} avoids it."
        return "No rewrite rule is at fault."

    def _runnable(self, model: ir.Model) -> Executable:
        """With real rounding, since a runtime that widens half types gives other results for equal models."""
        return Executable(with_rounding(model, self.half) if self.half else model)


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
