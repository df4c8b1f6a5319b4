"""Shows a command's report, and writes it to the file that `--report` names."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from onnxkit.cli import console
from onnxkit.errors import VerificationError
from onnxkit.io.clashes import is_directly_in, require_apart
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
    result_folder: Path | None = None,
) -> None:
    """Fail before the work if the report cannot be written. It may go into a folder that the run writes whole.

    `models`, `reads` and `writes` are as for `require_apart`.
    """
    require_apart(models, reads, [*writes, path])
    if path is None:
        return
    require_report_format(path)
    is_in_result = result_folder is not None and is_directly_in(path, result_folder)
    if not is_in_result or path.parent.exists():
        require_writable(path)
    if is_in_result:
        path.unlink(missing_ok=True)  # or the run would refuse to replace the folder, for the last report's sake


def make_room(path: Path) -> None:
    """A run that fails verification writes no folder, but its report may be meant to lie in that."""
    path.parent.mkdir(exist_ok=True)


def run_once(work: Callable[[], Report], heading: str, flags: CommandLineOptions) -> int:
    """Do the work of a command that has one result. A run that fails verification still writes the report file."""
    try:
        report = work()
    except VerificationError as error:
        if flags.report and error.report is not None:
            make_room(flags.report)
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
        verification = report.verification
        cause = "" if verification.is_accepted(is_strict=True) else f"; {verification.reason}"
        console.show(f"{heading}: {table.changes(report)}, verification {verification.status}{cause}")
    else:
        console.show(heading)
        print(f"\n{table.render(report, console.wants_colour())}", flush=True)
