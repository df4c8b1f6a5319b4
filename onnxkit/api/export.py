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
from onnxkit.errors import OnnxkitError
from onnxkit.interop.torch.dynamic_axes import Axes
from onnxkit.io.clashes import require_apart
from onnxkit.io.load import PathLike, path_of
from onnxkit.io.save import require_writable
from onnxkit.metrics.tolerance import worst
from onnxkit.options.keywords import ExportKeywords
from onnxkit.pipeline import Result
from onnxkit.report.section import Section
from onnxkit.verify.claims import Exact
from onnxkit.verify.executable import Executable
from onnxkit.verify.reference import Reference
from onnxkit.verify.verdicts import Verification, spell_feed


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
    The further options are those of `slim`. docs/export.md has the details.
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
        runs, unvaried = axes.others(lambda feed: program.run(feed, names), bounds) if settings.verify else ([], [])
        runs.insert(0, (program.example, program.run(program.example, names) or {}))
    if not settings.feeds and not settings.edits_interface:
        settings = replace(settings, feeds=[feed for feed, _ in (runs if settings.fp16 or settings.bf16 else runs[:1])])
    torch = Reference(settings.conditions(), runs, "torch")
    result = slim_pipeline(settings).run(traced, path, partial(_testimony, torch) if settings.verify else None)
    warnings = [f"torch accepted no other size of axis {label!r}, so none was compared" for label in unvaried]
    report = replace(
        result.report, warnings=[*result.report.warnings, *warnings], seconds=time.perf_counter() - started
    )
    return replace(result, report=report)


def _testimony(torch: Reference, model: Executable, is_result: bool) -> tuple[Verification, Section]:
    """A result that is meant to differ from torch is held against the traced model, and that against torch."""
    verification, compared = torch.judge(model, Exact()), "result" if is_result else "traced model"
    error = worst(verification.outputs.values()).max_abs_error if verification.status == "passed" else None
    lines = [
        verification.reason or f"the {compared} is within {error:.2g} of torch at",
        *map(spell_feed, verification.feeds),
    ]
    data = {"status": verification.status, "max_abs_error": error, "feeds": verification.feeds}
    return verification, Section("export", "comparison with torch", lines, data=data)
