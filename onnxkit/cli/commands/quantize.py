"""`onnxkit quantize`."""

from __future__ import annotations

import argparse

from onnxkit.cli import calibrated

SUMMARY = "quantise a model as far as an error budget allows"
EXAMPLES = """examples:
  onnxkit quantize model.onnx --calibration samples/ --max-error 0.05    write model.quant.onnx
  onnxkit quantize model.onnx --calibration data.npz --prefer size --save-plan plan.json
  onnxkit quantize model.onnx --calibration data.npz --plan plan.json
  onnxkit quantize chat/ --calibration prompts.txt --metric kl --max-error 0.02
  onnxkit quantize model.onnx --scheme int4/32/float                     no search, and no data

exit codes:
  0 done; 1 the budget cannot be met; 2 bad input or usage
"""
_OWN = ("prefer", "weights", "activations", "block_sizes", "scheme", "prune")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = calibrated.add_arguments(parser, "quantisation", "quant")
    add("--prefer", choices=("size", "speed"), help="what to spend the budget on (default: speed, then size)")
    add("--weights", action="append", metavar="8,4", help="the bits that weights may have")
    add("--activations", action="append", metavar="KINDS", help="among float, dynamic and static")
    add("--block-sizes", action="append", metavar="SIZES", help="among channel, 32, 64, 128, 256 and 512")
    add("--scheme", metavar="SCHEME", help="give every layer this one, such as int4/32/float, in place of the search")
    add("--prune", action="store_true", help="first remove heads, neurons and channels, within the same budget")


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.api.quantize import quantize

    return calibrated.run(quantize, arguments, _OWN, "quant")
