"""`onnxkit split`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxkit.cli.invocation import Invocation

SUMMARY = "cut a model into parts that run in turn"
EXAMPLES = """examples:
  onnxkit split model.onnx -o parts --at hidden       write parts/part1.onnx and parts/part2.onnx
  onnxkit split model.onnx -o parts --max-size 1.5GB

exit codes:
  0 done; 1 the parts differ from the model, or --strict could not verify; 2 bad input or usage
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="the model to read")


def run(invocation: Invocation) -> int:
    from onnxkit.api.split import split
    from onnxkit.cli import reporting

    model, flags = invocation.arguments.model, invocation.flags
    keywords = invocation.keywords(model)
    reads = [invocation.config.path, *invocation.options(model).files]
    reporting.prepare(flags.report, [(model, None)], reads, result_folder=flags.output)
    return reporting.run_once(
        lambda: split(model, flags.output, **keywords).report, f"{model} -> {flags.output}", flags
    )
