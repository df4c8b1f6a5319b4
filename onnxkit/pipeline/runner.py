"""Runs passes on a bundle, and then checks, verifies, writes and reports. It knows no pass."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import takewhile

import onnx_ir as ir

from onnxkit.errors import OnnxkitError, VerificationError
from onnxkit.graph import marks, walk
from onnxkit.graph.data_file import DataFile
from onnxkit.io.copy import copy
from onnxkit.io.encode import encode
from onnxkit.io.load import ModelSource, PathLike, path_of
from onnxkit.passes import BundleOutcome, BundlePass, Outcome, Pass
from onnxkit.pipeline.destinations import Destination, StagedModel, destination_of
from onnxkit.pipeline.examination import TURNED_OFF, CheckerResult, examine_history, measure_only, run_checker
from onnxkit.pipeline.history import History
from onnxkit.pipeline.reporting import model_report
from onnxkit.pipeline.result import Packaging, Result, SettingsFiles
from onnxkit.report.bundle import ModelReport, bundle_report
from onnxkit.report.report import Report
from onnxkit.report.section import Section
from onnxkit.report.summary import Summary
from onnxkit.verify.claims import Approximate, Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import Finding, Gap, has_fault, superseded, without_runs
from onnxkit.verify.reference import VerificationOptions
from onnxkit.verify.verdict import decide
from onnxkit.workloads.bundle import Bundle
from onnxkit.workloads.decode.generation import Generated
from onnxkit.workloads.discovery import Workloads


@dataclass(frozen=True)
class Examination:
    """What a final check has found, and its part of the report."""

    findings: Sequence[Finding]
    section: Section | None = None


FinalCheck = Callable[[History, Executable], Examination]
"""Judges a result by something other than its reference, such as torch. If it measures, the report shows that."""


@dataclass(frozen=True)
class Pipeline:
    """What is done to a model."""

    passes: Sequence[Pass | BundlePass]
    conditions: VerificationOptions
    verify: bool = True
    strict: bool = False
    external_data: bool = False
    final_checks: Sequence[FinalCheck] = ()
    """They run after verification, even if that is off, unless it has found a fault."""

    @property
    def is_lossy(self) -> bool:
        return any(isinstance(step, Pass) and step.is_lossy for step in self.passes)

    def run(self, source: ModelSource | Bundle, output: PathLike | Destination | None = None) -> Result:
        """Take each model of the source through the passes, and verify it alone."""
        bundle = source if isinstance(source, Bundle) else Bundle.of(source)
        destination = (
            output if output is None or isinstance(output, Destination) else destination_of(bundle.folder, output)
        )
        if destination is not None:
            destination.require_writable()
        return Run(bundle, dict.fromkeys(bundle.names, self), destination).finish()

    def apply(self, model: ir.Model) -> list[Outcome]:
        """Run the passes on the model itself. Nothing is verified or written."""
        original = copy(model)
        conditions = self.conditions.fitted(Executable(original, model.meta.get(marks.PATH)))
        history = History(original, conditions, model=model)
        history.run(_before_bundle_pass(self.passes))
        return history.outcomes


@dataclass
class _Member:
    """One model of the bundle, at some time in the run."""

    name: str
    pipeline: Pipeline
    history: History
    pending: Sequence[Pass | BundlePass]
    """The passes that it has yet to get."""
    is_derived: bool = False
    """Whether a bundle pass has made it."""
    is_replaced: bool = False
    """Whether a bundle pass has made other models of it."""
    checker: CheckerResult = field(default_factory=CheckerResult)

    @property
    def is_only_passed_on(self) -> bool:
        """Whether all that happens to it is a bundle pass, which is verified as such."""
        return (self.is_derived or self.is_replaced) and not self.history.outcomes

    @property
    def is_changed(self) -> bool:
        model = self.history.model
        if self.is_derived or self.history.is_changed:
            return True
        moves_weights = self.pipeline.external_data and not model.meta[marks.EXTERNAL_DATA]
        return moves_weights and bool(encode(model).take_all_but_index_lists())


@dataclass(frozen=True)
class _Regrouping:
    """What a bundle pass has done."""

    outcome: BundleOutcome
    pipeline: Pipeline
    members: Sequence[_Member]
    """The models that it made."""


class Run:
    """Making a run runs the passes, on copies, and `finish` does the rest. `--check` and `--in-place` look between."""

    def __init__(
        self,
        bundle: Bundle,
        pipelines: Mapping[str, Pipeline],
        destination: Destination | None = None,
        workloads: Workloads | None = None,
        settings_files: SettingsFiles | None = None,
        started: float | None = None,
    ) -> None:
        """`started` is when the work began, if that was earlier, as when the originals have generated."""
        self._started = time.perf_counter() if started is None else started
        self._bundle = bundle
        self._destination = destination
        self._workloads = workloads or Workloads()
        self._settings_files = settings_files
        self._regroupings: list[_Regrouping] = []
        self._members: list[_Member] = []
        with walk.collector_paused():
            for name, source in bundle.sources.items():
                self._add(name, source, pipelines[name], pipelines[name].passes)
            self._advance()

    @property
    def changed(self) -> bool:
        return any(member.is_changed for member in self._results)

    @property
    def models(self) -> dict[str, ir.Model]:
        """The results, by name."""
        return {member.name: member.history.model for member in self._results}

    def finish(self) -> Result:
        """Verify the results and write them. Raises VerificationError, and writes nothing, unless all is well."""
        return self._finish(self._destination, verify=True)

    def preview(self) -> Result:
        """The results, of which only the ONNX checker has seen anything. Nothing is written."""
        return self._finish(None, verify=False)

    def _finish(self, destination: Destination | None, verify: bool) -> Result:
        for member in self._members:
            if not (member.is_replaced and member.is_only_passed_on):
                member.checker = run_checker(member.history)
        packaging = Packaging(
            self._bundle.folder,
            changed=[member.name for member in self._results if member.is_changed],
            with_external_data=[member.name for member in self._results if member.pipeline.external_data],
            settings_files=self._settings_files,
        )
        if destination is None:
            return Result.of(self.models, self._verified({}, verify), packaging)
        contents = replace(packaging.contents(self.models), inputs=self._inputs)
        with destination.staging(contents) as staged:
            report = self._verified(staged, verify)
        return Result.of(destination.published(contents), report, packaging)

    @property
    def _inputs(self) -> list[DataFile]:
        return [file for member in self._members for file in member.history.files]

    @property
    def _results(self) -> list[_Member]:
        return [member for member in self._members if not member.is_replaced]

    def _add(self, name: str, source: ModelSource, pipeline: Pipeline, passes: Sequence[Pass | BundlePass]) -> _Member:
        conditions = pipeline.conditions
        if not pipeline.verify:
            conditions = replace(conditions, own_rules=(), verify_edits=False)
        with self._naming(name):
            history = History(source, conditions, self._workloads.generation_of(name))
        member = _Member(name, pipeline, history, passes)
        self._members.append(member)
        return member

    def _advance(self) -> None:
        """Run each model's passes up to a bundle pass, which then takes all the models that have come to it."""
        fresh = list(self._members)
        while True:
            for member in sorted(fresh, key=lambda member: self._workloads.turn_of(member.name)):
                self._run_own_passes(member)
            waiting = [member for member in self._results if member.pending]
            if not waiting:
                return
            fresh = self._regroup([member for member in waiting if member.pending[0] is waiting[0].pending[0]])

    def _run_own_passes(self, member: _Member) -> None:
        passes = _before_bundle_pass(member.pending)
        member.pending = member.pending[len(passes) :]
        if not passes and (member.pending or member.is_derived):
            return
        with self._naming(member.name):
            member.history.run(passes)
        if isinstance(member.history.claim, Approximate):
            self._workloads.settle(member.name, Executable(member.history.model))

    def _regroup(self, members: Sequence[_Member]) -> list[_Member]:
        """Run the bundle pass that these models wait for, and return the models that it makes."""
        step, *rest = members[0].pending
        assert isinstance(step, BundlePass)
        given = {}
        for member in members:
            history = member.history
            given[member.name] = Executable(history.model, None if history.outcomes else path_of(history.source))
            member.is_replaced = True
        outcome = step.run(given)
        pipeline = members[0].pipeline
        for old, new in outcome.chains.items():
            self._workloads.follow(old, new, {name: Executable(outcome.models[name]) for name in new.names})
        made = []
        for name, model in outcome.models.items():
            conditions = self._workloads.conditions_of_derived(name, pipeline.conditions)
            made.append(self._add(name, model, replace(pipeline, conditions=conditions), rest))
            made[-1].is_derived = True
        self._regroupings.append(_Regrouping(outcome, pipeline, made))
        return made

    def _verified(self, staged: Mapping[str, StagedModel], verify: bool) -> Report:
        """The report. Raises VerificationError, with the report so far, at the first step that is not accepted."""
        results = {
            name: Executable(model, staged[name].path if name in staged else None)
            for name, model in self.models.items()
        }
        models: list[ModelReport] = []
        joint: list[Finding] = []
        generated: list[Generated] = []

        def report() -> Report:
            return self._report(models, joint, generated)

        def require_accepted(findings: Sequence[Finding], is_strict: bool) -> None:
            verification = decide(findings)
            if verification.is_accepted(is_strict and verify):
                return
            rejected = report()
            if has_fault(findings):
                raise VerificationError(rejected.verification.reason, rejected)
            reason = f"--strict, and the result could not be verified: {rejected.verification.reason}"
            raise VerificationError(reason, rejected)

        for member in self._members:
            is_written = not member.is_replaced and member.name in staged
            result = Executable(member.history.model) if member.is_replaced else results[member.name]
            with self._naming(member.name):
                models.append(self._examined(member, result, staged[member.name].size if is_written else None, verify))
            require_accepted(models[-1].findings, member.pipeline.strict)
        for regrouping in self._regroupings:
            findings = self._examine_regrouping(regrouping, results, verify)
            joint += findings
            require_accepted(findings, regrouping.pipeline.strict)
        if verify:
            for found, is_strict in self._generate(results):
                generated.append(found)
                require_accepted(found.findings, is_strict)
        for file in self._inputs:  # or the verdict is about another model
            file.require_unchanged()
        return report()

    def _examined(self, member: _Member, result: Executable, size: int | None, verify: bool) -> ModelReport:
        history, pipeline = member.history, member.pipeline
        findings: list[Finding]
        if member.is_only_passed_on:
            findings = []
        elif member.checker.finding is not None:
            findings = [member.checker.finding]
        elif not verify:
            findings = [Gap("nothing changed")]
        elif pipeline.verify:
            findings = examine_history(history, result)
        else:
            findings = measure_only(history, result)
        for outcome in history.outcomes:
            findings += outcome.findings

        sections = []
        for final_check in pipeline.final_checks:
            if verify and not member.is_replaced and not has_fault(findings):
                examination = final_check(history, result)
                findings = superseded(findings, by=examination.findings)
                if examination.section is not None:
                    sections.append(examination.section)
        findings = without_runs(findings)
        derived_name = member.name if member.is_derived else None
        report = model_report(history, findings, member.checker, size, sections, pipeline.conditions, derived_name)
        return ModelReport(
            member.name, report, findings, is_input=not member.is_derived, is_result=not member.is_replaced
        )

    def _examine_regrouping(
        self, regrouping: _Regrouping, results: Mapping[str, Executable], verify: bool
    ) -> list[Finding]:
        outcome, pipeline = regrouping.outcome, regrouping.pipeline
        if has_fault(outcome.findings):
            return list(outcome.findings)
        if not (verify and pipeline.verify):
            return [*outcome.findings, TURNED_OFF]
        made = {}
        for member in regrouping.members:
            is_written_as_made = member.is_only_passed_on and not member.is_replaced
            made[member.name] = results[member.name] if is_written_as_made else member.history.unedited
        return [*outcome.findings, *without_runs(outcome.examine(made, pipeline.conditions))]

    def _generate(self, results: Mapping[str, Executable]) -> Iterator[tuple[Generated, bool]]:
        """Let the results generate as the originals did. Each finding comes with whether it is judged strictly."""
        for generation in self._workloads.generations:
            members = [member for member in self._results if member.name in generation.chain.names]
            claims = [member.history.claim for member in members]
            loss = next((claim for claim in claims if isinstance(claim, Approximate)), None)
            is_compressed = loss is not None and loss.chosen_by is not None
            if is_compressed or any(member.pipeline.verify for member in members):
                found = generation.examine(generation.chain, {**generation.models, **results}, loss or Exact())
                yield found, any(member.pipeline.strict for member in members)

    def _report(
        self, models: Sequence[ModelReport], joint: Sequence[Finding], generated: Sequence[Generated]
    ) -> Report:
        folder = self._bundle.folder
        warnings = [*(folder.warnings if folder else ()), *self._workloads.warnings]
        summaries: dict[str, Summary] = {model.name: model.report.after for model in models}
        sections = []
        for regrouping in self._regroupings:
            outcome = regrouping.outcome
            warnings += outcome.warnings
            if summaries.keys() >= outcome.models.keys():
                sections.append(outcome.describe({name: summaries[name] for name in outcome.models}))
        report = bundle_report(models, joint, generated, is_folder=folder is not None)
        return replace(
            report,
            warnings=[*warnings, *report.warnings],
            sections=[*report.sections, *sections],
            seconds=time.perf_counter() - self._started,
        )

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        """In a folder, an error says which model it is about."""
        try:
            yield
        except OnnxkitError as error:
            if self._bundle.folder is not None and name not in str(error):
                error.args = (f"{name}: {error}",)
            raise


def _before_bundle_pass(passes: Sequence[Pass | BundlePass]) -> list[Pass]:
    leading = takewhile(lambda step: not isinstance(step, BundlePass), passes)
    return [step for step in leading if isinstance(step, Pass)]
