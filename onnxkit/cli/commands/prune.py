"""`onnxkit prune`."""

from __future__ import annotations

import argparse

from onnxkit.cli import calibrated

SUMMARY = "remove heads, neurons and channels as far as an error budget allows"
EXAMPLES = """examples:
  onnxkit prune model.onnx --calibration samples/ --metric top1 --max-error 0.03    write model.pruned.onnx
  onnxkit prune model.onnx --calibration samples/ --flops 0.5                       and report the error
  onnxkit quantize model.onnx --calibration samples/ --prune                        one budget for both

exit codes:
  0 done; 1 --flops or the plan exceeds the budget; 2 bad input or usage
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = calibrated.add_arguments(parser, "pruning", "pruned")
    add("--flops", type=float, metavar="SHARE", help="keep this share of the FLOPs, in place of the search")


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.api.prune import prune

    return calibrated.run(prune, arguments, ["flops"], "pruned")
