"""`onnxkit compare`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from onnxkit.cli import console

if TYPE_CHECKING:
    from onnxkit.cli.invocation import Invocation

SUMMARY = "check that two models compute the same, and show how they differ"
EXAMPLES = """examples:
  onnxkit compare model.onnx other.onnx
  onnxkit compare model.onnx other.onnx --layers         find the first tensor that differs
  onnxkit compare model.onnx half.onnx --rtol 0.01 --feed sample.npz
  onnxkit compare model.onnx int8.onnx --metric top1 --max-error 0.01 --feed samples/

exit codes:
  0 they agree, or could not be run; 1 they differ, or --strict could not verify; 2 bad input or usage
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("original", metavar="A", help="the original model or folder")
    parser.add_argument("result", metavar="B", help="the model or folder to check against it")


def run(invocation: Invocation) -> int:
    from onnxkit.api.compare import compare
    from onnxkit.cli import reporting
    from onnxkit.report import table
    from onnxkit.report.report import write_reports

    paths = invocation.arguments.original, invocation.arguments.result
    report_file = invocation.flags.report
    reporting.prepare(report_file, [(path, None) for path in paths], invocation.options().files)
    keywords = invocation.keywords()
    is_strict = keywords.pop("strict", False)
    report = compare(*paths, **keywords)
    console.warn(report.warnings)
    print(table.render(report, console.wants_colour(), paths))
    if report_file:
        write_reports(report_file, {" and ".join(paths): report})
    return 0 if report.verification.is_accepted(is_strict) else 1
