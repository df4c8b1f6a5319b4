"""`onnxkit slim`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkit.cli import console, flags, one_model, reporting
from onnxkit.errors import OnnxkitError, OptionError, VerificationError

if TYPE_CHECKING:
    from onnxkit.api.options import Options
    from onnxkit.cli.config import Config
    from onnxkit.report.report import Report

SUMMARY = "make models smaller and faster, and verify the result"
EXAMPLES = """examples:
  onnxkit slim model.onnx                        write model.slim.onnx
  onnxkit slim model.onnx -o out.onnx --dim batch=1 --outputs logits
  onnxkit slim model.onnx --opset 23             fuse attention into the standard op
  onnxkit slim models/*.onnx --in-place
  onnxkit slim whisper/ -o small/                a folder, verified by generating

exit codes:
  0 done; 1 outputs differ, --check would change a file, or --strict could not verify; 2 bad input or usage
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help="the models to read, or folders of them")
    where = parser.add_mutually_exclusive_group().add_argument
    where("-o", "--output", type=Path, metavar="OUT", help="where to write (default: MODEL.slim.onnx)")
    where("--in-place", action="store_true", help="replace each model, unless it is slim already")
    where("--check", action="store_true", help="write nothing, and exit 1 if a model would change")
    flags.add_interface_flags(parser)
    flags.add_rewrite_flags(parser)
    flags.add_precision_flags(parser)
    flags.add_verification_flags(parser)
    add = reporting.add_report_flag(parser, has_brief=True).add_argument
    add("--verbose", action="store_true", help="say why rules left nodes alone")
    add("--skip-lfs-pointers", action="store_true", help="pass over Git LFS files that were never fetched")
    add = parser.add_argument_group("settings").add_mutually_exclusive_group().add_argument
    add("--config", type=Path, metavar="FILE", help="default: the nearest onnxkit.toml or pyproject.toml")
    add("--no-config", action="store_true", help="read no settings file")


def run(arguments: argparse.Namespace) -> int:
    models: list[Path] = list(dict.fromkeys(arguments.models))
    _check_usage(arguments, models)
    from onnxkit.api.options import Options
    from onnxkit.io.clashes import require_apart
    from onnxkit.io.load import LfsPointerError
    from onnxkit.passes.edit.plan import require_repeatable
    from onnxkit.report.report import write_reports

    # For all models at once, so that a wrong setting stops the run before any file changes.
    config, given = _config(arguments), flags.given_options(arguments)

    @cache
    def options_for(path: Path | None) -> Options:
        options = Options.of(config.options_for(path or Path(), given))
        if arguments.check:
            require_repeatable(options.edits, "with --check")
        return options

    reads = [config.path, *(file for path in models for file in options_for(path).files)]
    reporting.prepare(arguments.report, [(path, arguments.output) for path in models], reads)
    codes, reports, written = [0], dict[str, "Report"](), list[Path | None]()
    for path in models:
        try:
            if (destination := _destination(path, arguments)) not in (None, path):
                require_apart([(path, destination)], [*(it for it in models if it != path), *written])
                written.append(destination)
            code, reports[str(path)] = _slim(path, destination, options_for, arguments)
            codes.append(code)
        except OnnxkitError as error:
            if isinstance(error, LfsPointerError) and arguments.skip_lfs_pointers:
                console.say(f"{path}: skipped, because Git LFS has not fetched it")
                continue
            if isinstance(error, VerificationError) and error.report is not None:
                reports[str(path)] = error.report
            codes.append(console.fail(error, path))
    if arguments.report and reports:
        write_reports(arguments.report, reports, several=len(models) > 1)
    return max(codes)


def _check_usage(arguments: argparse.Namespace, models: list[Path]) -> None:
    if len(models) == 2 and not models[1].exists() and not (arguments.output or arguments.in_place or arguments.check):
        raise OptionError(
            f"{models[1]} does not exist; every positional is an input, so to write there use -o {models[1]}"
        )
    if arguments.output and models[0].is_dir() and arguments.output.resolve() == models[0].resolve():
        raise OptionError(f"{arguments.output} is the folder that is read; name another, or use --in-place")
    if arguments.output and len(models) > 1:
        raise OptionError(f"-o names one file, but there are {len(models)} models")


def _config(arguments: argparse.Namespace) -> Config:
    from onnxkit.cli.config import Config

    if arguments.no_config:
        return Config(Path.cwd())
    return Config.read(arguments.config) if arguments.config else Config.find(Path.cwd())


def _destination(path: Path, arguments: argparse.Namespace) -> Path | None:
    if arguments.check or arguments.in_place:
        return path if arguments.in_place else None
    if arguments.output:
        return Path(arguments.output)
    if path.is_dir():
        return one_model.sibling(path, "slim")
    stem = path.stem if path.suffix.lower() == ".onnx" else path.name
    return path.parent / f"{stem}.slim.onnx"


def _slim(
    path: Path, destination: Path | None, options_for: Callable[[Path | None], Options], arguments: argparse.Namespace
) -> tuple[int, Report]:
    from onnxkit.api import jobs
    from onnxkit.report import table

    job = jobs.start(path, destination, options_for, verify=not arguments.check)
    leaves_file = arguments.check or (arguments.in_place and not job.changed)
    result = job.finish(None if leaves_file else destination, verify=not leaves_file)
    report = result.report
    for warning in report.warnings:
        console.say(f"warning: {path}: {warning}")
    for refusal in report.refusals if arguments.verbose else ():
        console.say(str(refusal))
    if leaves_file:
        console.show(f"{path} would change: {table.changes(report)}" if result.changed else f"{path} is slim already")
        return int(result.changed), report
    reporting.show(str(path) if destination == path else f"{path} -> {destination}", report, arguments.brief)
    return 0, report
