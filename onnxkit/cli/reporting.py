"""The `--report` flag."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkit.cli import console

if TYPE_CHECKING:
    from onnxkit.io.load import PathLike
    from onnxkit.report.report import Report


def add_report_flag(parser: argparse.ArgumentParser, has_brief: bool = False) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("reporting")
    group.add_argument("--report", type=Path, metavar="FILE", help="also write the report to a .json or .html file")
    if has_brief:
        group.add_argument("--brief", action="store_true", help="print one line for each model, and no table")
    return group


def show(heading: str, report: Report, is_brief: bool) -> None:
    from onnxkit.report import table

    if is_brief:
        console.show(f"{heading}: {table.changes(report)}, verification {report.verification.status}")
    else:
        console.show(heading)
        print(f"\n{table.render(report, console.wants_colour())}", flush=True)


def prepare(
    path: Path | None,
    models: Iterable[tuple[PathLike | None, Path | None]],
    reads: Iterable[PathLike | None] = (),
    writes: Iterable[Path | None] = (),
) -> None:
    """Fail before the work, and not after it. The arguments after the report's path are those of `require_apart`."""
    from onnxkit.io.clashes import require_apart
    from onnxkit.io.save import require_writable
    from onnxkit.report.report import require_report_format

    require_apart(models, reads, [*writes, path])
    if path is not None:
        require_report_format(path)
        require_writable(path)
