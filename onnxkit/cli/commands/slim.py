"""`onnxkit slim`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxkit.cli.invocation import Invocation

SUMMARY = "make models smaller and faster, and verify the result"
EXAMPLES = """examples:
  onnxkit slim model.onnx                        write model.slim.onnx
  onnxkit slim model.onnx -o out.onnx --dim batch=1 --outputs logits
  onnxkit slim model.onnx --opset 23             fuse attention into the standard op
  onnxkit slim model.onnx --target onnxruntime --tune --feed input_ids:1,128
  onnxkit slim models/*.onnx --in-place --jobs 4
  onnxkit slim whisper/ -o small/                a folder, verified by generating

exit codes:
  0 done; 1 outputs differ, --check would change a file, or --strict could not verify; 2 bad input or usage
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help="the models to read, or folders of them")


def run(invocation: Invocation) -> int:
    from onnxkit.cli.slimming import SlimRun

    return SlimRun(invocation, suffix="slim").run()
