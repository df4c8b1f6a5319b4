"""What `slim` adds to a batch: `--check`, leaving a slim file untouched, the cache, and saving what `--tune` finds."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from onnxkit.api import jobs
from onnxkit.api.options import Options
from onnxkit.cli import console, reporting
from onnxkit.cli.batch import BatchRun, ModelOutcome
from onnxkit.cli.cache import CacheEntry
from onnxkit.errors import OptionError
from onnxkit.io.clashes import require_apart
from onnxkit.passes.edit.plan import require_repeatable
from onnxkit.report import table

if TYPE_CHECKING:
    from onnxkit.pipeline import Result


class SlimRun(BatchRun):
    def prepare(self) -> None:
        self._check_flags()
        super().prepare()
        if self.flags.save_spellings:
            from onnxkit.cli import saved_spellings

            require_apart(self.sources_and_output, self.files_read, [self.flags.save_spellings, self.flags.report])
            saved_spellings.require_extensible(self.flags.save_spellings)

    def options_for(self, model: Path) -> Options:
        options = super().options_for(model)
        if self.flags.check:
            require_repeatable(options.edits, "with --check")
        return options

    def work_on(self, model: Path) -> ModelOutcome:
        entry = self._cache_entry(model)
        warnings = None if entry is None else entry.warnings()
        if warnings is not None:
            console.warn(warnings, model)
            console.show(f"{model} is slim already")
            return ModelOutcome(0)
        result = self._slim(model)
        if entry is not None and not result.changed and entry == self._cache_entry(model):
            entry.save(result.report.warnings)
        return ModelOutcome(1 if result.changed and self.flags.check else 0, result.report)

    def conclude(self, outcomes: dict[Path, ModelOutcome]) -> None:
        super().conclude(outcomes)
        if self.flags.save_spellings:
            from onnxkit.cli import saved_spellings

            reports = {model: report for model, (exit_code, report) in outcomes.items() if report and exit_code == 0}
            saved_spellings.save(self.flags.save_spellings, reports)

    def _check_flags(self) -> None:
        flags, tunes = self.flags, "tune" in self.invocation.keywords()
        if flags.cache and not (flags.check or flags.in_place):
            raise OptionError("--cache needs --check or --in-place")
        if flags.cache and flags.cache.is_file():
            raise OptionError(f"--cache names a folder, and {flags.cache} is a file")
        if flags.save_spellings and not tunes:
            raise OptionError("--save-spellings needs --tune")
        if tunes and flags.jobs > 1:
            raise OptionError("--tune needs the machine to itself, so it cannot go with --jobs")
        if tunes and flags.check:
            raise OptionError("--tune may choose otherwise on each run, so it cannot go with --check")

    def _cache_entry(self, model: Path) -> CacheEntry | None:
        """The model's entry, unless the user asks for more than whether it is slim, or a plugin may have changed."""
        options = self.options_for(model)
        wants_more = self.flags.report or self.flags.verbose or options.tune
        if self.flags.cache is None or wants_more or options.plugins or not model.is_file():
            return None
        return CacheEntry.of(self.flags.cache, model, self.invocation.keywords(model), options.files)

    def _slim(self, model: Path) -> Result:
        flags, destination = self.flags, self.destination(model)
        job = jobs.start(model, destination, self.options_for(model), verify=not flags.check)
        leaves_file = flags.check or (flags.in_place and not job.changed)
        result = job.preview() if leaves_file else job.finish()
        reporting.show_notes(result.report, flags, model)
        if not leaves_file:
            reporting.show(self.heading(model), result.report, flags)
        elif result.changed:
            console.show(f"{model} would change: {table.changes(result.report)}")
        else:
            console.show(f"{model} is slim already")
        return result
