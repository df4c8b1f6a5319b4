"""Turns findings into a verdict. `decide` is the only code that gives a status."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from onnxkit.metrics.tolerance import Difference, worst
from onnxkit.verify.coverage import Coverage
from onnxkit.verify.findings import Covered, Fault, Finding, Gap, Inconclusive, Measured, Proof, Remark, all_of

Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Verification:
    status: Status
    reason: str | None = None
    outputs: dict[str, Difference] = field(default_factory=dict)
    provider: str | None = None
    feeds: list[dict[str, list[int]]] = field(default_factory=list)
    """The shape of each input in each feed."""
    flipped_share: float | None = None
    """The share of the decisions, such as an ArgMax, that rounding turned the other way."""
    coverage: Coverage | None = None
    errors: dict[str, float | None] = field(default_factory=dict)
    """The error of each output that a budget judges, by its metric. None is infinite."""

    def is_accepted(self, is_strict: bool) -> bool:
        """Whether the result may be used. A strict run accepts only what was shown to be right."""
        return self.status == "passed" or (self.status == "skipped" and not is_strict)


def decide(findings: Iterable[Finding]) -> Verification:
    """A result fails on any fault, is skipped on any gap, and otherwise passes."""
    findings = list(findings)
    status: Status
    if faults := all_of(Fault, findings):
        status, reason = "failed", _spelled(faults[:1])
    elif gaps := _gaps(findings):
        status, reason = "skipped", _spelled(gaps[:1])
    else:
        status, reason = "passed", _spelled(_main_remarks(findings))

    measurements = all_of(Measured, findings)
    providers = [measured.provider for measured in measurements if measured.provider]
    flips = [measured.flipped_share for measured in measurements if measured.flipped_share is not None]
    errors = max((measured.errors for measured in measurements), key=_largest_error, default={})
    return Verification(
        status,
        reason,
        outputs=_worst_outputs(measurements),
        provider=providers[0] if providers else None,
        feeds=[feed for measured in measurements for feed in measured.feeds],
        flipped_share=max(flips, default=None),
        coverage=_total_coverage(all_of(Covered, findings)),
        errors=dict(errors),
    )


def _gaps(findings: Sequence[Finding]) -> list[Finding]:
    answered = {proof.answers for proof in all_of(Proof, findings)}
    unanswered = [finding for finding in all_of(Inconclusive, findings) if finding.key not in answered]
    return [*all_of(Gap, findings), *unanswered]


def _main_remarks(findings: Sequence[Finding]) -> list[Remark]:
    """Of the models that have any, those on the one with the largest error, or else on the last."""
    remarks, measurements = all_of(Remark, findings), all_of(Measured, findings)

    def error_at(place: str | None) -> float:
        return max((_largest_error(each.errors) for each in measurements if each.place == place), default=-1.0)

    worst_place = max((remark.place for remark in reversed(remarks)), key=error_at, default=None)
    return [remark for remark in remarks if remark.place == worst_place]


def _spelled(findings: Sequence[Finding]) -> str | None:
    """The reasons of findings that have one place."""
    if not findings:
        return None
    reasons = "; ".join(dict.fromkeys(finding.reason for finding in findings))
    place = findings[0].place
    return f"{place}: {reasons}" if place else reasons


def _worst_outputs(measurements: Sequence[Measured]) -> dict[str, Difference]:
    by_name: dict[str, list[Difference]] = {}
    for measured in measurements:
        for name, difference in measured.outputs.items():
            by_name.setdefault(name, []).append(difference)
    return {
        name: differences[0] if len(differences) == 1 else worst(differences) for name, differences in by_name.items()
    }


def _largest_error(errors: Mapping[str, float | None]) -> float:
    return max((math.inf if error is None else error for error in errors.values()), default=-1.0)


def _total_coverage(findings: Sequence[Covered]) -> Coverage | None:
    """The rewrites of all steps add up. What the feeds missed is taken from each model's last step."""
    if not findings:
        return None
    last_steps = {finding.place: finding.coverage for finding in findings}.values()
    return replace(
        Coverage.total(finding.coverage for finding in findings),
        branches_not_run=[branch for coverage in last_steps for branch in coverage.branches_not_run],
        silent_outputs=[output for coverage in last_steps for output in coverage.silent_outputs],
    )
