"""The report on a folder in several types: one table of their sizes and errors, and one verdict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxkit.report.report import Report
from onnxkit.report.section import Section, Table
from onnxkit.report.table import spell_bytes
from onnxkit.verify.findings import Fault, Finding, Gap, Remark, without
from onnxkit.verify.verdict import decide


@dataclass(frozen=True)
class VariantReport:
    dtype: str
    files: Sequence[str]
    report: Report | None
    obstacle: str | None = None
    """Why it is not written."""

    def share_with(self, bits: int) -> float:
        """Of the weights that could be quantised, or for 16 bits of all floats."""
        if self.report is None:
            return 0.0
        if bits == 16:
            stored = self.report.after.weight_bytes
            halves, singles = stored.get("float16", 0) / 2, stored.get("float32", 0) / 4
            return halves / (halves + singles) if singles else 1.0
        counts: Counter[str] = Counter()
        for own in self.report.to_dict()["files"].values():
            counts.update(own.get("quantization", {}).get("weights_by_bits", {}))
        return counts[str(bits)] / (counts.total() or 1)

    @property
    def finding(self) -> Finding:
        if self.obstacle is not None or self.report is None:
            return Fault(f"{self.dtype} is not written: {self.obstacle}")
        verification = self.report.verification
        kind = Remark if verification.is_accepted(is_strict=True) else Gap
        reason = verification.reason or verification.status
        names = list(self.report.to_dict()["files"])
        if len(names) == 1:  # the reason names the float model, and not this kind's file
            reason = reason.removeprefix(f"{names[0]}: ")
        return kind(f"{self.dtype}: {reason}")

    @property
    def error(self) -> float | None:
        errors = self.report.verification.errors.values() if self.report else ()
        return None if None in errors else max((error or 0.0 for error in errors), default=None)

    def cells(self) -> list[str]:
        if self.report is None or self.obstacle is not None:
            return [self.dtype, ", ".join(self.files), "", "", "not written"]
        size, error = spell_bytes(self.report.after.size_bytes), "" if self.error is None else f"{self.error:.3g}"
        return [self.dtype, ", ".join(self.files), size, error, self.report.verification.status]

    def to_dict(self) -> dict[str, Any]:
        report = self.report.to_dict() if self.report else None
        return {"files": list(self.files), "error": self.error, "obstacle": self.obstacle, "report": report}


def with_variants(plain: Report, variants: Sequence[VariantReport]) -> Report:
    """The report on the float models, with the table, and a verdict on all."""
    exact = VariantReport("fp32", list(plain.to_dict()["files"]), plain)
    table = Table(["dtype", "files", "size", "error", "verification"], [each.cells() for each in (exact, *variants)])
    section = Section("variants", "variants", tables=[table], data={each.dtype: each.to_dict() for each in variants})
    findings = [*without(Remark, [exact.finding]), *(each.finding for each in variants)]
    missed = "; ".join(finding.reason for finding in findings if isinstance(finding, Fault))
    reports = {each.dtype: each.report for each in variants if each.report is not None}
    warnings = [
        f"{dtype}: {text}" for dtype, own in reports.items() for text in own.warnings if text not in plain.warnings
    ]
    hints = [text for own in reports.values() for text in own.hints]
    return replace(
        plain,
        verification=decide([Fault(missed)] if missed else findings),
        warnings=[*plain.warnings, *warnings],
        hints=list(dict.fromkeys([*plain.hints, *hints])),
        sections=[*plain.sections, section],
    )
