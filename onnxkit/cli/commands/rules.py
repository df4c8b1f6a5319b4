"""`onnxkit rules`."""

from __future__ import annotations

import argparse
import textwrap

SUMMARY = "list the rewrite rules, and when each applies"
EXAMPLES = """examples:
  onnxkit rules                   all of them, in the order in which they are tried
  onnxkit rules fold_constants    one of them
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="RULE", help="show only these rules")


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.rules import DEFAULT_RULES

    for rule in [DEFAULT_RULES[name] for name in arguments.names] or DEFAULT_RULES:
        print(rule.name, textwrap.indent(rule.doc, "    "), sep="\n", end="\n\n")
    return 0
