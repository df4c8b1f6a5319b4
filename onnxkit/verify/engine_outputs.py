"""Holds the outputs that the user's engine gave to those of the original in the reference runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxkit.engines.session import Outputs
from onnxkit.metrics.metric import MASK_VALUE
from onnxkit.metrics.tolerance import Tolerance, compare_runs
from onnxkit.verify.claims import Approximate
from onnxkit.verify.findings import Finding, Gap, Remark
from onnxkit.verify.reference import Reference

_BUDGET_MARGIN = 1.5
"""The budget was spent in the reference runtime. An engine rounds otherwise, and is tried on only a few feeds."""


def check_engine_outputs(
    reference: Reference, claim: Approximate | None, engine: str, runs: Sequence[Outputs], tolerance: Tolerance
) -> list[Finding]:
    """`runs` are on the reference's first feeds."""
    original = reference.original
    if original is None or reference.obstacle is not None:
        return []
    if original.random_outputs:
        return [Gap(f"the model draws random numbers, so its outputs on {engine} could not be compared")]
    first = Reference(
        replace(reference.conditions, held_out=()),
        reference.workload,
        list(zip(reference.feeds, reference.expected, strict=True))[: len(runs)],
    )
    runs = [
        {name: as_expected(want, run.get(name), tolerance) for name, want in expected.items()}
        for expected, run in zip(first.expected, runs, strict=True)
    ]
    if claim is not None and reference.has_budget(claim):
        score = first.score(runs)
        stated = f"on {engine} {score.described(None)}"
        if claim.max_error is not None and score.error > _BUDGET_MARGIN * claim.max_error:
            return [Gap(f"{stated}, which is well over the budget of {score.worst.own_budget or claim.max_error:g}")]
        return [Remark(stated)]

    differences = compare_runs(first.expected, runs, tolerance, first.layouts)
    for name, difference in differences.items():
        if not difference.passed:
            return [Gap(f"on {engine}, output {name!r} differs from the original's: {difference}")]
    error = max((difference.relative_error for difference in differences.values()), default=0)
    return [Remark(f"on {engine} the largest error is {error:.2g} of an output's scale")]


def as_expected(want: Any, got: Any, tolerance: Tolerance) -> Any:
    """An engine's output without its own conventions. OpenCV has other shapes for vectors, and other integers."""
    if not isinstance(want, np.ndarray) or got is None or isinstance(got, (list, Mapping)):
        return got
    got = np.asarray(got)
    if got.squeeze().shape != want.squeeze().shape:
        return got
    got = got.reshape(want.shape)
    if want.dtype.kind in "iub" and got.dtype.kind in "iub":
        return got.astype(want.dtype)
    if want.dtype.kind == "f" and tolerance.half is not None:  # a mask's huge number becomes float16's largest
        is_huge = np.abs(want.astype(np.float64)) >= MASK_VALUE
        is_masked = is_huge & (np.where(want < 0, -got, got) >= np.finfo(np.float16).max / 2)
        return np.where(is_masked, want, got)
    return got
