"""`onnxkit prune`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxkit.cli.invocation import Invocation

SUMMARY = "remove heads, neurons and channels as far as an error budget allows"
EXAMPLES = """examples:
  onnxkit prune model.onnx --calibration samples/ --metric top1 --max-error 0.03    write model.pruned.onnx
  onnxkit prune model.onnx --calibration samples/ --flops 0.5                       and report the error
  onnxkit quantize model.onnx --calibration samples/ --prune                        one budget for both

exit codes:
  0 done; 1 --flops or the plan exceeds the budget; 2 bad input or usage
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help="the models to read, or folders of them")


def run(invocation: Invocation) -> int:
    from onnxkit.cli.batch import BatchRun

    return BatchRun(invocation, suffix="pruned").run()
