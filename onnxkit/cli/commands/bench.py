"""`onnxkit bench`."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

from onnxkit.cli import console

if TYPE_CHECKING:
    from onnxkit.cli.invocation import Invocation

SUMMARY = "measure the latency of models, which take turns"
EXAMPLES = """examples:
  onnxkit bench model.onnx model.slim.onnx --profile
  onnxkit bench model.onnx --batch 1,8,32 --provider cpu,cuda
  onnxkit bench model.onnx --feed input_ids:1,128        set the other sizes
  onnxkit bench llm/ llm.slim/ --context 128,2000        the time to the first token, and tokens a second
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="the models to run; speed-ups are over the first")


def run(invocation: Invocation) -> int:
    from onnxkit.api.bench import bench

    result = bench(invocation.arguments.models, **invocation.keywords())
    console.warn(result.warnings)
    print(json.dumps(result.to_dict(), indent=2) if invocation.flags.json else result)
    return 0
