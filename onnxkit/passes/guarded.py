"""Runs a pass of the user's without taking its word for what it has done."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import tensors
from onnxkit.io.copy import copy
from onnxkit.io.encode import encode
from onnxkit.passes.protocol import Context, Outcome, Pass
from onnxkit.verify.claims import Claim


class Guarded(Pass):
    """Notices what would blind the checks: a change that the pass does not report, or one to the original's weights."""

    def __init__(self, step: Pass) -> None:
        self._step = step
        # To type checkers these are class variables, so they cannot be assigned one by one.
        vars(self).update(is_edit=step.is_edit, is_lossy=step.is_lossy, reports_rewrites=step.reports_rewrites)

    def __str__(self) -> str:
        return str(self._step)

    def resolve(self, model: ir.Model) -> None:
        self._step.resolve(model)

    def run(self, model: ir.Model, context: Context) -> Outcome:
        before = copy(model)
        old_state = _state_of(before)
        outcome = self._checked(self._step.run(model, context))
        if _state_of(before) != old_state:
            raise OptionError(f"{self} wrote into a weight's array, which the original shares; give it a new tensor")
        if not outcome.changed and _state_of(copy(model)) != old_state:
            return replace(outcome, changed=True)
        return outcome

    def _checked(self, outcome: object) -> Outcome:
        if not isinstance(outcome, Outcome):
            raise OptionError(f"{self}.run must return an onnxkit.Outcome, and not {outcome!r}")
        if not isinstance(outcome.claim, Claim):
            raise OptionError(f"the claim of {self} must be Exact() or Approximate(..), and not {outcome.claim!r}")
        if isinstance(outcome.warnings, str):
            return replace(outcome, warnings=[outcome.warnings])
        return outcome


def _state_of(model: ir.Model) -> list[Hashable]:
    """The graph, and for each large weight its place in a file or else its hash, so that no file is read."""
    skeleton = encode(model)
    state: list[Hashable] = [skeleton.without_data().SerializeToString()]
    for _, tensor in skeleton.hollow:
        if isinstance(tensor, tensors.FileTensor):
            state.append((tensor.file.path, tensor.offset))
        else:
            state.append(tensors.digest(tensor))
    return state
