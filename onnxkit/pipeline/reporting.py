"""Makes the report on one model from its history."""

from __future__ import annotations

import time
from collections.abc import Sequence

from onnxkit.pipeline.edit_stage import movement_section
from onnxkit.pipeline.examination import CheckerResult
from onnxkit.pipeline.history import History
from onnxkit.report import advice
from onnxkit.report.report import Report
from onnxkit.report.section import Section
from onnxkit.report.summary import Summary
from onnxkit.verify.checker import check
from onnxkit.verify.findings import Finding, has_fault
from onnxkit.verify.reference import VerificationOptions
from onnxkit.verify.verdict import decide


def model_report(
    history: History,
    findings: Sequence[Finding],
    checker: CheckerResult,
    size: int | None,
    final_sections: Sequence[Section],
    conditions: VerificationOptions,
    derived_name: str | None,
) -> Report:
    """`size` is that of the written files. `derived_name` is the model's name if a bundle pass has made it."""
    warnings = list(conditions.warnings)
    warnings += [warning for outcome in history.outcomes for warning in outcome.warnings]
    warnings += [f"{stage.name}: {guess}" for stage in history.edits for guess in stage.guesses]
    if checker.complaint is not None and not has_fault(findings):
        warnings.append(f"{_checker_subject(history, derived_name)}: {checker.complaint}")

    sections = [outcome.section for outcome in history.outcomes]
    sections += [movement_section(history.edits), *final_sections]
    refusals = [refusal for outcome in history.outcomes for refusal in outcome.refusals]
    hints = advice.hints(history.model, refusals) if history.outcomes else []
    hints += [hint for outcome in history.outcomes for hint in outcome.hints]
    hints += advice.idle_rules(list(conditions.own_rules), history.tally.counts)
    return Report(
        before=history.before,
        after=Summary.of(history.model, size),
        verification=decide(findings),
        checker_passed=checker.complaint is None,
        rules=dict(history.tally.counts.most_common()),
        warnings=warnings,
        hints=hints,
        seconds=time.perf_counter() - history.started,
        sections=[section for section in sections if section is not None],
        refusals=refusals,
        examples=history.tally.examples,
        is_approximate=history.context.claim is not None,
    )


def _checker_subject(history: History, derived_name: str | None) -> str:
    if derived_name is not None:
        return f"{derived_name} fails the ONNX checker"
    if check(history.original().model).first is not None:
        return "the original fails the ONNX checker, and so does the result"
    return "the checker says"
