"""Runs a pipeline on each model of a folder, and verifies the results together, by generating."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from onnxkit.errors import OnnxkitError, VerificationError
from onnxkit.io import naming
from onnxkit.io.draft import Draft
from onnxkit.io.folder import ModelFolder
from onnxkit.io.folder_copy import FolderCopy
from onnxkit.io.load import PathLike, data_paths, files_of, load
from onnxkit.io.save import publish, require_writable, staged, staged_text
from onnxkit.pipeline import Pipeline, Result, Run, require_accepted
from onnxkit.report.folder import Generated, folder_report, lone_report
from onnxkit.report.report import Report
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.generation.usage import Usage


@dataclass
class FolderResult(Result):
    """`model` is the one with the most nodes."""

    models: dict[str, ir.Model] = field(default_factory=dict)
    _write: Callable[[Path], None] = field(kw_only=True, repr=False)

    def save(self, path: PathLike) -> None:
        """Write the whole folder, which appears complete or not at all."""
        self._write(Path(path))


@dataclass(frozen=True)
class FolderPipeline:
    pipelines: Mapping[str, Pipeline]
    """By the name of the model. The other models of `usage` stay as they are."""
    usage: Usage
    folder: ModelFolder | None
    """None for a lone model, whose destination is a file."""
    settings_files: Callable[[Mapping[str, Executable]], Mapping[str, str]] = lambda results: {}
    """The texts that are to stand beside the results, by name."""
    settings_names: Collection[str] = ()
    """Those that it may give."""

    def start(self, destination: Path | None, started: float) -> FolderRun:
        """`started` is when the work began, which was before the originals generated."""
        if destination is not None and self.folder is None:
            require_writable(destination)
        return FolderRun(self, started)


@contextmanager
def _naming(name: str, folder: ModelFolder | None) -> Iterator[None]:
    try:
        yield
    except OnnxkitError as error:
        if folder is not None and name not in str(error):
            error.args = (f"{name}: {error}",)
        raise


class FolderRun:
    def __init__(self, pipeline: FolderPipeline, started: float) -> None:
        self._pipeline, self._folder, self._usage, self._started = pipeline, pipeline.folder, pipeline.usage, started
        self._runs: dict[str, Run] = {}
        self._results: dict[str, Result] = {}
        for name in sorted(pipeline.pipelines, key=self._usage.turn_of):
            original = self._usage.models[name]
            with _naming(name, self._folder):
                self._runs[name] = run = pipeline.pipelines[name].start(original.path or original.model)
            for generation in self._usage.generations if isinstance(run.claim, Approximate) else ():
                generation.settled[name] = Executable(run.model)
        self._runs = {name: self._runs[name] for name in pipeline.pipelines}

    @property
    def changed(self) -> bool:
        return any(run.changed for run in self._runs.values())

    def finish(self, destination: Path | None, verify: bool = True) -> Result:
        """Nothing is written to `destination` unless all is well."""
        if (folder := self._folder) is None:
            report = self._verified(None, verify)
            (result,) = self._results.values()
            if destination is not None:
                result.save(destination)
            return replace(result, report=report)
        if destination is None or destination == folder.root:
            report = self._verified(None, verify)
            if destination is not None:
                self._replace_files(folder)
        else:
            with self._staging(destination) as draft:
                report = self._verified(draft, verify)
                self._write(draft, names=[])
            for name, result in self._results.items():
                result.model = load(destination / name)
        models = {name: result.model for name, result in self._results.items()}
        largest = max(models, key=lambda name: self._results[name].report.after.nodes)
        return FolderResult(models[largest], report, self.changed, models=models, _write=self._save)

    def _verified(self, draft: Path | None, verify: bool) -> Report:
        for name, run in self._runs.items():
            try:
                with _naming(name, self._folder):
                    self._results[name] = run.finish(draft and draft / name, verify)
            except VerificationError as error:
                if error.report is not None:
                    error.report = self._report([], {name: error.report})
                raise
        results = {name: Executable(it.model, draft and draft / name) for name, it in self._results.items()}
        generated = []
        for generation in self._usage.generations if verify else ():
            stack, claim = generation.stack, self._claim(generation.stack.names)
            is_measured = isinstance(claim, Approximate) and claim.chosen_by
            if is_measured or any(it.verify for name, it in self._pipeline.pipelines.items() if name in stack.names):
                generated.append(Generated(stack, *generation.verdict(stack, {**self._usage.models, **results}, claim)))
        report = self._report(generated, {})
        require_accepted(
            report, verify and bool(generated) and any(it.strict for it in self._pipeline.pipelines.values())
        )
        return report

    def _claim(self, names: list[str]) -> Exact | Approximate:
        claims = (self._runs[name].claim for name in names if name in self._runs)
        return next((claim for claim in claims if isinstance(claim, Approximate)), Exact())

    def _report(self, generated: list[Generated], failed: Mapping[str, Report]) -> Report:
        files, seconds = (
            {**{name: it.report for name, it in self._results.items()}, **failed},
            time.perf_counter() - self._started,
        )
        if self._folder is None:
            return lone_report(next(iter(files.values())), generated, self._usage.warnings, seconds)
        return folder_report(files, generated, [*self._folder.warnings, *self._usage.warnings], seconds)

    def _staging(self, destination: Path) -> AbstractContextManager[Path]:
        assert self._folder is not None
        return FolderCopy(self._folder, destination, self._pipeline.settings_names).staged()

    def _save(self, destination: Path) -> None:
        with self._staging(destination) as draft:
            self._write(draft, [*self._results])

    def _replace_files(self, folder: ModelFolder) -> None:
        changed = {naming.entry(folder.root / name): name for name, result in self._results.items() if result.changed}
        names, links = [], []
        for name, result in self._results.items():
            target = changed.get(naming.real(folder.root / name), name)
            if target != name and self._can_stay_a_link(folder, name, target):
                links.append(name)
            elif target != name or result.changed:
                names.append(name)
        self._write(folder.root, names)
        for name in (*names, *links):
            self._results[name].model = load(folder.root / name)  # the files that held its weights may be gone

    def _can_stay_a_link(self, folder: ModelFolder, name: str, target: str) -> bool:
        """Whether both have the same result, and the link will find the weights of its target."""
        ours, theirs = (Executable(self._results[each].model) for each in (name, target))
        is_beside = (folder.root / name).parent == (folder.root / target).parent
        has_data = self._pipeline.pipelines[target].external_data or bool(data_paths(folder.root / target))
        return (is_beside or not has_data) and ours.fingerprint == theirs.fingerprint

    def _write(self, root: Path, names: Sequence[str]) -> None:
        """Write these models and the settings files, all or none."""
        with ExitStack() as stack:
            drafts: list[Draft] = []
            for name in names:
                pipeline, model = self._pipeline.pipelines[name], self._results[name].model
                staging = staged(model, root / name, pipeline.external_data, pipeline.data_name, drafts)
                drafts.append(stack.enter_context(staging))
            for name, text in self._settings_files().items():
                drafts.append(stack.enter_context(staged_text(root / name, text)))
            publish(drafts, [file for name in names for file in files_of(self._results[name].model)])

    def _settings_files(self) -> Mapping[str, str]:
        results = {name: Executable(it.model, self._usage.models[name].path) for name, it in self._results.items()}
        return self._pipeline.settings_files(results)
