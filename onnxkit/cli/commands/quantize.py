"""`onnxkit quantize`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxkit.cli.invocation import Invocation

SUMMARY = "quantise a model as far as an error budget allows"
EXAMPLES = """examples:
  onnxkit quantize model.onnx --calibration samples/ --max-error 0.05    write model.quant.onnx
  onnxkit quantize model.onnx --calibration data.npz --prefer size --save-plan plan.json
  onnxkit quantize model.onnx --calibration data.npz --plan plan.json
  onnxkit quantize chat/ --calibration prompts.txt --metric kl --max-error 0.02
  onnxkit quantize hub/ --calibration texts.txt --target web --variants fp16,q8,q4,q4f16
  onnxkit quantize model.onnx --scheme int4/32/float                     no search, and no data

exit codes:
  0 done; 1 the budget cannot be met; 2 bad input or usage
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help="the models to read, or folders of them")


def run(invocation: Invocation) -> int:
    from onnxkit.cli.batch import BatchRun

    return BatchRun(invocation, suffix="quant").run()
