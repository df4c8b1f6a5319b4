"""`onnxkit export`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxkit.cli.invocation import Invocation
    from onnxkit.report.report import Report

SUMMARY = "export a torch model, slim it, and compare it with torch"
EXAMPLES = """examples:
  onnxkit export program.pt2                     write program.onnx
  onnxkit export net.py:build -o net.onnx --example inputs.npz --axis x:0=batch
  onnxkit export my.models:clip --method encode_text --example text.npz --axis ids:0=batch,1=length --fp16

exit codes:
  0 done; 1 the result differs from torch; 2 bad input or usage
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="FILE.pt2, or FILE.py:NAME or MODULE:NAME for a module or a function that makes one",
    )


def run(invocation: Invocation) -> int:
    from onnxkit.api.export import export, require_torch
    from onnxkit.cli import reporting
    from onnxkit.data.arrays import read_arrays

    require_torch()
    from onnxkit.interop.torch.locating import default_output, locate

    model, flags = invocation.arguments.model, invocation.flags
    destination = flags.output or default_output(model)
    python_file = model.rpartition(":")[0]
    named = invocation.options(destination).files
    reporting.prepare(
        flags.report, [(None, destination)], [model, python_file, flags.example, invocation.config.path, *named]
    )

    def work() -> Report:
        example = None if flags.example is None else read_arrays(flags.example)
        return export(locate(model), example, destination, **invocation.keywords(destination)).report

    return reporting.run_once(work, f"{model} -> {destination}", flags)
