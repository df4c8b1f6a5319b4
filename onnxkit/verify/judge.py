"""Holds a result against its original, and finds the edit at fault when they differ."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkit.rewrite.driver import Settings
from onnxkit.shapes.annotate import forget_shapes
from onnxkit.verify.blame import accusation, first_wrong_edit
from onnxkit.verify.checker import Faults, check
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Comparison, Verification


@dataclass(frozen=True)
class Judge:
    original: Callable[[], ir.Model]
    """A fresh copy of what the result must compute the same as."""
    start: Callable[[], ir.Model]
    """A fresh copy of the model as it was before the rewrites."""
    settings: Settings
    edits: int

    def check(self, model: ir.Model) -> tuple[str | None, str | None]:
        """The checker's first complaint, and one that it does not have about the original."""
        faults = check(model)
        if faults.new_since(self._original_faults) is not None:
            forget_shapes(model.graph)  # onnx's inference differs from the runtimes' in a few corners
            faults = check(model)
        return faults.first, faults.new_since(self._original_faults)

    def rejection(self, new_fault: str) -> Verification:
        failure = Verification("failed", f"the result fails the ONNX checker: {new_fault}")
        return self._blamed(failure, lambda model: check(model).new_since(self._original_faults) is None)

    def verdict(self, comparison: Comparison, result: Executable) -> Verification:
        verification = comparison.verdict(result)
        if verification.status != "failed":
            return verification
        return self._blamed(verification, lambda model: comparison.verdict(Executable(model)).status != "failed")

    def _original_faults(self) -> Faults:
        return check(self.original())

    def _blamed(self, failure: Verification, is_right: Callable[[ir.Model], bool]) -> Verification:
        def is_right_unlabelled(model: ir.Model) -> bool:
            forget_shapes(model.graph)
            return is_right(model)

        edit = first_wrong_edit(self.start, self.settings, self.edits, is_right_unlabelled)
        culprit = accusation(edit) if edit else "No rewrite rule is at fault."
        return replace(failure, reason=f"{failure.reason}. {culprit}")
