"""Verifies a half precision model as the runtime runs it, and as hardware that really rounds would."""

from __future__ import annotations

from dataclasses import replace

import onnx_ir as ir

from onnxkit.runtime.session import REFERENCE, RunError
from onnxkit.verify.difference import Difference, Tolerance, worst
from onnxkit.verify.emulation import with_rounding
from onnxkit.verify.executable import Executable
from onnxkit.verify.noise import with_shaken_weights
from onnxkit.verify.reference import NOISE_MARGIN, Comparison, Verification

_LARGEST_EXCUSED = 0.25
"""A model with a larger relative L2 error is of no use, whatever the cause."""


def half_verdict(comparison: Comparison, result: Executable, half: ir.DataType) -> Verification:
    """The worse of the two runs. One of them may be impossible, and then the reason says so."""
    rounded = comparison.verdict(emulation := Executable(with_rounding(result.model, half)))
    if comparison.obstacle is not None:
        return rounded
    if rounded.status == "failed" and rounded.outputs:
        rounded = _ill_conditioned(comparison, emulation, rounded, half) or rounded
        if rounded.status == "failed":
            return rounded
    name = half.name.lower()
    # The reference evaluator ignores `stash_type`, and so overflows where the specification forbids it.
    native = None if rounded.provider == REFERENCE else comparison.verdict(result)
    if native is None or (not native.outputs and half == ir.DataType.BFLOAT16):
        note = f"{rounded.provider} cannot run it in {name}, so it ran in float32 with {name} rounding between nodes"
        return _noted(rounded, note)
    if rounded.status == "skipped" and native.outputs:
        return rounded
    if native.status == "failed":
        return native
    if not rounded.outputs:
        return _noted(
            native, f"overflow may be hidden, since the model does not run with {name} rounding between nodes"
        )
    outputs = {name: worst([difference, native.outputs[name]]) for name, difference in rounded.outputs.items()}
    return replace(native if native.reason else rounded, outputs=outputs)


def _ill_conditioned(
    comparison: Comparison, result: Executable, failure: Verification, half: ir.DataType
) -> Verification | None:
    """A moderate error is no fault of the conversion if one rounding of the original's weights causes its like."""
    if comparison.tolerance != Tolerance(half=half.name.lower()):  # the user has said how much is too much
        return None
    try:
        actual = comparison.settled(result)
        error = worst(actual.values())
        if error.passed or error.mismatch or error.relative_l2 > _LARGEST_EXCUSED:
            return None
        noise = worst(comparison.settled(with_shaken_weights(comparison.original, half)).values()).relative_l2
    except RunError:  # a probe does not run, so there is no excuse
        return None
    if error.relative_l2 > NOISE_MARGIN * noise:
        return None
    reason = (
        f"the relative L2 error is {error.relative_l2:.2g}, but on these feeds one rounding of its weights moves the "
        f"original by {noise:.2g}; judge it on real data with --feed, or limit the error with --max-error"
    )
    return replace(failure, status="skipped", reason=reason, outputs=actual)


def half_differences(comparison: Comparison, result: Executable, half: ir.DataType) -> dict[str, Difference]:
    """The worse of the two runs, taken at face value. A result that runs in neither way is a mismatch."""
    runs, failure = [], ""
    for subject in (Executable(with_rounding(result.model, half)), result)[
        : 1 if comparison.ran_on == REFERENCE else 2
    ]:
        try:
            runs.append(comparison.differences(subject))
        except RunError as error:
            failure = str(error)
    return {
        name: worst(run[name] for run in runs) if runs else Difference(passed=False, mismatch=failure)
        for name in comparison.expected[0]
    }


def _noted(verification: Verification, note: str) -> Verification:
    return replace(verification, reason="; ".join(filter(None, [verification.reason, note])))
