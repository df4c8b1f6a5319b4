"""Holds a candidate to a claim, and tells a fault from what rounding alone explains."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import REFERENCE, DeadlineError, ResourceError, RunError, shapes_in
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.tolerance import Difference, Tolerance, compare_defined_rows, compare_runs, worst
from onnxkit.verify.claims import Approximate
from onnxkit.verify.coverage import Coverage
from onnxkit.verify.emulation import half_type, with_rounding
from onnxkit.verify.executable import Executable
from onnxkit.verify.noise import with_shaken_weights
from onnxkit.verify.ties import with_ties_settled

if TYPE_CHECKING:
    from onnxkit.verify.reference import Measurement, Reference

NOISE_MARGIN = 8
"""A rewrite rounds differently at many nodes, and the noise is measured on only two runs."""
_NEGLIGIBLE = 1e-3
"""An error that the original's own noise explains still passes up to this share of the output's scale."""
_LARGEST_EXCUSED = 0.25
"""A half model with a larger relative L2 error is of no use, whatever the cause."""


@dataclass(frozen=True)
class Verification:
    status: Literal["passed", "failed", "skipped"]
    reason: str | None = None
    outputs: dict[str, Difference] = field(default_factory=dict)
    provider: str | None = None
    feeds: list[dict[str, list[int]]] = field(default_factory=list)
    """The shape of each input in each feed."""
    flipped_share: float | None = None
    """Of the decisions, such as an ArgMax, that rounding turned the other way."""
    coverage: Coverage | None = None
    errors: dict[str, float | None] = field(default_factory=dict)
    """Of each output that a budget judges, by its metric. None is infinite."""

    def noting(self, note: str | None, joint: str = "; ") -> Verification:
        return replace(self, reason=joint.join(filter(None, [self.reason, note])))


def exact(reference: Reference, candidate: Executable, tolerance: Tolerance) -> Verification:
    if reference.original is None and candidate.random_outputs:
        return Verification("skipped", f"the model draws random numbers, which differ from {reference.name}'s")
    try:
        actual = reference.run(candidate)
        base = replace(
            passed(reference), outputs=compare_runs(reference.expected, actual, tolerance, reference.layouts)
        )
    except MemoryError:
        return Verification("skipped", "there is too little memory to compare the outputs")
    except RunError as error:
        return _unrun(reference, error)
    if not (failed := _failed(base.outputs)):
        if base.outputs and all(_is_all_nan(output) for run in reference.expected for output in run.values()):
            return replace(base, status="skipped", reason="both models return only NaN; pass data with --feed")
        return base
    name, difference = next(iter(failed.items()))
    failure = replace(base, status="failed", reason=f"output {name!r} differs: {difference}")
    if (original := reference.original) is None:
        runs = zip(base.feeds, reference.expected, actual, strict=True)
        shapes = next(
            it for it, want, got in runs if not compare_runs([want], [got], tolerance, Layouts())[name].passed
        )
        return replace(
            failure, reason=f"output {name!r} differs from {reference.name}'s at {spell_feed(shapes)}: {difference}"
        )
    try:
        return _excused(reference, original, reference.comparable(candidate), base, tolerance) or failure
    except RunError:  # a probe does not run, so there is no excuse
        return failure


def _unrun(reference: Reference, error: RunError) -> Verification:
    base, is_fault = passed(reference), isinstance(error, DeadlineError) or not isinstance(error, ResourceError)
    reason = f"the result does not run: {error}"
    if reference.original is None:
        reason = f"the model does not run at {spell_feed(base.feeds[error.feed])}, where {reference.name} does: {error}"
        is_fault &= error.feed > 0  # where not even the first feed runs, the runtime may only lack a kernel
    return replace(base, status="failed" if is_fault else "skipped", reason=reason)


def spell_feed(shapes: dict[str, list[int]]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in shapes.items())


def _excused(
    reference: Reference, original: Executable, candidate: Executable, base: Verification, tolerance: Tolerance
) -> Verification | None:
    feeds, runtime = reference.feeds, reference.runtime
    ties = with_ties_settled(original, candidate, feeds, runtime, tolerance)
    if ties is not None and not _failed(ties.differences):
        reason = f"rounding flipped {ties.flipped_share:.2%} of the near ties; the floats that decide them agree"
        outputs = {name: ties.differences[name] for name in base.outputs}
        return replace(base, reason=reason, outputs=outputs, flipped_share=ties.flipped_share)
    if tolerance.is_given or tolerance.half:  # the user, or a conversion, has said how much is too much
        return None
    if (half := half_type(original.model)) is not None:
        rounded = Executable(with_rounding(original.model, half)).run(feeds, runtime)
        actual = candidate.run(feeds, runtime)
        if not _failed(as_specified := compare_runs(rounded, actual, tolerance, reference.layouts)):
            reason = "it agrees with the original when that rounds to half precision between nodes, as a GPU does"
            return replace(base, reason=reason, outputs=as_specified)
        defined = compare_defined_rows(reference.expected, rounded, actual, tolerance, reference.layouts)
        if defined is not None and not _failed(defined):
            reason = "left out are the rows, such as wholly masked ones, that depend on where half precision is rounded"
            return replace(base, reason=reason, outputs=defined)
    return excused_by_noise(base, _failed(base.outputs), reference.noise)


def excused_by_noise(
    base: Verification, failed: dict[str, Difference], noise: dict[str, Difference]
) -> Verification | None:
    if not all(is_within(difference, noise[name]) for name, difference in failed.items()):
        return None
    name = max(failed, key=lambda name: failed[name].relative_error)
    reason = f"output {name!r} differs ({failed[name]}), but rounding alone moves the original as far ({noise[name]})"
    if all(not it.mismatch and it.relative_error <= _NEGLIGIBLE for it in failed.values()):
        return replace(
            base, reason=reason, outputs={name: replace(it, passed=True) for name, it in base.outputs.items()}
        )
    return replace(base, status="skipped", reason=reason)


def within_budget(reference: Reference, candidate: Executable, claim: Approximate) -> Verification:
    return budget_verdict(reference, reference.measure(candidate, claim), claim)


def budget_verdict(reference: Reference, found: Measurement, claim: Approximate) -> Verification:
    error, budget, metric, failure = found.score.error, claim.max_error, found.score.description, None
    if not found.ways:
        failure = f"the result does not run: {found.failure.removeprefix('it does not run: ')}"
    elif budget is not None and error > budget and claim.chosen_by:
        failure = f"the error budget of {budget:g} cannot be met: {claim.chosen_by} has an error of {error:.3g}"
    elif budget is not None and error > budget:
        failure = f"the {metric} is {error:.3g}, which exceeds the budget of {budget:g}"
    elif not math.isfinite(error):
        failure = f"under {claim.chosen_by or 'the conversion'}, an output changes its shape or is not finite"
    return replace(
        passed(reference),
        status="failed" if failure else "passed",
        reason=failure or f"the {metric} is {error:.3g}",
        outputs={name: replace(it, passed=not failure) for name, it in reference.differences(found).items()},
        errors={name: it if math.isfinite(it) else None for name, it in found.score.outputs.items()},
    )


def in_half(reference: Reference, candidate: Executable, claim: Approximate) -> Verification:
    """The worse of two runs: as the runtime has it, and as hardware that really rounds would. One may be impossible."""
    assert claim.half is not None
    name, emulation = claim.half.name.lower(), Executable(with_rounding(candidate.model, claim.half))
    tolerance = replace(reference.tolerance, half=name, relative_l2=claim.max_error)
    rounded = exact(reference, emulation, tolerance)
    if rounded.status == "failed" and rounded.outputs:
        rounded = _ill_conditioned(reference, emulation, rounded, tolerance, claim.half) or rounded
        if rounded.status == "failed":
            return rounded.noting(claim.advice, ". ")
    native = None if rounded.provider == REFERENCE else exact(reference, candidate, tolerance)
    if native is None or (not native.outputs and claim.half == ir.DataType.BFLOAT16):
        note = f"{rounded.provider} cannot run it in {name}, so it ran in float32 with {name} rounding between nodes"
        return rounded.noting(note)
    if rounded.status == "skipped" and native.outputs:
        return rounded
    if native.status == "failed":
        return native.noting(claim.advice, ". ")
    if not rounded.outputs:
        return native.noting(f"overflow may be hidden, since the model does not run with {name} rounding between nodes")
    outputs = {name: worst([it, native.outputs.get(name, it)]) for name, it in rounded.outputs.items()}
    return replace(native if native.reason else rounded, outputs=outputs)


def _ill_conditioned(
    reference: Reference, candidate: Executable, failure: Verification, tolerance: Tolerance, half: ir.DataType
) -> Verification | None:
    """A moderate error is no fault of the conversion if one rounding of the original's weights causes its like."""
    if tolerance.is_given or tolerance.relative_l2 or (original := reference.original) is None:
        return None

    def settled(model: Executable) -> dict[str, Difference]:
        ties = with_ties_settled(original, reference.comparable(model), reference.feeds, reference.runtime, tolerance)
        found = (
            compare_runs(reference.expected, reference.run(model), tolerance, reference.layouts)
            if ties is None
            else ties.differences
        )
        return {name: found[name] for name in failure.outputs}

    try:
        error = worst((actual := settled(candidate)).values())
        if error.passed or error.mismatch or error.relative_l2 > _LARGEST_EXCUSED:
            return None
        noise = worst(settled(with_shaken_weights(original, half)).values()).relative_l2
    except RunError:  # a probe does not run, so there is no excuse
        return None
    if error.relative_l2 > NOISE_MARGIN * noise:
        return None
    reason = (
        f"the relative L2 error is {error.relative_l2:.2g}, but on these feeds one rounding of its weights moves the "
        f"original by {noise:.2g}; judge it on real data with --feed, or limit the error with --max-error"
    )
    return replace(failure, status="skipped", reason=reason, outputs=actual)


def passed(reference: Reference) -> Verification:
    return Verification("passed", provider=reference.provider, feeds=[*map(shapes_in, reference.feeds)])


def _failed(differences: dict[str, Difference]) -> dict[str, Difference]:
    return {name: difference for name, difference in differences.items() if not difference.passed}


def _is_all_nan(output: object) -> bool:
    return (
        isinstance(output, np.ndarray) and output.dtype.kind == "f" and output.size > 0 and bool(np.isnan(output).all())
    )


def is_within(difference: Difference, noise: Difference) -> bool:
    return difference.is_within(noise, NOISE_MARGIN)
