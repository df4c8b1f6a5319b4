"""`onnxkit diff`."""

from __future__ import annotations

import argparse
import json

SUMMARY = "say what changed between two models: interface, opsets, nodes and weights"
EXAMPLES = """examples:
  onnxkit diff model.onnx model.slim.onnx

exit codes:
  0 nothing changed; 1 something did; 2 bad input or usage
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="A", help="the earlier model")
    parser.add_argument("new", metavar="B", help="the later one")
    parser.add_argument("--json", action="store_true", help="print JSON, with every change")


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.api.diff import diff

    found = diff(arguments.old, arguments.new)
    print(json.dumps(found.to_dict(), indent=2) if arguments.json else found)
    return int(found.changed)
