"""The verdict on a model that lossy passes have changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxkit.graph import walk
from onnxkit.shapes.facts import Facts
from onnxkit.verify.claims import Approximate
from onnxkit.verify.coverage import Coverage
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Reference
from onnxkit.verify.verdicts import Verification

_MADE_UP = "The feeds were made up, and real ones may pass: give them with"


def lossy_verdict(
    reference: Reference, result: Executable, claim: Approximate, stretches: Sequence[Verification]
) -> Verification:
    """`stretches` are the verdicts on the exact passes before and after them."""
    coverage = replace(
        Coverage.total(it.coverage for it in stretches if it.coverage),
        branches_not_run=[str(branch) for branch in reference.branches_not_run],
        silent_outputs=reference.silent_outputs,
    )
    verification = replace(reference.judge(result, claim), coverage=coverage)
    flag = "--calibration" if claim.chosen_by else "--feed"
    if (
        verification.status == "failed"
        and verification.outputs
        and (claim.is_on_made_up_data or not reference.conditions.feeds)
    ):
        return verification.noting(
            f"{_MADE_UP} {flag} FILE.npz, or a folder of such files.", " " if claim.advice else ". "
        )
    if verification.status != "passed":
        return verification
    if (doubt := next((it for it in stretches if it.coverage and it.coverage.unshown), None)) is not None:
        return replace(verification, status="skipped", reason=doubt.reason)
    if coverage.gap() and _hides_floats(reference):
        reason = f"{coverage.gap()}, so the error there is not known; {flag} gives real data"
        return replace(verification, status="skipped", reason=reason)
    return verification


def without_loss(stretches: Sequence[Verification]) -> Verification:
    """The verdict on the exact passes alone."""
    doubt = next((it for it in stretches if it.coverage and it.coverage.unshown), None)
    coverage = Coverage.total(it.coverage for it in stretches if it.coverage)
    return Verification("skipped" if doubt else "passed", doubt.reason if doubt else None, coverage=coverage)


def _hides_floats(reference: Reference) -> bool:
    """Whether some node that was not shown computes floats. A label beside its scores is no loss."""
    assert reference.original is not None
    facts, gap = Facts((model := reference.original.model).graph), reference.unshown(model)
    own = gap.intersection(walk.nodes(model.graph))
    types = (facts[value].dtype for node in own for value in node.outputs)
    return own != gap or any(dtype is None or dtype.is_floating_point() for dtype in types)
