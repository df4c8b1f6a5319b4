"""`onnxkit debug`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkit.cli import console

if TYPE_CHECKING:
    from onnxkit.cli.invocation import Invocation

SUMMARY = "find the node that breaks a model, and shrink the model to it"
EXAMPLES = """examples:
  onnxkit debug model.onnx                             does it load, run and stay finite?
  onnxkit debug half.onnx --feed sample.npz            where does float16 overflow?
  onnxkit debug model.onnx --engine qnn -o small.onnx  a model for a bug report, and small.npz
  onnxkit debug model.onnx --engine 'convert {}'

exit codes:
  0 nothing was found; 1 a fault was; 2 bad input or usage
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="the model")


def run(invocation: Invocation) -> int:
    from onnxkit.api.debug import debug
    from onnxkit.cli import reporting

    model, flags = invocation.arguments.model, invocation.flags
    reporting.prepare(flags.report, [(model, None)], invocation.options().files, [flags.output])
    keywords = {"layers": flags.report is not None, **invocation.keywords()}
    diagnosis = debug(model, flags.output, **keywords)
    console.warn(diagnosis.warnings)
    print(diagnosis)
    if diagnosis.small is not None:
        print(f"\nwrote {flags.output}, and its feed beside it as .npz")
    if flags.report is not None:
        diagnosis.save(flags.report)
    return int(diagnosis.found)
