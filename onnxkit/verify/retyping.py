"""Holds a model that was made float32 to its original."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxkit.verify.checks import examine
from onnxkit.verify.claims import Retyped
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.emulation import with_rounding
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import Fault, Finding, Gap
from onnxkit.verify.reference import Reference, VerificationOptions
from onnxkit.verify.remapping import as_one_edit
from onnxkit.verify.workload import Single


def examine_retyped(
    before: Executable, after: Executable, claim: Retyped, conditions: VerificationOptions
) -> list[Finding]:
    """A double original is the truth. A half one may itself be far off, so a difference from it is only a doubt."""
    if before.random_outputs and claim.coarsest == ir.DataType.DOUBLE:
        return [Gap("the model draws random numbers, and a seed gives other ones in float32")]
    is_widened = claim.coarsest != ir.DataType.DOUBLE
    half = claim.coarsest.name.lower() if is_widened else None
    tolerance = replace(conditions.tolerance, half=half, skips_undefined=is_widened)
    conditions = replace(conditions.suiting(before.model), tolerance=tolerance)
    reference = Reference.of(before, conditions)
    if reference.obstacle is not None and is_widened:  # the runtime has few kernels for bfloat16
        reference = Reference.of(Executable(with_rounding(before.model, claim.coarsest)), conditions)
    findings = as_one_edit(examine(Comparison(reference, Single(after))))
    if not is_widened:
        return findings
    return [
        Gap(f"{finding.reason}, which is more than rounding to {half} usually explains")
        if isinstance(finding, Fault)
        else finding
        for finding in findings
    ]
