"""`export`: trace, slim, compare with torch at other sizes, write."""

from __future__ import annotations

import importlib.util
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from onnxkit.api.options import Options
from onnxkit.api.pipelines import slim_pipeline
from onnxkit.engines.session import spell_feed
from onnxkit.errors import OnnxkitError
from onnxkit.interop.torch.dynamic_axes import Axes
from onnxkit.io.clashes import require_apart
from onnxkit.io.load import PathLike, path_of
from onnxkit.io.save import require_writable
from onnxkit.metrics.layout import Layouts
from onnxkit.metrics.tolerance import worst
from onnxkit.options.keywords import ExportKeywords
from onnxkit.pipeline import Examination, Result
from onnxkit.pipeline.history import History
from onnxkit.report.section import Section
from onnxkit.verify.checks import examine
from onnxkit.verify.comparison import Comparison
from onnxkit.verify.executable import Executable
from onnxkit.verify.findings import Measured, has_fault, without
from onnxkit.verify.reference import Reference
from onnxkit.verify.verdict import decide
from onnxkit.verify.workload import Single
from onnxkit.workloads.torch import Torch


def require_torch() -> None:
    for package in ("torch", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            raise OnnxkitError(
                f"export needs {package}, which comes with the torch extra: pip install 'onnxkit[torch]'"
            )


def export(
    module: Any, example_inputs: Any = None, path: PathLike | None = None, **options: Unpack[ExportKeywords]
) -> Result:
    """A slim ONNX model that was checked against torch, also written to `path` if that is given.

    `module` is an nn.Module, a bound method of one, an ExportedProgram or a .pt2 file. `example_inputs` is a tensor,
    a tuple of arguments or a dict of keyword arguments. `dynamic_axes` is as in `{"x": {0: "batch"}}`.
    The further options are those of `slim`. docs/reference/export.md has the details.
    """
    started, settings = time.perf_counter(), Options.of("export", options)
    require_torch()
    from onnxkit.interop.torch.program import Program

    if path is not None:
        require_apart([(None, path)], [path_of(module), *settings.files])
        require_writable(Path(path))
    program = Program(module, settings.method, example_inputs, settings.input_names)
    with program.evaluating():
        names = program.output_names(settings.output_names)
        axes = Axes.of(program.example, settings.dynamic_axes or {}, names).including(program.saved_axes())
        traced, bounds = program.to_onnx(axes, names)
        torch = Torch(lambda feed: program.run(dict(feed), names))
        runs, unvaried = axes.others(torch.outputs_on, bounds) if settings.verify else ([], [])
        runs.insert(0, (program.example, torch.outputs_on(program.example) or {}))
    if not settings.feeds and not settings.edits_interface:
        is_half = settings.half_request() is not None
        settings = replace(settings, feeds=[feed for feed, _ in (runs if is_half else runs[:1])])

    pipeline = slim_pipeline(settings)
    if settings.verify:
        check = partial(_check_against_torch, Reference(settings.conditions(), torch, runs))
        pipeline = replace(pipeline, final_checks=[*pipeline.final_checks, check])
    result = pipeline.run(traced, path)
    warnings = [f"torch accepted no other size of axis {label!r}, so none was compared" for label in unvaried]
    seconds = time.perf_counter() - started
    return replace(
        result, report=replace(result.report, warnings=[*result.report.warnings, *warnings], seconds=seconds)
    )


def _check_against_torch(torch: Reference, history: History, result: Executable) -> Examination:
    """A result that is meant to differ from torch is held against the traced model, and that against torch."""
    is_meant_to_differ = bool(history.edits) or history.context.claim is not None
    compared = history.unedited if is_meant_to_differ else result
    torch.layouts = Layouts(compared.model, torch.feeds)
    findings = examine(Comparison(torch, Single(compared)))

    verification = decide(findings)
    error = worst(verification.outputs.values()).max_abs_error if verification.is_accepted(is_strict=True) else None
    subject = "traced model" if is_meant_to_differ else "result"
    lines = [verification.reason or f"the {subject} is within {error:.2g} of torch at"]
    lines += map(spell_feed, verification.feeds)
    data = {"status": verification.status, "max_abs_error": error, "feeds": verification.feeds}
    if is_meant_to_differ and not has_fault(findings):  # the report's figures are those of the result
        findings = without(Measured, findings)
    return Examination(findings, Section("export", "comparison with torch", lines, data=data))
