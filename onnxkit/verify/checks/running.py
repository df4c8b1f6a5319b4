"""The first checks: whether the result gives the right outputs, and if nothing could be run, whether it loads."""

from __future__ import annotations

from collections.abc import Iterator

from onnxkit.verify.comparison import Comparison
from onnxkit.verify.findings import Fault, Finding, Gap
from onnxkit.verify.loading import load_error, refusal
from onnxkit.verify.outputs import compare_outputs


def check_outputs(comparison: Comparison) -> list[Finding]:
    """The outputs must be within the tolerance or the budget of the claim."""
    return compare_outputs(comparison.reference, comparison.result, comparison.claim)


def check_loading(comparison: Comparison) -> Iterator[Finding]:
    """Local checks and proofs say nothing of the file as a whole, so they cannot pass one that is refused."""
    reference = comparison.reference
    if reference.obstacle is None:
        return
    error = refusal(comparison.result, reference.runtime)
    if error is None:
        return
    if load_error(reference.workload, reference.runtime) is None:
        yield Fault(f"the runtime loads the original, but refuses the result: {error}")
    else:
        yield Gap(f"the original does not run, and the runtime refuses the result too: {error}")
