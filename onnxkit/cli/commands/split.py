"""`onnxkit split`."""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxkit.cli import flags, one_model, reporting

SUMMARY = "cut a model into parts that run in turn"
EXAMPLES = """examples:
  onnxkit split model.onnx -o parts --at hidden       write parts/part1.onnx and parts/part2.onnx
  onnxkit split model.onnx -o parts --max-size 1.5GB

exit codes:
  0 done; 1 the parts differ from the model, or --strict could not verify; 2 bad input or usage
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="the model to read")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER", help="where to write the parts")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--at", action="append", default=[], metavar="A,B", help="end a part at these tensors; repeat it for more")
    add("--max-size", metavar="SIZE", help="the most that a part may take, such as 1.5GB")
    flags.add_surgery_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.api.split import split

    options = flags.given_options(arguments) | {"at": arguments.at, "max_size": arguments.max_size}
    reporting.prepare(arguments.report, [(arguments.model, None)])
    return one_model.run(
        lambda: split(arguments.model, arguments.output, **options).report, arguments, arguments.output
    )
