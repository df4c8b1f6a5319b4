"""`onnxkit compare`."""

from __future__ import annotations

import argparse

from onnxkit.cli import console, flags, reporting

SUMMARY = "check that two models compute the same, and show how they differ"
EXAMPLES = """examples:
  onnxkit compare model.onnx other.onnx
  onnxkit compare model.onnx other.onnx --layers         find the first tensor that differs
  onnxkit compare model.onnx half.onnx --rtol 0.01 --feed sample.npz
  onnxkit compare model.onnx int8.onnx --metric top1 --max-error 0.01 --feed samples/

exit codes:
  0 they agree, or could not be run; 1 they differ, or --strict could not verify; 2 bad input or usage
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("original", metavar="A", help="the original")
    parser.add_argument("result", metavar="B", help="the result, which is held against it")
    add = flags.add_comparison_flags(parser).add_argument
    add("--layers", action="store_true", help="compare the tensors that have the same name in both")
    add("--max-error", type=float, metavar="E", help="allow this error, in place of a tolerance for each element")
    flags.add_metric_flag(add)
    add("--distinct-dims", action="store_true", help="feed different sizes to dimensions with one name")
    add("--strict", action="store_true", help="fail if the models could not be compared")
    reporting.add_report_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.api.compare import compare
    from onnxkit.report import table
    from onnxkit.report.report import write_reports

    reporting.prepare(arguments.report, [(arguments.original, None), (arguments.result, None)])
    options = flags.given_options(arguments)
    strict, paths = options.pop("strict"), (arguments.original, arguments.result)
    report = compare(*paths, layers=arguments.layers, **options)
    for warning in report.warnings:
        console.say(f"warning: {warning}")
    print(table.render(report, console.wants_colour(), paths))
    if arguments.report:
        write_reports(arguments.report, {" and ".join(paths): report})
    status = report.verification.status
    return int(status == "failed" or (strict and status == "skipped"))
