"""`onnxkit slim`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkit.cli import console, flags
from onnxkit.errors import OnnxkitError, OptionError, VerificationError

if TYPE_CHECKING:
    from onnxkit.report.report import Report

SUMMARY = "make models smaller and faster, and verify the result"
EXAMPLES = """examples:
  onnxkit slim model.onnx                        write model.slim.onnx
  onnxkit slim model.onnx -o out.onnx --dim batch=1 --outputs logits
  onnxkit slim model.onnx --opset 23             fuse attention into the standard op
  onnxkit slim models/*.onnx --in-place

exit codes:
  0 done; 1 outputs differ, --check would change a file, or --strict could not verify; 2 bad input or usage
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help="the models to read")
    where = parser.add_mutually_exclusive_group().add_argument
    where("-o", "--output", type=Path, metavar="OUT", help="where to write (default: MODEL.slim.onnx)")
    where("--in-place", action="store_true", help="replace each model, unless it is slim already")
    where("--check", action="store_true", help="write nothing, and exit 1 if a model would change")
    flags.add_interface_flags(parser)
    flags.add_rewrite_flags(parser)
    flags.add_precision_flags(parser)
    flags.add_verification_flags(parser)
    add = parser.add_argument_group("reporting").add_argument
    add("--report", type=Path, metavar="FILE", help="also write the report to a .json file")
    add("--verbose", action="store_true", help="say why rules left nodes alone")
    add("--skip-lfs-pointers", action="store_true", help="pass over Git LFS files that were never fetched")


def run(arguments: argparse.Namespace) -> int:
    models: list[Path] = list(dict.fromkeys(arguments.models))
    _check_usage(arguments, models)
    from onnxkit.io.load import LfsPointerError
    from onnxkit.io.save import require_writable
    from onnxkit.options import Options
    from onnxkit.report.report import require_report_format, write_reports

    Options.of(flags.given_options(arguments))
    if arguments.report:
        require_report_format(arguments.report)
        require_writable(arguments.report)
    codes, reports = [0], dict[str, "Report"]()
    for path in models:
        try:
            code, reports[str(path)] = _slim(path, arguments)
            codes.append(code)
        except OnnxkitError as error:
            if isinstance(error, LfsPointerError) and arguments.skip_lfs_pointers:
                console.say(f"{path}: skipped, because Git LFS has not fetched it")
                continue
            if isinstance(error, VerificationError) and error.report is not None:
                reports[str(path)] = error.report
            codes.append(console.fail(error, "" if str(path) in str(error) else f"{path}: "))
    if arguments.report and reports:
        write_reports(arguments.report, reports, several=len(models) > 1)
    return max(codes)


def _check_usage(arguments: argparse.Namespace, models: list[Path]) -> None:
    if len(models) == 2 and not models[1].exists() and not (arguments.output or arguments.in_place or arguments.check):
        raise OptionError(
            f"{models[1]} does not exist; every positional is an input, so to write there use -o {models[1]}"
        )
    if arguments.output and len(models) > 1:
        raise OptionError(f"-o names one file, but there are {len(models)} models")


def _destination(path: Path, arguments: argparse.Namespace) -> Path | None:
    if arguments.check or arguments.in_place:
        return path if arguments.in_place else None
    stem = path.stem if path.suffix.lower() == ".onnx" else path.name
    destination: Path = arguments.output or path.parent / f"{stem}.slim.onnx"
    return destination


def _slim(path: Path, arguments: argparse.Namespace) -> tuple[int, Report]:
    from onnxkit.options import Options
    from onnxkit.pipeline import Job
    from onnxkit.report import table
    from onnxkit.terminal import printable

    destination = _destination(path, arguments)
    job = Job(path, Options.of(flags.given_options(arguments)), destination)
    leaves_file = arguments.check or (arguments.in_place and not job.changed)
    result = job.finish(None if leaves_file else destination, verify=not leaves_file)
    report = result.report
    for warning in report.warnings:
        console.say(f"warning: {path}: {warning}")
    for refusal in report.refusals if arguments.verbose else ():
        console.say(str(refusal))
    if leaves_file:
        change = (
            f"would change ({report.before.nodes} nodes to {report.after.nodes})"
            if result.changed
            else "is slim already"
        )
        print(printable(f"{path} {change}"))
        return int(result.changed), report
    print(printable(f"{path} -> {destination}"), table.render(report, console.wants_colour()), sep="\n\n", flush=True)
    return 0, report
