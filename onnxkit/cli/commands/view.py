"""`onnxkit view`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkit.cli import console

if TYPE_CHECKING:
    from onnxkit.cli.invocation import Invocation

SUMMARY = "draw a model, or what changed between two"
EXAMPLES = """examples:
  onnxkit view model.onnx -o graph.html
  onnxkit view model.onnx -o part.svg --around /encoder/layer.0/Softmax
  onnxkit view model.onnx model.slim.onnx -o changes.html
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="the model to draw")
    parser.add_argument(
        "later", nargs="?", type=Path, metavar="LATER", help="draw this model instead, and colour what changed"
    )


def run(invocation: Invocation) -> int:
    from onnxkit.api.view import view
    from onnxkit.cli.batch import stem_of

    arguments = invocation.arguments
    model = arguments.later or arguments.model
    before = arguments.model if arguments.later else None
    output = invocation.flags.output or model.parent / f"{stem_of(model)}.html"
    view(model, output, before=before, **invocation.keywords())
    console.show(f"{model} -> {output}")
    return 0
