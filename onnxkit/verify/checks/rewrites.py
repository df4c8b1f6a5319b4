"""Checks rewrites one by one, where they are known: the user's own, and any that the feeds did not cover."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from onnxkit.rewrite.record import EditCounter
from onnxkit.verify.comparison import Comparison, Rewrites
from onnxkit.verify.coverage import Coverage
from onnxkit.verify.findings import Covered, Fault, Finding, Gap, Proof
from onnxkit.verify.local.audit import Audit, blame, mark_uncovered
from onnxkit.verify.local.check import LocalCheck
from onnxkit.verify.reference import Reference


def check_audited_rewrites(comparison: Comparison) -> Iterator[Finding]:
    """The user's own rules, and under --verify-edits all rules, were checked as they fired."""
    if comparison.rewrites is not None and comparison.rewrites.audit is not None:
        yield from _wrong_rewrite(comparison.rewrites.audit)


def check_uncovered_rewrites(comparison: Comparison) -> Iterator[Finding]:
    """Each rewrite must be shown to be right: end to end, or else locally."""
    rewrites, reference, inconclusive = comparison.rewrites, comparison.reference, comparison.inconclusive
    if rewrites is None:
        return
    if inconclusive is not None:
        reference = reference.without_feeds()
    elif not reference.silent_outputs and not reference.branches_not_run:
        count = rewrites.counts.total()
        yield Covered(coverage=rewrites.audit.coverage() if rewrites.audit else Coverage(count, count))
        return

    audit = _replayed(rewrites, reference, comparison.agreeing)
    if audit.wrong is not None:
        yield from _wrong_rewrite(audit)
        return
    coverage = replace(
        audit.coverage(),
        branches_not_run=[str(branch) for branch in reference.branches_not_run],
        silent_outputs=reference.silent_outputs,
    )
    yield Covered(coverage=coverage)

    if coverage.uncovered:
        first = coverage.uncovered[0]
        cause = inconclusive.reason if inconclusive else coverage.gap()
        reason = f"{cause}; an edit by {first.rule} cannot be checked alone, because {first.reason}"
        flag = "--custom-op-library loads kernels" if comparison.reference.obstacle else "--feed gives real data"
        yield Gap(reason if "--custom-op-library" in cause else f"{reason}; {flag}")
    elif inconclusive is not None and coverage.edits and not reference.is_exhausted:
        yield Proof(f"each edit was checked alone, since {inconclusive.reason}", inconclusive.key)


def coverage_alone(rewrites: Rewrites, reference: Reference) -> Coverage | None:
    """None unless every rewrite is right by itself. The reference may be that of any model with the same inputs."""
    audit = _replayed(rewrites, reference.without_feeds(), [])
    coverage = audit.coverage()
    return None if audit.wrong is not None or coverage.unchecked else coverage


def _replayed(rewrites: Rewrites, reference: Reference, agreeing: list[str]) -> Audit:
    """Make the rewrites again, and check those that the reference's feeds have not covered."""
    model = rewrites.start()
    check = rewrites.audit.check if rewrites.audit else LocalCheck(reference.conditions, reference.small_sizes)
    audit = Audit(check, reference.conditions, mark_uncovered(model, reference, agreeing))
    counter = EditCounter()
    rewrites.replay(model, [audit, counter])
    for rule, count in (rewrites.counts - counter.counts).items():
        audit.missed(rule, count)
    return audit


def _wrong_rewrite(audit: Audit) -> Iterator[Fault]:
    if audit.wrong is not None:
        rewrite, reason = audit.wrong
        yield Fault(f"checked alone, {reason}. {blame(rewrite)}", names_cause=True)
