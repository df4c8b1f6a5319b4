"""The runner: it loads a model and runs passes, and then checks, verifies, writes and reports. It knows no pass."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import takewhile
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxkit.engines.preload import Preload
from onnxkit.errors import OptionError, VerificationError
from onnxkit.graph import marks, walk
from onnxkit.io.copy import copy
from onnxkit.io.encode import encode
from onnxkit.io.load import ModelSource, PathLike, files_of, load, path_of
from onnxkit.io.naming import runtimes_can_open
from onnxkit.io.save import publish, require_writable, save, staged, to_proto
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.passes.edit_stage import EditStage, joined, movements
from onnxkit.passes.stretch import Stretch
from onnxkit.report import advice
from onnxkit.report.report import Report
from onnxkit.report.section import Section
from onnxkit.report.summary import Summary, size_on_disk
from onnxkit.rewrite.record import EditCounter, Tally
from onnxkit.shapes.annotate import forget_shapes
from onnxkit.verify.branches import branches
from onnxkit.verify.checker import check
from onnxkit.verify.claims import Approximate, Exact, Remapped, Resized
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker
from onnxkit.verify.local.audit import Audit
from onnxkit.verify.local.check import LocalCheck
from onnxkit.verify.lossy import lossy_verdict, without_loss
from onnxkit.verify.reference import Conditions, Reference
from onnxkit.verify.verdicts import Verification


@dataclass
class Result:
    model: ir.Model
    report: Report
    changed: bool
    """False when there was nothing to do, as for a model that is slim already."""
    _external_data: bool = field(default=False, repr=False)

    def save(self, path: PathLike) -> None:
        """Write the model atomically. It may replace the file that it came from."""
        save(self.model, path, external_data=self._external_data)
        self.model = load(path)  # the files that held its weights may be gone

    def to_proto(self) -> onnx.ModelProto:
        return to_proto(self.model)


@dataclass(frozen=True)
class Pipeline:
    passes: Sequence[Pass]
    conditions: Conditions
    verify: bool = True
    strict: bool = False
    external_data: bool = False
    data_name: str | None = None
    """For the file with the weights, if it is not to be named after the model."""
    own_rules: Sequence[str] = ()
    """The names of the user's rules. The report mentions those that never fire."""

    def start(self, source: ModelSource, destination: Path | None = None) -> Run:
        """Run the passes on a copy. Nothing is written to `destination` yet, but a bad one fails before the work."""
        with walk.collector_paused():
            run = Run(self, source)
            if destination is not None:
                require_writable(destination)
                run.preload_original(destination)
            run.advance()
        return run

    def run(self, source: ModelSource, output: PathLike | None = None, witness: Witness | None = None) -> Result:
        destination = None if output is None else Path(output)
        result = self.start(source, destination).finish(destination, witness=witness)
        return result if destination is None else replace(result, model=load(destination))


Witness = Callable[[Executable, bool], tuple[Verification, Section]]
"""Judges a model by something other than ONNX. The flag is False if the result is meant to differ from the source."""


def require_accepted(report: Report, is_strict: bool) -> None:
    if (verification := report.verification).status == "failed":
        raise VerificationError(verification.reason, report)
    if verification.status == "skipped" and is_strict:
        raise VerificationError(f"--strict, and the result could not be verified: {verification.reason}", report)


def _resolves(step: Pass, model: ir.Model) -> bool:
    try:
        step.resolve(model)
    except OptionError:
        return False
    return True


class Run:
    """Two phases, because `--check` and `--in-place` need the result before it is verified."""

    def __init__(self, pipeline: Pipeline, source: ModelSource) -> None:
        self._source, self._started = source, time.perf_counter()
        self.model, path = load(source), path_of(source)
        self._pipeline = pipeline = replace(
            pipeline, conditions=pipeline.conditions.fitted(Executable(self.model, path))
        )
        self._files = files_of(self.model)
        self._before = Summary.of(self.model, size_on_disk(path, self.model) if path else None)
        self._tally, self._outcomes = Tally(), list[Outcome]()
        self._edits: list[EditStage] = []
        """The result of the last is the original from there on."""
        self._preload: Preload | None = None
        self._context = Context(pipeline.conditions, [self._original], [self._tally])
        self._stretches = [self._stretch(partial(load, source))]

    def preload_original(self, destination: Path) -> None:
        """While the passes run, if the file itself is sure to be run next. In place, it may turn out to be slim."""
        pipeline, path = self._pipeline, path_of(self._source)
        is_exact = not any(step.is_edit or step.is_lossy for step in pipeline.passes)
        if (
            pipeline.verify
            and is_exact
            and path is not None
            and path != destination
            and runtimes_can_open(path)
            and not branches(self.model)
        ):
            self._preload = Preload(path, pipeline.conditions.runtime)

    def advance(self) -> None:
        passes, model, context = self._pipeline.passes, self.model, self._context
        late = [step for step in passes if not _resolves(step, model)]
        for index, step in enumerate(passes):
            if not any(later.is_edit for later in passes[index:]):
                while late:  # the names may be those that the edits have made
                    late.pop().resolve(model)
            before = copy(model) if step.is_lossy or (step.is_edit and self._stretches[-1].passes) else None
            if before is not None and step.is_lossy and context.claim is None:
                context.originals[1:] = [partial(Executable, before)]
            context.tidying = list(takewhile(lambda later: not later.is_lossy, passes[index + 1 :]))
            context.auditors = [counter := EditCounter(), *filter(None, [self._stretches[-1].audit])]
            self._outcomes.append(outcome := step.run(model, context))
            if not outcome.changed:
                continue
            if isinstance(outcome.claim, (Remapped, Resized)):
                earlier = self._original_now() if before is None else partial(Executable, before)
                self._edits.append(EditStage(str(step), outcome.claim, self._stretches[-1], earlier, copy(model)))
                self._stretches = [self._stretch(partial(copy, self._edits[-1].after))]
            elif isinstance(outcome.claim, Approximate):
                context.claim = context.claim.then(outcome.claim) if context.claim else outcome.claim
                self._stretches[-1].end = before
                self._stretches.append(self._stretch(partial(copy, copy(model)), context.claim.half))
            else:
                self._stretches[-1].passes.append(step)
                self._stretches[-1].edits += counter.counts
        marks.clear(model)

    def _stretch(self, start: Callable[[], ir.Model], half: ir.DataType | None = None) -> Stretch:
        """One that starts from the model as it is now."""
        if not (conditions := self._pipeline.conditions).verify_edits:
            return Stretch(start, half)
        sizes = FeedMaker(self.model, conditions.distinct_dims).sizes.small_settings()
        return Stretch(start, half, audit=Audit(LocalCheck(conditions, sizes), checks_all=True))

    @property
    def claim(self) -> Exact | Approximate:
        """About the result, beside the model as the user has edited it."""
        return self._context.claim or Exact()

    @property
    def changed(self) -> bool:
        if any(outcome.changed for outcome in self._outcomes):
            return True
        after = replace(Summary.of(self.model, self._before.size_bytes), ir_version=self._before.ir_version)
        moves_weights = self._pipeline.external_data and not self.model.meta[marks.EXTERNAL_DATA]
        return after != self._before or (moves_weights and bool(encode(self.model).take_all_but_index_lists()))

    def finish(self, destination: Path | None, verify: bool = True, witness: Witness | None = None) -> Result:
        """Nothing is written to `destination` unless all is well. With `verify` off, even a strict run passes."""
        pipeline = self._pipeline
        fault, verification = self._check()
        sections = [outcome.section for outcome in self._outcomes if outcome.section is not None]
        with ExitStack() as stack:
            draft = destination and stack.enter_context(
                staged(self.model, destination, pipeline.external_data, pipeline.data_name)
            )
            result = Executable(self.model, draft.path if draft else None)
            verification = verification or (
                self._verify(result) if verify else Verification("skipped", "nothing changed")
            )
            sections += movements(self._edits)
            if witness is not None and verification.status != "failed":
                is_same = not self._edits and self._context.claim is None
                testimony, section = witness(result if is_same else Executable(load(self._source)), is_same)
                is_final = (
                    is_same or testimony.status == "failed" or (testimony.status == "skipped" and pipeline.strict)
                )
                verification, sections = testimony if is_final else verification, [*sections, section]
            for file in self._files:  # or the verdict is about another model
                file.require_unchanged()
            report = self._report(verification, fault, draft.size if draft else None, sections)
            require_accepted(report, verify and pipeline.strict)
            if draft:
                publish([draft], self._files)
        return Result(self.model, report, self.changed, pipeline.external_data)

    def _original(self) -> Executable:
        return self._original_now()()

    def _original_now(self) -> Callable[[], Executable]:
        """Gives a fresh copy of the source, as the user has edited it so far."""
        start, path = self._stretches[0].start, None if self._edits else path_of(self._source)
        return lambda: Executable(start(), path, self._preload)

    def _check(self) -> tuple[str | None, Verification | None]:
        """The checker's first complaint, and a failure if it has one that it does not have about the original."""
        original = cache(lambda: check(self._original().model))
        with walk.collector_paused():
            if (faults := check(self.model)).new_since(original) is not None:
                forget_shapes(self.model.graph)  # onnx's inference differs from the runtimes' in a few corners
                faults = check(self.model)
        for reason in filter(None, (stage.checker_fault() for stage in self._edits if faults.first)):
            return faults.first, Verification("failed", reason)
        if (fault := faults.new_since(original)) is None:
            return faults.first, None
        if (cause := advice.certain_failure(self._original().model)) is not None:  # which folding has brought to light
            return faults.first, Verification("skipped", f"the original cannot run: {cause}")

        def is_right(model: ir.Model) -> bool:
            return check(model).new_since(original) is None

        stretch = next(it for it in self._stretches if it.end is None or not is_right(it.end))
        failure = Verification("failed", f"the result fails the ONNX checker: {fault}")
        return faults.first, failure.noting(stretch.culprit(self._pipeline.conditions, is_right), ". ")

    def _verify(self, result: Executable) -> Verification:
        edits: list[Verification] = []
        for stage in self._edits if self._pipeline.verify else ():
            edits += stage.verdicts(self._pipeline.conditions)
            if (failure := next((it for it in edits if it.status == "failed"), None)) is not None:
                return failure
        rest, is_exact = self._verify_rewrites(result), self._context.claim is None
        if edits and rest.status == "skipped" and not rest.feeds and self._edits[0].ran(self._pipeline.conditions):
            reason = (rest.reason or "").replace("the original does not run", "the edited model does not run")
            rest, is_exact = replace(rest, reason=reason), False
        return joined(edits, rest, is_exact)

    def _verify_rewrites(self, result: Executable) -> Verification:
        """Each exact stretch against its own start, since a budget would hide a slightly wrong rule. Then the whole."""
        conditions, claim, (first, *later) = self._pipeline.conditions, self.claim, self._stretches
        if not self._pipeline.verify:
            # A quantised model's error is part of the result.
            is_measured = isinstance(claim, Approximate) and claim.chosen_by and conditions.workload is None
            return (
                self._context.reference.judge(result, claim)
                if is_measured
                else Verification("skipped", "it was turned off")
            )
        is_shared = first.end is not None and self._context.measures_original(conditions)
        reference = self._context.reference if is_shared else Reference.of(self._original(), conditions)
        if first.end is None:
            return first.verdict(reference, result, conditions)
        verdicts = [first.verdict(reference, Executable(first.end), conditions)] if first.passes else []
        for stretch in (it for it in later if it.passes):
            verdicts.append(stretch.own_verdict(self.model, replace(conditions, feeds=reference.feeds)))
        failures = (verdict for verdict in verdicts if verdict.status == "failed")
        assert isinstance(claim, Approximate)
        if conditions.workload is not None:  # whose runner judges the loss, on all its models together
            return next(failures, None) or without_loss(verdicts)
        return next(failures, None) or lossy_verdict(self._context.reference, result, claim, verdicts)

    def _report(
        self, verification: Verification, fault: str | None, size: int | None, sections: list[Section]
    ) -> Report:
        warnings = list(self._pipeline.conditions.warnings)
        warnings += [text for outcome in self._outcomes for text in outcome.warnings]
        warnings += [f"{stage.name}: {guess}" for stage in self._edits for guess in stage.claim.guesses]
        if fault is not None and verification.status != "failed":
            is_old = check(self._original().model).first is not None
            subject = "the original fails the ONNX checker, and so does the result" if is_old else "the checker says"
            warnings.append(f"{subject}: {fault}")
        refusals = [refusal for outcome in self._outcomes for refusal in outcome.refusals]
        after = Summary.of(self.model, size)
        hints = advice.hints(self.model, refusals)
        hints += advice.idle_rules(self._pipeline.own_rules, self._tally.counts)
        return Report(
            before=self._before,
            after=after,
            verification=verification,
            checker_passed=fault is None,
            rules=dict(self._tally.counts.most_common()),
            warnings=warnings,
            hints=hints,
            seconds=time.perf_counter() - self._started,
            sections=sections,
            refusals=refusals,
            examples=self._tally.examples,
            is_approximate=self._context.claim is not None,
        )
