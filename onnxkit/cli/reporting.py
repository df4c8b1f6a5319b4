"""Shows a command's report, and writes it to the file that `--report` names."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from onnxkit.cli import console
from onnxkit.errors import VerificationError
from onnxkit.io.clashes import require_apart
from onnxkit.io.load import PathLike
from onnxkit.io.save import require_writable
from onnxkit.options.table import CommandLineOptions
from onnxkit.report import table
from onnxkit.report.report import Report, require_report_format


def prepare(
    path: Path | None,
    models: Iterable[tuple[PathLike | None, Path | None]],
    reads: Iterable[PathLike | None] = (),
    writes: Iterable[PathLike | None] = (),
) -> None:
    """Fail before the work if the report cannot be written. The further arguments are those of `require_apart`."""
    require_apart(models, reads, [*writes, path])
    if path is not None:
        require_report_format(path)
        require_writable(path)


def run_once(work: Callable[[], Report], heading: str, flags: CommandLineOptions) -> int:
    """Do the work of a command that has one result. A run that fails verification still writes the report file."""
    try:
        report = work()
    except VerificationError as error:
        if flags.report and error.report is not None:
            error.report.save(flags.report)
        raise
    show_notes(report, flags)
    show(heading, report, flags)
    if flags.report:
        report.save(flags.report)
    return 0


def show_notes(report: Report, flags: CommandLineOptions, model: Path | None = None) -> None:
    """Print the warnings, and with `--verbose` the reasons why rules declined."""
    console.warn(report.warnings, model)
    if flags.verbose:
        for refusal in report.refusals:
            console.say(str(refusal))


def show(heading: str, report: Report, flags: CommandLineOptions) -> None:
    if flags.brief:
        console.show(f"{heading}: {table.changes(report)}, verification {report.verification.status}")
    else:
        console.show(heading)
        print(f"\n{table.render(report, console.wants_colour())}", flush=True)
