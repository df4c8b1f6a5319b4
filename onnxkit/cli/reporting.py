"""The `--report` flag."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxkit.io.load import PathLike


def add_report_flag(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("reporting")
    group.add_argument("--report", type=Path, metavar="FILE", help="also write the report to a .json or .html file")
    return group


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
