"""`onnxkit slim`."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxkit.cli import console, flags, one_model, reporting, startup
from onnxkit.errors import OnnxkitError, OptionError, VerificationError

if TYPE_CHECKING:
    from onnxkit.api.options import Options
    from onnxkit.cli.cache import Entry
    from onnxkit.cli.config import Config
    from onnxkit.pipeline import Result
    from onnxkit.report.report import Report

SUMMARY = "make models smaller and faster, and verify the result"
EXAMPLES = """examples:
  onnxkit slim model.onnx                        write model.slim.onnx
  onnxkit slim model.onnx -o out.onnx --dim batch=1 --outputs logits
  onnxkit slim model.onnx --opset 23             fuse attention into the standard op
  onnxkit slim model.onnx --target onnxruntime --tune --feed input_ids:1,128
  onnxkit slim models/*.onnx --in-place --jobs 4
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
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="work on this many models at once")
    parser.add_argument(
        "--cache", type=Path, metavar="DIR", help="with --check or --in-place, skip files that were slim before"
    )
    flags.add_interface_flags(parser)
    flags.add_rewrite_flags(parser)
    add = parser.add_argument_group("tuning").add_argument
    add("--tune", action="store_true", default=None, help="time the spellings on this machine, and keep the fastest")
    add("--save-spellings", type=Path, metavar="FILE", help="add what --tune finds to this settings file")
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
    from onnxkit.io.clashes import require_apart
    from onnxkit.report.report import write_reports

    # For all models at once, so that a wrong setting stops the run before any file changes.
    slimmer = _Slimmer(arguments, _config(arguments))
    reads = [file for path in models for file in slimmer.options_for(path).files]
    pairs = [(path, arguments.output) for path in models]
    reporting.prepare(arguments.report, pairs, [slimmer.config.path, *reads])
    if arguments.save_spellings:
        from onnxkit.cli import saved_spellings

        require_apart(pairs, reads, [arguments.save_spellings, arguments.report])
        saved_spellings.require_extensible(arguments.save_spellings)
    codes, written = dict[Path, int](), list[Path | None]()
    for path in models:
        try:
            if (destination := _destination(path, arguments)) not in (None, path):
                others = [*(other for other in models if other != path), *written]
                require_apart([(path, destination)], [*others, slimmer.config.path, *slimmer.options_for(path).files])
                written.append(destination)
        except OnnxkitError as error:
            codes[path] = console.fail(error, path)
    results = slimmer.run_all([path for path in models if path not in codes])
    reports = {path: report for path in models if (report := results.get(path, (0, None))[1])}
    if arguments.report and reports:
        write_reports(arguments.report, {str(path): it for path, it in reports.items()}, several=len(models) > 1)
    if arguments.save_spellings:
        saved_spellings.save(
            arguments.save_spellings, {path: it for path, it in reports.items() if not results[path][0]}
        )
    return max(0, *codes.values(), *(code for code, _ in results.values()))


def _check_usage(arguments: argparse.Namespace, models: list[Path]) -> None:
    if len(models) == 2 and not models[1].exists() and not (arguments.output or arguments.in_place or arguments.check):
        raise OptionError(
            f"{models[1]} does not exist; every positional is an input, so to write there use -o {models[1]}"
        )
    if arguments.output and models[0].is_dir() and arguments.output.resolve() == models[0].resolve():
        raise OptionError(f"{arguments.output} is the folder that is read; name another, or use --in-place")
    if arguments.output and len(models) > 1:
        raise OptionError(f"-o names one file, but there are {len(models)} models")
    for is_wrong, problem in (
        (arguments.jobs < 1, f"--jobs must be 1 or more, not {arguments.jobs}"),
        (arguments.cache and not (arguments.check or arguments.in_place), "--cache needs --check or --in-place"),
        (arguments.cache and arguments.cache.is_file(), f"--cache names a folder, and {arguments.cache} is a file"),
        (arguments.save_spellings and not arguments.tune, "--save-spellings needs --tune"),
        (arguments.tune and arguments.jobs > 1, "--tune needs the machine to itself, so it cannot go with --jobs"),
        (arguments.tune and arguments.check, "--tune may choose otherwise on each run, so it cannot go with --check"),
    ):
        if is_wrong:
            raise OptionError(problem)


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
    return one_model.default_output(path, "slim")


@dataclass
class _Slimmer:
    arguments: argparse.Namespace
    config: Config
    _options: dict[Path | None, Options] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the plugins for itself."""
        return _Slimmer, (self.arguments, self.config)

    def options_for(self, path: Path | None) -> Options:
        from onnxkit.api.options import Options
        from onnxkit.passes.edit.plan import require_repeatable

        if path not in self._options:
            self._options[path] = Options.of(self._settings(path))
            if self.arguments.check:
                require_repeatable(self._options[path].edits, "with --check")
        return self._options[path]

    def run_all(self, paths: list[Path]) -> dict[Path, tuple[int, Report | None]]:
        if self.arguments.jobs == 1:
            return {path: self.run(path) for path in paths}
        from onnxkit.cli import parallel

        return dict(parallel.each(self.run, paths, self.arguments.jobs))

    def run(self, path: Path) -> tuple[int, Report | None]:
        """The exit code, and the report if there is one."""
        from onnxkit.io.load import LfsPointerError

        try:
            if (entry := self._cache_entry(path)) is not None and (warnings := entry.warnings()) is not None:
                _warn(path, warnings)
                console.show(f"{path} is slim already")
                return 0, None
            result = self._slim(path)
            if entry is not None and not result.changed and entry == self._cache_entry(path):
                entry.save(result.report.warnings)
            return int(result.changed and self.arguments.check), result.report
        except OnnxkitError as error:
            if isinstance(error, LfsPointerError) and self.arguments.skip_lfs_pointers:
                console.say(f"{path}: skipped, because Git LFS has not fetched it")
                return 0, None
            return console.fail(error, path), error.report if isinstance(error, VerificationError) else None

    def _settings(self, path: Path | None) -> dict[str, Any]:
        return self.config.options_for(path or Path(), self._given)

    @cached_property
    def _given(self) -> dict[str, Any]:
        return flags.given_options(self.arguments)

    def _cache_entry(self, path: Path) -> Entry | None:
        """None where more is asked for than whether the file is slim, or a plugin's code may have changed."""
        from onnxkit.cli.cache import Entry

        arguments, options = self.arguments, self.options_for(path)
        wants_more = arguments.report or arguments.verbose or options.tune
        if arguments.cache is None or wants_more or options.plugins or not path.is_file():
            return None
        return Entry.of(arguments.cache, path, self._settings(path), options.files)

    def _slim(self, path: Path) -> Result:
        from onnxkit.api import jobs
        from onnxkit.report import table

        arguments, destination = self.arguments, _destination(path, self.arguments)
        if (options := self.options_for(path)).verify and not (arguments.check or options.tune):
            startup.keep_freed_memory()
        job = jobs.start(path, destination, self.options_for, verify=not arguments.check)
        leaves_file = arguments.check or (arguments.in_place and not job.changed)
        result = job.finish(None if leaves_file else destination, verify=not leaves_file)
        _warn(path, (report := result.report).warnings)
        for refusal in report.refusals if arguments.verbose else ():
            console.say(str(refusal))
        if not leaves_file:
            reporting.show(str(path) if destination == path else f"{path} -> {destination}", report, arguments.brief)
        else:
            console.show(
                f"{path} would change: {table.changes(report)}" if result.changed else f"{path} is slim already"
            )
        return result


def _warn(path: Path, warnings: list[str]) -> None:
    for warning in warnings:
        console.say(f"warning: {path}: {warning}")
