"""`slim`: load, edit the interface, rewrite, lower precision, write, check, verify, rename, report."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxkit.api.half import HalfStep
from onnxkit.api.options import Options
from onnxkit.errors import OptionError, VerificationError
from onnxkit.graph import constants, marks, walk
from onnxkit.interop.source import as_source
from onnxkit.io.clashes import require_apart
from onnxkit.io.encode import encode
from onnxkit.io.load import ModelSource, PathLike, files_of, load, path_of
from onnxkit.io.save import require_writable, save, staged, to_proto
from onnxkit.passes.edit.cut import select_inputs, select_outputs
from onnxkit.passes.edit.input_shapes import dimension_names, fix_shapes, fixed_already
from onnxkit.passes.half.summary import precision_section
from onnxkit.passes.opset import convert_opset
from onnxkit.report import advice
from onnxkit.report.report import Report
from onnxkit.report.summary import Summary, size_on_disk
from onnxkit.rewrite.driver import rewrite
from onnxkit.shapes.annotate import annotate
from onnxkit.shapes.facts import Assumptions, Facts
from onnxkit.verify.difference import Tolerance
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.files import read_feeds
from onnxkit.verify.judge import Judge
from onnxkit.verify.reference import Comparison, Verification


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


def slim(model: Any, output: PathLike | None = None, **options: Any) -> Result:
    """The smallest model that computes the same, checked against the original, which is left as it was.

    `model` is a path, a ModelProto, an onnx_ir.Model or a graphsurgeon Graph. The result is also written to
    `output`, if given. The options mirror the command's flags; docs/library.md lists them.
    """
    source, settings = as_source(model), Options.of(options)
    require_apart([(path_of(source), output)], settings.files)
    job = Job(source, settings)
    result = job.finish(None if output is None else Path(output))
    if output is not None:
        result.model = load(output)
    return result


class Job:
    """One run. Making it does the rewriting, and `finish` checks, verifies and writes."""

    def __init__(self, source: ModelSource, options: Options, destination: Path | None = None) -> None:
        self._started = time.perf_counter()
        self._source, self._options = source, options
        self._path = path_of(source)
        self._feeds = read_feeds(options.feeds)
        self._settings = options.settings()
        self._warnings: list[str] = []
        with walk.collector_paused():
            model = load(source)
            self.files = files_of(model)
            if destination is not None:
                require_writable(destination)
            self._before = Summary.of(model, size_on_disk(self._path, model) if self._path else None)
            request = options.half_request()
            self._half = request and HalfStep(model, request, self._settings, self._feeds, options.provider)
            self.model = self._at_opset(self._edit_interface(model))
            if self._half:
                self._half.mark(self.model)
            self._record = rewrite(self.model, self._settings)
            self._judge = Judge(self._reference, self._start, self._settings, self._record.edits)
            if self._half:
                self._half.run(self.model, self._record)
                self._warnings += self._half.conversion.warnings
            self._annotate(self._record.facts)

    @property
    def changed(self) -> bool:
        after = Summary.of(self.model, self._before.size_bytes)
        moves_weights = self._options.external_data and not self.model.meta[marks.EXTERNAL_DATA]
        is_same = replace(after, ir_version=self._before.ir_version) == self._before
        is_edited = self._record.edits or (self._half and self._half.conversion.changed)
        return bool(is_edited or not is_same or (moves_weights and _has_bulk(self.model)))

    def finish(self, destination: Path | None, verify: bool = True) -> Result:
        """Nothing is written to `destination` unless all is well. With `verify` off, even a strict run passes."""
        with walk.collector_paused():
            fault, new_fault = self._judge.check(self.model)
        with ExitStack() as stack:
            draft = destination and stack.enter_context(staged(self.model, destination, self._options.external_data))
            if new_fault is not None:
                verification = self._judge.rejection(new_fault)
            elif verify and self._options.verify:
                verification = self._verify(Executable(self.model, draft.path if draft else None))
            else:
                verification = Verification("skipped", "it was turned off" if verify else "nothing changed")
            for file in self.files:  # or the verdict is about another model
                file.require_unchanged()
            report = self._report(verification, fault, draft.size if draft else None)
            if verification.status == "failed":
                raise VerificationError(verification.reason, report)
            if verification.status == "skipped" and verify and self._options.strict:
                raise VerificationError(
                    f"--strict, and the result could not be verified: {verification.reason}", report
                )
            if draft:
                draft.publish(self.files)
        return Result(self.model, report, self.changed, self._options.external_data)

    def _edit_interface(self, model: ir.Model) -> ir.Model:
        options = self._options
        if options.freeze_initializers:
            constants.freeze_initializers(model)
        if options.outputs:
            unread = advice.unread_inputs(model)
            select_outputs(model, options.outputs)
        dims = dict(options.dims)
        if options.inputs:
            # The sizes of the new inputs follow from those of the old ones, whose names go with them.
            early = {name: dims.pop(name) for name in dimension_names(model) if name in dims}
            if early:
                fix_shapes(model, {}, early)
            select_inputs(model, options.inputs)
        elif options.outputs:
            self._warnings += [text for text in advice.unread_inputs(model) if text not in (*unread, *self._warnings)]
        for name in fixed_already(model, dims, is_cut=bool(options.inputs)):
            del dims[name]
            text = f"no input dimension is named {name!r}, so it is taken to be fixed already"
            self._warnings += [text] if dimension_names(model) and text not in self._warnings else []
        if options.input_shapes or dims:
            fix_shapes(model, options.input_shapes, dims, options.distinct_dims)
        return model

    def _at_opset(self, model: ir.Model) -> ir.Model:
        if self._options.opset is not None:
            convert_opset(model, self._options.opset)
            return model
        for opset in self._settings.target.preferred_opsets:
            if model.opset_imports.get("", opset) < opset:
                with suppress(OptionError):  # a refusal leaves the model at its opset
                    convert_opset(model, opset)
        return model

    def _reference(self) -> ir.Model:
        """What the result must compute the same as."""
        return self._edit_interface(load(self._source))

    def _start(self) -> ir.Model:
        return self._at_opset(self._reference())

    def _annotate(self, facts: Facts | None) -> None:
        # The next run will know only what this graph shows, and must write the same labels.
        if facts is None or facts.assumptions.minimums:
            facts = Facts(self.model.graph, Assumptions(self._options.distinct_dims))
        annotate(facts)
        self._warnings += advice.rejected_nodes(facts, self._settings.target)
        self._warnings += advice.frozen_dimensions(facts)

    def _verify(self, result: Executable) -> Verification:
        options = self._options
        original = Executable(self._reference(), None if options.edits_interface else self._path)
        tolerance = Tolerance(options.rtol, options.atol)
        comparison = Comparison(original, self._feeds, tolerance, options.provider, options.distinct_dims)
        if not self._half or self._half.exact is None:
            return self._judge.verdict(comparison, result)
        # A half type's tolerance would hide a slightly wrong rewrite, so the rewrites are judged first, in float32.
        if self._judge.edits or self._before.opsets != self.model.opset_imports:
            rewrites = self._judge.verdict(comparison, Executable(self._half.exact))
            if rewrites.status == "failed":
                return rewrites
        return self._half.verdict(comparison, result)

    def _report(self, verification: Verification, fault: str | None, size: int | None) -> Report:
        record, warnings = self._record, list(self._warnings)
        if fault is not None and verification.status != "failed":
            warnings.append(f"the original fails the ONNX checker, and so does the result: {fault}")
        return Report(
            before=self._before,
            after=Summary.of(self.model, size),
            verification=verification,
            checker_passed=fault is None,
            rules=dict(record.counts.most_common()),
            warnings=warnings,
            hints=advice.hints(self.model, record.refusals),
            seconds=time.perf_counter() - self._started,
            sections=[precision_section(self._half.conversion, verification)] if self._half else [],
            refusals=record.refusals,
            examples=record.examples,
        )


def _has_bulk(model: ir.Model) -> bool:
    return bool(encode(model).take_all_but_index_lists())
