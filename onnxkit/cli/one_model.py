"""What the commands that write one model share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkit.cli import console, reporting
from onnxkit.errors import VerificationError

if TYPE_CHECKING:
    from onnxkit.report.report import Report


def run(work: Callable[[], Report], arguments: argparse.Namespace, destination: Path) -> int:
    """Do the work and show its report. A run that fails verification still writes the report file."""

    try:
        report = work()
    except VerificationError as error:
        if arguments.report and error.report is not None:
            error.report.save(arguments.report)
        raise
    for warning in report.warnings:
        console.say(f"warning: {warning}")
    for refusal in report.refusals if getattr(arguments, "verbose", False) else ():
        console.say(str(refusal))
    reporting.show(f"{arguments.model} -> {destination}", report, getattr(arguments, "brief", False))
    if arguments.report:
        report.save(arguments.report)
    return 0


def default_output(source: Path, suffix: str) -> Path:
    """`MODEL.SUFFIX.onnx` beside a model, or `FOLDER.SUFFIX` beside a folder."""
    if not source.is_dir():
        return source.parent / f"{stem_of(source)}.{suffix}.onnx"
    named = source if source.name not in ("", "..") else source.resolve()
    return named.with_name(f"{named.name}.{suffix}")


def stem_of(model: Path) -> str:
    return model.stem if model.suffix.lower() == ".onnx" else model.name
