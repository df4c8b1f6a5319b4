"""Runs a command on several models or folders, each with its own settings. A bad one does not stop the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import onnxkit
from onnxkit.api.options import Options
from onnxkit.cli import console, reporting
from onnxkit.cli.invocation import Invocation
from onnxkit.errors import OnnxkitError, OptionError, VerificationError
from onnxkit.io.clashes import require_apart
from onnxkit.io.load import LfsPointerError, PathLike
from onnxkit.report.report import Report, write_reports

if TYPE_CHECKING:
    from onnxkit.pipeline import Result


class ModelOutcome(NamedTuple):
    """How the work on one model ended."""

    exit_code: int
    report: Report | None = None


class BatchRun:
    def __init__(self, invocation: Invocation, suffix: str) -> None:
        """`suffix` is what a result's name has before `.onnx`, unless the user names the result."""
        self.invocation = invocation
        self.suffix = suffix
        self.flags = invocation.flags
        self.models: list[Path] = list(dict.fromkeys(invocation.arguments.models))
        self._options: dict[Path, Options] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the options, so that another process loads the plugins for itself."""
        return type(self), (self.invocation, self.suffix)

    def run(self) -> int:
        """Work on all models, and return the highest exit code."""
        self.prepare()
        outcomes = self._refuse_clashes()
        outcomes |= self._run_all([model for model in self.models if model not in outcomes])
        self.conclude({model: outcomes[model] for model in self.models})
        return max(outcome.exit_code for outcome in outcomes.values())

    def prepare(self) -> None:
        """Check the usage and each model's options, so that a wrong setting stops the run before any file changes."""
        self._check_usage()
        plans = [self.options_for(model).save_plan for model in self.models]
        reads = [self.invocation.config.path, *self.files_read]
        first = self.models[0]
        result_folder = self.destination(first) if first.is_dir() and not self.flags.in_place else None
        reporting.prepare(self.flags.report, self.sources_and_output, reads, plans, result_folder)

    def work_on(self, model: Path) -> ModelOutcome:
        """Run the library's function of the command's name, and show its report."""
        function: Callable[..., Result] = getattr(onnxkit, self.invocation.command)
        keywords = {"edits": (), **self.invocation.keywords(model)}  # `edit` needs the list even if it is empty
        report = function(model, output=self.destination(model), **keywords).report
        self._show(model, report)
        return ModelOutcome(0, report)

    def conclude(self, outcomes: dict[Path, ModelOutcome]) -> None:
        """Write the files that cover all models."""
        reports = {str(model): outcome.report for model, outcome in outcomes.items() if outcome.report is not None}
        if self.flags.report and reports:
            reporting.make_room(self.flags.report)
            write_reports(self.flags.report, reports, several=len(self.models) > 1)

    def options_for(self, model: Path) -> Options:
        if model not in self._options:
            self._options[model] = self.invocation.options(model)
        return self._options[model]

    def destination(self, model: Path) -> Path | None:
        if self.flags.check:
            return None
        if self.flags.in_place:
            return model
        return self.flags.output or default_output(model, self.suffix)

    def heading(self, model: Path) -> str:
        destination = self.destination(model)
        return str(model) if destination == model else f"{model} -> {destination}"

    @property
    def sources_and_output(self) -> list[tuple[Path, Path | None]]:
        """Each model with the destination that the user named. A clash of these is an error of the whole run."""
        return [(model, self.flags.output) for model in self.models]

    @property
    def files_read(self) -> list[PathLike]:
        """The files that the options of any model name."""
        return [file for model in self.models for file in self.options_for(model).files]

    def _show(self, model: Path, report: Report) -> None:
        reporting.show_notes(report, self.flags, model if len(self.models) > 1 else None)
        reporting.show(self.heading(model), report, self.flags)

    def _check_usage(self) -> None:
        flags, models = self.flags, self.models
        if len(models) == 2 and not models[1].exists() and not (flags.output or flags.in_place or flags.check):
            raise OptionError(
                f"{models[1]} does not exist; every positional is an input, so to write there use -o {models[1]}"
            )
        if flags.output and models[0].is_dir() and flags.output.resolve() == models[0].resolve():
            other_way = ", or use --in-place" if self.invocation.command == "slim" else ""
            raise OptionError(f"{flags.output} is the folder that is read; name another{other_way}")
        if flags.output and len(models) > 1:
            raise OptionError(f"-o names one file, but there are {len(models)} models")

    def _refuse_clashes(self) -> dict[Path, ModelOutcome]:
        """Fail each model whose result would overwrite another input, an earlier result or a further output."""
        refused = {}
        written: list[Path | None] = []
        for model in self.models:
            destination = self.destination(model)
            if destination in (None, model):
                continue
            others = [other for other in self.models if other != model]
            taken = [*others, *written, self.invocation.config.path, *self.options_for(model).files]
            try:
                require_apart([(model, destination)], taken, [self.flags.report])
            except OnnxkitError as error:
                refused[model] = ModelOutcome(console.fail(error, model))
            else:
                written.append(destination)
        return refused

    def _run_all(self, models: Sequence[Path]) -> dict[Path, ModelOutcome]:
        if self.flags.jobs == 1:
            return {model: self._run_one(model) for model in models}
        from onnxkit.cli import parallel

        return dict(parallel.each(self._run_one, models, self.flags.jobs))

    def _run_one(self, model: Path) -> ModelOutcome:
        try:
            return self.work_on(model)
        except OnnxkitError as error:
            if isinstance(error, LfsPointerError) and self.flags.skip_lfs_pointers:
                console.say(f"{model}: skipped, because Git LFS has not fetched it")
                return ModelOutcome(0)
            report = error.report if isinstance(error, VerificationError) else None
            if isinstance(error, VerificationError) and error.is_partly_written:
                self._show(model, error.report)
            elif report is not None and self.invocation.command in ("quantize", "prune"):
                console.hint(report.hints)
            is_named = len(self.models) > 1 or self.invocation.command == "slim"  # hooks run slim on any file
            return ModelOutcome(console.fail(error, model if is_named else None), report)


def default_output(source: Path, suffix: str) -> Path:
    """`MODEL.SUFFIX.onnx` beside a model, or `FOLDER.SUFFIX` beside a folder."""
    if not source.is_dir():
        return source.parent / f"{stem_of(source)}.{suffix}.onnx"
    named = source if source.name not in ("", "..") else source.resolve()
    return named.with_name(f"{named.name}.{suffix}")


def stem_of(model: Path) -> str:
    return model.stem if model.suffix.lower() == ".onnx" else model.name
