"""`onnxkit diff`."""

from __future__ import annotations

import argparse
import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxkit.cli.invocation import Invocation

SUMMARY = "say what changed between two models: interface, opsets, nodes and weights"
EXAMPLES = """examples:
  onnxkit diff model.onnx model.slim.onnx

exit codes:
  0 nothing changed; 1 something did; 2 bad input or usage
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="A", help="the earlier model")
    parser.add_argument("new", metavar="B", help="the later model")


def run(invocation: Invocation) -> int:
    from onnxkit.api.diff import diff

    changes = diff(invocation.arguments.old, invocation.arguments.new)
    print(json.dumps(changes.to_dict(), indent=2) if invocation.flags.json else changes)
    return 1 if changes.changed else 0
