"""Compares inner tensors that have the same name in two models. It is the one way in which checks look inside."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxkit.metrics.tolerance import Difference
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import Fault, first_of
from onnxkit.verify.outputs import compare_outputs, differences_in
from onnxkit.verify.reference import Reference
from onnxkit.verify.taps import showing
from onnxkit.verify.workload import Single


@dataclass(frozen=True)
class InnerDifferences:
    by_name: Mapping[str, Difference]
    """Empty if the result did not run."""
    fault: Fault | None
    """None if the tensors agree, or if rounding explains how they differ."""
    obstacle: str = ""
    """Why nothing was compared, if nothing was."""

    @property
    def wrong(self) -> dict[str, Difference]:
        """The tensors that differ with no excuse."""
        if self.fault is None:
            return {}
        return {name: difference for name, difference in self.by_name.items() if not difference.passed}


def tapped(reference: Reference, names: Sequence[str]) -> Reference:
    """A reference whose outputs are these tensors of the original. Raises RunError if that does not run."""
    assert reference.original is not None
    return reference.on(showing(reference.original.model, names, alone=True))


def compare_inner(
    reference: Reference, result: Executable, names: Sequence[str], claim: Exact | Approximate
) -> InnerDifferences:
    """Hold these tensors to the claim as if they were the outputs. Raises RunError if the original cannot give them."""
    tapped_result = Single(showing(result.model, names, alone=True))
    findings = compare_outputs(tapped(reference, names), tapped_result, claim)
    differences = differences_in(findings)
    obstacle = "" if differences else findings[-1].reason
    return InnerDifferences(differences, first_of(Fault, findings), obstacle)
