"""Holds each part of a model's history to its own claim: the edits, each group of exact passes, and the loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.pipeline.history import History
from onnxkit.report import advice
from onnxkit.shapes.annotate import forget_shapes
from onnxkit.verify.checker import check
from onnxkit.verify.checks import examine
from onnxkit.verify.checks.rewrites import coverage_alone
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import (
    Covered,
    Fault,
    Finding,
    Gap,
    Inconclusive,
    Proof,
    Remark,
    all_of,
    first_of,
    has_fault,
    is_clear,
    reworded,
)
from onnxkit.verify.outputs import compare_outputs
from onnxkit.verify.reference import ORIGINAL_DOES_NOT_RUN, Reference
from onnxkit.verify.workload import Single

TURNED_OFF = Gap("it was turned off")


@dataclass(frozen=True)
class CheckerResult:
    complaint: str | None = None
    """The first thing that the ONNX checker says against the result."""
    finding: Finding | None = None
    """What follows if it does not say the like of the original. Nothing is run then."""


def run_checker(history: History) -> CheckerResult:
    """Run the ONNX checker on the result. Stored shapes are dropped if only they offend it."""
    original = cache(lambda: check(history.original().model))
    with walk.collector_paused():
        faults = check(history.model)
        if faults.new_since(original) is not None:
            forget_shapes(history.model.graph)  # onnx's inference differs from the runtimes' in a few corners
            faults = check(history.model)
    if faults.first is None:
        return CheckerResult()
    for stage in history.edits:
        if (reason := stage.checker_fault()) is not None:
            return CheckerResult(faults.first, Fault(reason))
    new_fault = faults.new_since(original)
    if new_fault is None:
        return CheckerResult(faults.first)
    if (cause := advice.certain_failure(history.original().model)) is not None:  # folding has brought it to light
        return CheckerResult(faults.first, Gap(f"the original cannot run: {cause}"))

    def is_right(model: ir.Model) -> bool:
        return check(model).new_since(original) is None

    group = next(group for group in history.groups if group.end is None or not is_right(group.end))
    reason = f"the result fails the ONNX checker: {new_fault.removesuffix('.')}. {group.bisect(is_right)}"
    return CheckerResult(faults.first, Fault(reason))


def examine_history(history: History, result: Executable) -> list[Finding]:
    """The findings on all that the passes have done to the model, up to the first fault."""
    findings = _examine_repair(history)
    for stage in history.edits:
        findings += stage.examine(history.conditions)
        if has_fault(findings):
            return findings
    if isinstance(history.claim, Approximate):
        later = _examine_lossy(history, result, history.claim)
    else:
        later = history.groups[0].examine(_reference_of(history), result)
    if history.edits:
        later = _after_edits(history, later)
    return [*findings, *later]


def _examine_repair(history: History) -> list[Finding]:
    """An original that was repaired seldom runs. If it does, the repair must not have changed its outputs."""
    if history.repaired is None:
        return []
    findings: list[Finding] = [Remark("it is held against the repaired model")]
    reference = Reference.of(history.unedited, replace(history.conditions, feeds=()))
    if reference.obstacle is None:
        differences = compare_outputs(reference, Single(Executable(history.repaired)), Exact())
        findings += reworded(all_of(Fault, differences), before="after the repair, ")
    return findings


def _reference_of(history: History) -> Reference:
    """Wrong stored shapes can keep the original from running, and change nothing that it computes."""
    original = history.original()
    reference = Reference.of(original, history.conditions)
    if reference.obstacle is None or reference.is_exhausted:
        return reference
    forget_shapes(original.model.graph)
    for output in original.model.graph.outputs:
        if output.producer() is not None:
            output.shape = None
    without_shapes = Reference.of(Executable(original.model), history.conditions)
    return without_shapes if without_shapes.obstacle is None else reference


def measure_only(history: History, result: Executable) -> list[Finding]:
    """The findings when verification is off. A compressed model is still held to its budget."""
    claim, context = history.claim, history.context
    if isinstance(claim, Approximate) and claim.chosen_by and context.generation is None:
        return examine(Comparison(context.reference, Single(result), claim))
    return [TURNED_OFF]


def _examine_lossy(history: History, result: Executable, claim: Approximate) -> list[Finding]:
    """Each exact group is held against its own start, since a budget would hide a slightly wrong rule."""
    context, conditions = history.context, history.conditions
    first, *later = history.groups
    assert first.end is not None
    is_shared = context.measures_original(conditions)
    reference = context.reference if is_shared else Reference.of(history.original(), conditions)

    findings = first.examine(reference, Executable(first.end)) if first.passes else []
    on_same_feeds = replace(conditions, feeds=reference.feeds)
    for group in later:
        if not group.passes or has_fault(findings):
            continue
        # Between roundings a rewrite shows better alone than at the outputs, and the result is run in any case.
        if group.half is None and (coverage := coverage_alone(group, reference)) is not None:
            findings.append(Covered(coverage=coverage))
        else:
            findings += group.examine_alone(group.end or history.model, on_same_feeds)
    if has_fault(findings):
        return findings

    findings = [*all_of(Gap, findings), *all_of(Covered, findings), Covered()]
    if context.generation is None:  # or the runner judges the loss, on all the models that generate together
        findings += examine(Comparison(context.reference, Single(result), claim))
    return findings


def _after_edits(history: History, findings: Sequence[Finding]) -> list[Finding]:
    """An edited model that cannot be run is no obstacle if nothing but edits was done, and it never could be run."""
    inconclusive = first_of(Inconclusive, findings)
    if inconclusive is None or has_fault(findings):
        return list(findings)
    is_unrunnable = inconclusive.reason.startswith(ORIGINAL_DOES_NOT_RUN)
    if is_unrunnable and history.edits[0].ran_before(history.conditions):
        return [
            replace(finding, reason=finding.reason.replace(ORIGINAL_DOES_NOT_RUN, "the edited model does not run"))
            for finding in findings
        ]
    has_only_edits = history.context.claim is None and not history.groups[0].counts.total()
    if has_only_edits and is_clear(finding for finding in findings if finding is not inconclusive):
        return [*findings, Proof(f"each edit was checked alone, since {inconclusive.reason}", inconclusive.key)]
    return list(findings)
