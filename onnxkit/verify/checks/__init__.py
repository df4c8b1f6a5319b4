"""The checks that hold a result against its reference. Every command applies all of them.

A check is a function from a `Comparison` to findings. It gives none where it does not apply.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from onnxkit.verify.checks.decisions import check_floats_before_decisions
from onnxkit.verify.checks.hidden import check_hidden_tensors
from onnxkit.verify.checks.interface import check_interface
from onnxkit.verify.checks.reach import check_reach
from onnxkit.verify.checks.rewrites import check_audited_rewrites, check_uncovered_rewrites
from onnxkit.verify.checks.running import check_loading, check_outputs
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import Fault, Finding, has_fault
from onnxkit.verify.workload import Single

Check = Callable[[Comparison], Iterable[Finding]]

CHECKS: list[Check] = [
    check_outputs,
    check_interface,
    check_loading,
    check_floats_before_decisions,
    check_audited_rewrites,
    check_hidden_tensors,
    check_uncovered_rewrites,
    check_reach,
]


def examine(comparison: Comparison) -> list[Finding]:
    """The findings of the checks, up to the first fault, which names the wrong rewrite where rewrites are known."""
    for check in CHECKS:
        for finding in check(comparison):
            if isinstance(finding, Fault):
                finding = _with_culprit(finding, check, comparison)
            comparison.findings.append(finding)
        if has_fault(comparison.findings):
            break
    return comparison.findings


def _with_culprit(fault: Fault, check: Check, comparison: Comparison) -> Fault:
    if comparison.rewrites is None or fault.names_cause:
        return fault

    def is_right(model: Executable) -> bool:
        halfway = Comparison(comparison.reference, Single(model), comparison.claim, comparison.rewrites)
        return not has_fault(check(halfway))

    culprit = comparison.rewrites.culprit(is_right)
    return replace(fault, reason=f"{fault.reason.removesuffix('.')}. {culprit}", names_cause=True)
