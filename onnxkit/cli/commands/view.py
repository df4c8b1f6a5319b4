"""`onnxkit view`."""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxkit.cli import console, one_model

SUMMARY = "draw a model, or what changed between two"
EXAMPLES = """examples:
  onnxkit view model.onnx -o graph.html
  onnxkit view model.onnx -o part.svg --around /encoder/layer.0/Softmax
  onnxkit view model.onnx model.slim.onnx -o changes.html
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="the model to draw")
    add("later", nargs="?", type=Path, metavar="LATER", help="draw this one instead, and colour what changed")
    add("-o", "--output", type=Path, metavar="OUT", help="an .html, .svg or .dot file (default: MODEL.html)")
    add("--around", metavar="NAME", help="draw only the neighbourhood of this node or tensor; globs work")
    add("--steps", type=int, default=4, metavar="N", help="how far that reaches (default: 4)")
    add("--no-fold", dest="fold", action="store_false", help="draw each of the repeated blocks")


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.api.view import view

    before, model = (arguments.model, arguments.later) if arguments.later else (None, arguments.model)
    output = arguments.output or model.parent / f"{one_model.stem_of(model)}.html"
    view(model, output, before=before, around=arguments.around, steps=arguments.steps, fold=arguments.fold)
    console.show(f"{model} -> {output}")
    return 0
