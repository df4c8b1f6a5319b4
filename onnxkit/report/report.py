"""The record of one run."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from onnxkit.errors import OptionError
from onnxkit.io.load import PathLike
from onnxkit.io.save import write_text
from onnxkit.report import table
from onnxkit.report.section import Section
from onnxkit.report.summary import Summary
from onnxkit.rewrite.record import EditSketch, Refusal
from onnxkit.verify.verdict import Verification

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report:
    before: Summary
    after: Summary
    verification: Verification
    checker_passed: bool
    rules: dict[str, int] = field(default_factory=dict)
    """How often each rule applied."""
    warnings: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    """What other options would gain."""
    seconds: float = 0.0
    sections: list[Section] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list, repr=False)
    """Why rules left nodes alone."""
    examples: dict[str, EditSketch] = field(default_factory=dict, repr=False)

    is_approximate: bool = field(default=False, repr=False)

    def __str__(self) -> str:
        return table.render(self)

    def to_dict(self) -> dict[str, Any]:
        """The JSON report."""
        plain = {name: getattr(self, name) for name in ("rules", "checker_passed", "warnings", "hints", "seconds")}
        nested = {name: table.finite(asdict(getattr(self, name))) for name in ("before", "after", "verification")}
        return {
            "format_version": FORMAT_VERSION,
            **nested,
            **plain,
            **{section.key: table.finite(section.data) for section in self.sections if section.key},
        }

    def save(self, path: PathLike) -> None:
        """Write the report as `.json` or `.html`."""
        write_reports(Path(path), {"": self})


def require_report_format(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".html", ".htm"):
        raise OptionError(f"a report is a .json or .html file, not {path.name!r}")


def write_reports(path: Path, reports: dict[str, Report], several: bool = False) -> None:
    """The report of one model, or, for several, a list of reports that each name their `model`."""
    require_report_format(path)
    if path.suffix.lower() == ".json":
        listed = [{"model": name, **report.to_dict()} for name, report in reports.items()]
        text = json.dumps(listed if several else next(iter(reports.values())).to_dict(), indent=2) + "\n"
    else:
        from onnxkit.report import page

        text = page.render(reports)
    write_text(path, text)
