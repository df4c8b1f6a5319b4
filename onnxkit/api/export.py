"""`export`: trace, slim, compare with torch at other sizes, write."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxkit.api.options import Options
from onnxkit.errors import OnnxkitError, VerificationError
from onnxkit.interop.torch.dynamic_axes import Arrays, Axes, DynamicAxes
from onnxkit.io.clashes import require_apart
from onnxkit.io.load import PathLike, path_of
from onnxkit.io.save import require_writable
from onnxkit.pipeline import Job, Result
from onnxkit.report.section import Section
from onnxkit.report.summary import size_on_disk
from onnxkit.runtime.session import Outputs, RunError
from onnxkit.verify.difference import Tolerance, compare_runs, worst
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Verification

_Runs = Sequence[tuple[Arrays, Outputs]]


def require_torch() -> None:
    for package in ("torch", "onnxscript"):
        if importlib.util.find_spec(package) is None:
            raise OnnxkitError(
                f"export needs {package}, which comes with the torch extra: pip install 'onnxkit[torch]'"
            )


def export(
    module: Any,
    example_inputs: Any = None,
    path: PathLike | None = None,
    *,
    method: str | None = None,
    dynamic_axes: DynamicAxes | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    **options: Any,
) -> Result:
    """A slim ONNX model that was checked against torch, also written to `path` if that is given.

    `module` is an nn.Module, a bound method of one, an ExportedProgram or a .pt2 file. `example_inputs` is a tensor,
    a tuple of arguments or a dict of keyword arguments. `dynamic_axes` is as in `{"x": {0: "batch"}}`.
    The further options are those of `slim`. docs/export.md has the details.
    """
    started, settings = time.perf_counter(), Options.of(options)
    require_torch()
    from onnxkit.interop.torch.program import Program

    if path is not None:
        require_apart([(None, path)], [path_of(module), *settings.files])
        require_writable(Path(path))
    program = Program(module, method, example_inputs, input_names)
    with program.evaluating():
        names = program.output_names(output_names)
        axes = Axes.of(program.example, dynamic_axes or {}, names).including(program.saved_axes())
        traced, bounds = program.to_onnx(axes, names)
        runs, unvaried = axes.others(lambda feed: program.run(feed, names), bounds) if settings.verify else ([], [])
        runs.insert(0, (program.example, program.run(program.example, names) or {}))
    result = _slimmed_and_compared(traced, runs, settings)
    warnings = [f"torch accepted no other size of axis {label!r}, so none was compared" for label in unvaried]
    report = replace(result.report, warnings=[*result.report.warnings, *warnings])
    if path is not None:
        result.save(path)
        report = replace(report, after=replace(report.after, size_bytes=size_on_disk(Path(path), result.model)))
    return replace(result, report=replace(report, seconds=time.perf_counter() - started))


def _slimmed_and_compared(traced: ir.Model, runs: _Runs, options: Options) -> Result:
    is_halved = options.fp16 or options.bf16
    if not options.feeds and not options.edits_interface:
        options = replace(options, feeds=[feed for feed, _ in (runs if is_halved else runs[:1])])
    result = Job(traced, options).finish(None)
    if not options.verify:
        return result
    # A result that is meant to differ from torch is held against the traced model, and that against torch.
    is_altered = options.edits_interface or is_halved
    verification = _against_torch(traced if is_altered else result.model, runs, options)
    is_final = not is_altered or verification.status == "failed"
    report = replace(
        result.report,
        verification=verification if is_final else result.report.verification,
        sections=[*result.report.sections, _section(verification, "traced model" if is_altered else "result")],
    )
    if verification.status == "failed" or (verification.status == "skipped" and options.strict):
        raise VerificationError(verification.reason, report)
    return replace(result, report=report)


def _against_torch(model: ir.Model, runs: _Runs, options: Options) -> Verification:
    subject, tolerance, actual = Executable(model), Tolerance(options.rtol, options.atol), list[Outputs]()
    shapes = [{name: list(array.shape) for name, array in feed.items()} for feed, _ in runs]
    if subject.random_outputs:
        return Verification("skipped", "the model draws random numbers, which differ from torch's")
    try:
        with subject.opened(options.provider) as session:
            actual.extend(session.run(feed) for feed, _ in runs)
    except RunError as error:
        # Where not even the example runs, the runtime may only lack a kernel.
        reason = f"the model does not run at {_spelled(shapes[len(actual)])}, where torch does: {error}"
        return Verification("failed" if actual else "skipped", reason)
    expected = [outputs for _, outputs in runs]
    passed = Verification("passed", None, compare_runs(expected, actual, tolerance), session.provider, shapes)
    for shape, want, got in zip(shapes, expected, actual, strict=True):
        for name, difference in compare_runs([want], [got], tolerance).items():
            if not difference.passed:
                reason = f"output {name!r} differs from torch's at {_spelled(shape)}: {difference}"
                return replace(passed, status="failed", reason=reason)
    return passed


def _section(verification: Verification, compared: str) -> Section:
    error = worst(verification.outputs.values()).max_abs_error if verification.status == "passed" else None
    lines = [
        verification.reason or f"the {compared} is within {error:.2g} of torch at",
        *map(_spelled, verification.feeds),
    ]
    data = {"status": verification.status, "max_abs_error": error, "feeds": verification.feeds}
    return Section("export", "comparison with torch", lines, data=data)


def _spelled(shapes: Mapping[str, list[int]]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in shapes.items())
