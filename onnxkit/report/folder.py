"""The report on a folder: a total, a row for each file, and how generation went."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from onnxkit.metrics.tolerance import worst
from onnxkit.report.report import Report
from onnxkit.report.section import Section, Table
from onnxkit.report.summary import Summary
from onnxkit.report.table import spell_bytes
from onnxkit.verify.coverage import Coverage
from onnxkit.verify.generation.reference import Agreement
from onnxkit.verify.generation.wiring import Stack
from onnxkit.verify.verdicts import Verification


@dataclass(frozen=True)
class Generated:
    stack: Stack
    verification: Verification
    agreement: Agreement | None


def folder_report(
    files: Mapping[str, Report], generated: Sequence[Generated], warnings: Sequence[str], seconds: float
) -> Report:
    reports = list(files.values())
    before, after = (
        replace(Summary.total([getattr(it, side) for it in reports]), inputs=[], outputs=[])
        for side in ("before", "after")
    )
    own = [
        replace(section, title=f"{name}: {section.title}", key="")
        for name, it in files.items()
        for section in it.sections
    ]
    return Report(
        before,
        after,
        _together({name: it.verification for name, it in files.items()}, generated),
        all(it.checker_passed for it in reports),
        dict(sum((Counter(it.rules) for it in reports), Counter[str]()).most_common()),
        [*warnings, *(f"{name}: {text}" for name, it in files.items() for text in it.warnings)],
        [f"{name}: {text}" for name, it in files.items() for text in it.hints],
        seconds,
        [*own, _files(files, before, after), *_generation(generated)],
        [refusal for it in reports for refusal in it.refusals],
        {rule: example for it in reversed(reports) for rule, example in it.examples.items()},
    )


def lone_report(report: Report, generated: Sequence[Generated], warnings: Sequence[str], seconds: float) -> Report:
    """For one model, which has generated with those beside it."""
    return replace(
        report,
        verification=_together({"": report.verification}, generated),
        warnings=[*warnings, *report.warnings],
        sections=[*report.sections, *_generation(generated)],
        seconds=seconds,
    )


def _together(files: Mapping[str, Verification], generated: Sequence[Generated]) -> Verification:
    named = [*files.items(), *((str(it.stack) * ("" not in files), it.verification) for it in generated)]
    ranks = {"failed": 0, "skipped": 1, "passed": 2}
    name, decisive = min(reversed(named), key=lambda pair: (ranks[pair[1].status], not pair[1].reason))
    shown = [it.verification for it in generated] or [*files.values()]
    outputs = {
        key: worst(it.outputs[key] for it in shown if key in it.outputs) for each in shown for key in each.outputs
    }
    coverages = [it.coverage for it in files.values() if it.coverage]
    coverage = replace(
        Coverage.total(coverages),
        branches_not_run=[it for each in coverages for it in each.branches_not_run],
        silent_outputs=[it for each in coverages for it in each.silent_outputs],
    )
    return Verification(
        decisive.status,
        decisive.reason and f"{name}: " * bool(name) + decisive.reason,
        outputs,
        next((it.provider for _, it in named if it.provider), None),
        [feed for it in shown for feed in it.feeds],
        coverage=coverage if coverages else None,
        errors=max((it.errors for it in shown), key=_largest_error, default={}),
    )


def _largest_error(errors: Mapping[str, float | None]) -> float:
    return max((math.inf if it is None else it for it in errors.values()), default=-1.0)


def _files(files: Mapping[str, Report], before: Summary, after: Summary) -> Section:
    def row(name: str, old: Summary, new: Summary, status: str) -> list[str]:
        return [
            name,
            f"{old.nodes} -> {new.nodes}",
            f"{spell_bytes(old.size_bytes)} -> {spell_bytes(new.size_bytes)}",
            status,
        ]

    rows = [
        *(row(name, it.before, it.after, it.verification.status) for name, it in files.items()),
        row("total", before, after, ""),
    ]
    data = {name: it.to_dict() for name, it in files.items()}
    return Section("files", "files", tables=[Table(["file", "nodes", "size", "verification"], rows)], data=data)


def _generation(generated: Sequence[Generated]) -> list[Section]:
    rows = [
        [
            it.stack.later,
            str(found.tokens),
            f"{found.kl_divergence:.2g}",
            f"{found.equal_top_tokens:.1%}",
            "none" if found.first_different_step is None else str(found.first_different_step),
        ]
        for it in generated
        if (found := it.agreement)
    ]
    stacks = [
        {"models": it.stack.names, "status": it.verification.status, **(asdict(it.agreement) if it.agreement else {})}
        for it in generated
    ]
    table = Table(["decoder", "tokens", "mean KL", "same top", "first other step"], rows)
    return [Section("generation", "generation", tables=[table], data={"stacks": stacks})] * bool(generated)
