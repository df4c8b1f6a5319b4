"""The `--report` flag."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_report_flag(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("reporting")
    group.add_argument("--report", type=Path, metavar="FILE", help="also write the report to a .json or .html file")
    return group


def prepare(path: Path | None) -> None:
    """Fail before the work, and not after it."""
    from onnxkit.io.save import require_writable
    from onnxkit.report.report import require_report_format

    if path is not None:
        require_report_format(path)
        require_writable(path)
