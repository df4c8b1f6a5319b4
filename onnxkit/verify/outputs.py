"""Runs the result on the reference's cases, and holds its outputs to a tolerance or to a budget."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import REFERENCE, DeadlineError, Outputs, ResourceError, RunError, shapes_in, spell_feed
from onnxkit.metrics.tolerance import Difference, Tolerance, compare_runs, worst
from onnxkit.verify import excuses
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.findings import (
    Fault,
    Finding,
    Gap,
    Inconclusive,
    Measured,
    Remark,
    all_of,
    first_of,
    has_fault,
    reworded,
    without,
)
from onnxkit.verify.loading import lacks_custom_kernel
from onnxkit.verify.reference import Reference
from onnxkit.verify.workload import Workload


def compare_outputs(reference: Reference, result: Workload, claim: Exact | Approximate) -> list[Finding]:
    """What running the result shows of the claim."""
    if reference.obstacle is not None:
        return [Inconclusive(reference.obstacle)]
    if isinstance(claim, Exact):
        return within_tolerance(reference, result, reference.tolerance)
    if reference.has_budget(claim):
        findings = _within_budget(reference, result, claim)
    else:
        findings = _within_half_limits(reference, result, claim)
    if has_fault(findings) and differences_in(findings) and reference.has_made_up_feeds(claim):
        advice = f"The feeds were made up, and real ones may pass: give them with {claim.data_flag} FILE.npz"
        joint = " " if claim.advice else ". "
        return reworded(findings, after=f"{joint}{advice}, or a folder of such files.")
    return findings


def differences_in(findings: Sequence[Finding]) -> Mapping[str, Difference]:
    """How far each output was off, by the findings of one comparison. It is empty if the result did not run."""
    measured = first_of(Measured, findings)
    return measured.outputs if measured else {}


def within_tolerance(reference: Reference, result: Workload, tolerance: Tolerance) -> list[Finding]:
    """Hold each element to the tolerance. A difference that rounding explains is no fault."""
    if reference.original is None and result.random_outputs:
        theirs = reference.workload.outputs_name or "the original's"
        return [Inconclusive(f"the model draws random numbers, which differ from {theirs}")]
    try:
        runs = reference.run(result)
        differences = compare_runs(reference.expected, runs, tolerance, reference.layouts)
    except MemoryError:
        return [Inconclusive("there is too little memory to compare the outputs")]
    except RunError as error:
        return [_measured(reference), _failure_to_run(reference, result, error)]

    measured = replace(_measured(reference), outputs=differences, runs=runs)
    failed = excuses.failed_among(differences)
    if not failed:
        if differences and _are_all_nan(reference.expected):
            return [measured, Inconclusive("both models return only NaN; pass data with --feed")]
        return [measured]
    if excuse := excuses.for_exact_result(reference, result, measured, tolerance):
        return excuse
    name = next(iter(failed))
    return [measured, Fault(f"{reference.describe_difference(name, result, runs, tolerance)}: {failed[name]}")]


def _measured(reference: Reference) -> Measured:
    return Measured(provider=reference.provider, feeds=[shapes_in(feed) for feed in reference.feeds])


def _failure_to_run(reference: Reference, result: Workload, error: RunError) -> Finding:
    if lacks_custom_kernel(result, error):
        return Inconclusive("the runtime lacks the new op; --custom-op-library loads its kernel")
    reason = f"{result.does_not_run}: {error}"
    if not reference.workload.models:
        shapes = spell_feed(shapes_in(reference.feeds[error.feed]))
        reason = f"the model does not run at {shapes}, where torch does: {error}"
        if error.feed == 0:  # no ONNX model has run, so the runtime may only lack a kernel
            return Inconclusive(reason)
    is_out_of_memory = isinstance(error, ResourceError) and not isinstance(error, DeadlineError)
    return Inconclusive(reason) if is_out_of_memory else Fault(reason)


def _are_all_nan(runs: Sequence[Outputs]) -> bool:
    def is_all_nan(output: object) -> bool:
        is_float = isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.size > 0
        return is_float and bool(np.isnan(np.asarray(output)).all())

    return all(is_all_nan(output) for run in runs for output in run.values())


def _within_budget(reference: Reference, result: Workload, claim: Approximate) -> list[Finding]:
    found = reference.measure(result, claim)
    if not found.ways and found.failure is not None:
        return [_measured(reference), _failure_to_run(reference, result, found.failure)]
    error, budget = found.score.error, claim.max_error
    stated = found.score.described(budget)
    conclusion: Finding
    if budget is not None and error > budget and claim.chosen_by:
        worst_output = found.score.worst
        own = f"{worst_output.own_budget:g} for {worst_output.output!r}" if worst_output.own_budget else f"{budget:g}"
        conclusion = Fault(
            f"the error budget of {own} cannot be met: {claim.chosen_by} has an error of {worst_output.value:.3g}"
        )
    elif budget is not None and error > budget:
        conclusion = Fault(stated)
    elif not math.isfinite(error):
        cause = claim.chosen_by or "the conversion"
        conclusion = Fault(f"under {cause}, an output changes its shape or is not finite")
    elif budget is None and error > excuses.LARGEST_USEFUL_ERROR:
        conclusion = Gap(f"{stated}, which is too large to pass without a budget; --max-error says what is acceptable")
    else:
        conclusion = Remark(stated)

    has_passed = isinstance(conclusion, Remark)
    measured = replace(
        _measured(reference),
        outputs={name: replace(each, passed=has_passed) for name, each in reference.differences(found).items()},
        errors={name: each if math.isfinite(each) else None for name, each in found.score.outputs.items()},
        runs=found.ways[0],
    )
    return [measured, conclusion]


def _within_half_limits(reference: Reference, result: Workload, claim: Approximate) -> list[Finding]:
    """The worse of two runs: as hardware that really rounds would, and as the runtime has it. One may be impossible."""
    assert claim.half is not None
    half = claim.half.name.lower()
    tolerance = replace(reference.tolerance, half=half, relative_l2=claim.max_error)
    advice = f". {claim.advice}" if claim.advice else ""

    emulation = result.rounded(claim.half)
    rounded = within_tolerance(reference, emulation, tolerance)
    if has_fault(rounded) and differences_in(rounded):
        measured = all_of(Measured, rounded)[0]
        excuse = excuses.for_half_result(reference, emulation, measured, tolerance, claim.half)
        if not excuse:
            return reworded(rounded, after=advice)
        rounded = excuse

    provider = reference.provider
    native = [] if provider == REFERENCE else within_tolerance(reference, result, tolerance)
    if not differences_in(native) and (provider == REFERENCE or claim.half == ir.DataType.BFLOAT16):
        note = f"{provider} cannot run it in {half}, so it ran in float32 with {half} rounding between nodes"
        return _noting(rounded, note)
    if first_of(Inconclusive, rounded) and differences_in(native):
        return rounded
    if has_fault(native):
        return reworded(native, after=advice)
    if not differences_in(rounded):
        return _noting(
            native, f"overflow may be hidden, since the model does not run with {half} rounding between nodes"
        )
    return _worse_of(rounded, native)


def _noting(findings: Sequence[Finding], note: str) -> list[Finding]:
    return [*reworded(findings, after=f"; {note}"), Remark(note)]


def _worse_of(rounded: Sequence[Finding], native: Sequence[Finding]) -> list[Finding]:
    """The findings of the run that has more to say, with the worse figures of both."""
    natives = differences_in(native)
    outputs = {name: worst([each, natives.get(name, each)]) for name, each in differences_in(rounded).items()}
    decisive = native if without(Measured, native) else rounded
    measured = first_of(Measured, decisive) or Measured()
    return [replace(measured, outputs=outputs), *without(Measured, decisive)]
