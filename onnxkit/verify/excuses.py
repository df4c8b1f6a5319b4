"""Tells a difference that rounding alone explains from a fault.

Each function gives the findings that take the fault's place, or none if it has no excuse.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxkit.engines.session import RunError
from onnxkit.metrics.tolerance import Difference, Tolerance, compare_defined_rows, compare_runs, worst
from onnxkit.verify.emulation import half_type
from onnxkit.verify.findings import Finding, Inconclusive, Measured, Remark
from onnxkit.verify.noise import NOISE_MARGIN, differences_without_ties, is_within_noise, measure_noise
from onnxkit.verify.reference import Reference
from onnxkit.verify.ties import with_ties_settled
from onnxkit.verify.workload import Workload

LARGEST_USEFUL_ERROR = 0.25
"""A model with a larger error is of no use, whatever the cause, unless its user's budget says otherwise."""
_NEGLIGIBLE = 1e-3
"""An error that the original's own noise explains still passes up to this share of the output's scale."""


def failed_among(differences: Mapping[str, Difference]) -> dict[str, Difference]:
    return {name: difference for name, difference in differences.items() if not difference.passed}


def for_exact_result(reference: Reference, result: Workload, measured: Measured, tolerance: Tolerance) -> list[Finding]:
    """Near ties, rows that half precision leaves undefined, or the original's own noise."""
    if not reference.workload.models:
        return []
    try:
        if excuse := _near_ties(reference, result, measured, tolerance):
            return excuse
        if tolerance.is_given or tolerance.half:  # the user, or a conversion, has said how much is too much
            return []
        return _half_rounding(reference, measured, tolerance) or _noise(reference, measured)
    except RunError:  # a probe does not run, so there is no excuse
        return []


def for_half_result(
    reference: Reference, result: Workload, measured: Measured, tolerance: Tolerance, half: ir.DataType
) -> list[Finding]:
    """A moderate error is no fault of the conversion if one rounding of the original's weights causes its like."""
    if tolerance.is_given or tolerance.relative_l2 or not reference.workload.models:
        return []
    try:
        differences = differences_without_ties(reference, result, tolerance)
        error = worst(differences.values())
        if error.passed or error.mismatch or error.relative_l2 > LARGEST_USEFUL_ERROR:
            return []
        noise = worst(measure_noise(reference, half).values()).relative_l2
    except RunError:  # a probe does not run, so there is no excuse
        return []
    if error.relative_l2 > NOISE_MARGIN * noise:
        return []
    advice = "limit the error with --max-error"
    if not reference.conditions.feeds:
        advice = f"judge it on real data with --feed, or {advice}"
    reason = (
        f"the relative L2 error is {error.relative_l2:.2g}, but on these feeds one rounding of its weights moves the "
        f"original by {noise:.2g}; {advice}"
    )
    return [replace(measured, outputs=differences), Inconclusive(reason)]


def _near_ties(reference: Reference, result: Workload, measured: Measured, tolerance: Tolerance) -> list[Finding]:
    ties = with_ties_settled(reference, result, tolerance)
    if ties is None or failed_among(ties.differences):
        return []
    outputs = {name: ties.differences[name] for name in measured.outputs}
    reason = f"rounding flipped {ties.flipped_share:.2%} of the near ties; the floats that decide them agree"
    return [replace(measured, outputs=outputs, flipped_share=ties.flipped_share), Remark(reason)]


def _half_rounding(reference: Reference, measured: Measured, tolerance: Tolerance) -> list[Finding]:
    """An original in half precision has two right results: with its tensors widened, and really rounded."""
    half = half_type(reference.original.model) if reference.original else None
    if half is None:
        return []
    rounded = reference.workload.rounded(half).run(reference.feeds, reference.runtime)
    as_specified = compare_runs(rounded, measured.runs, tolerance, reference.layouts)
    if not failed_among(as_specified):
        reason = "it agrees with the original when that rounds to half precision between nodes, as a GPU does"
        return [replace(measured, outputs=as_specified), Remark(reason)]
    defined = compare_defined_rows(reference.expected, rounded, measured.runs, tolerance, reference.layouts)
    if defined is not None and not failed_among(defined):
        reason = "left out are the rows, such as wholly masked ones, that depend on where half precision is rounded"
        return [replace(measured, outputs=defined), Remark(reason)]
    return []


def _noise(reference: Reference, measured: Measured) -> list[Finding]:
    failed, noise = failed_among(measured.outputs), measure_noise(reference)
    if not all(is_within_noise(difference, noise[name]) for name, difference in failed.items()):
        return []
    name = max(failed, key=lambda name: failed[name].relative_error)
    reason = f"output {name!r} differs ({failed[name]}), but rounding alone moves the original as far ({noise[name]})"
    if any(difference.mismatch or difference.relative_error > _NEGLIGIBLE for difference in failed.values()):
        return [measured, Inconclusive(reason)]
    outputs = {name: replace(difference, passed=True) for name, difference in measured.outputs.items()}
    return [replace(measured, outputs=outputs), Remark(reason)]
