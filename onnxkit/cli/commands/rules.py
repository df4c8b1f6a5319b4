"""`onnxkit rules`."""

from __future__ import annotations

import argparse
import textwrap
from typing import TYPE_CHECKING

from onnxkit.errors import OptionError

if TYPE_CHECKING:
    from onnxkit.cli.invocation import Invocation

SUMMARY = "list the rewrite rules, or explain why one does not apply"
EXAMPLES = """examples:
  onnxkit rules                                        all of them, in the order in which they are tried
  onnxkit rules fold_constants                         one of them
  onnxkit rules --plugin mine.py --explain model.onnx  where a plugin's rules fire, and why not elsewhere
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="RULE", help="only these rules")


def run(invocation: Invocation) -> int:
    from onnxkit.api.rewriting import explain
    from onnxkit.rules import DEFAULT_RULES

    options, model = invocation.options(), invocation.flags.explain
    available = options.available_rules
    named = [available[name] for name in invocation.arguments.names]
    chosen = named or [rule for rule in available if rule not in DEFAULT_RULES]
    if model is None:
        for rule in chosen or available:
            print(rule.name, textwrap.indent(rule.doc, "    "), sep="\n", end="\n\n")
        return 0
    if not chosen:
        raise OptionError("--explain needs the name of a rule, or a --plugin")
    for rule in chosen:
        print(explain(rule, model, alongside=available, opset=options.opset, target=options.target))
    return 0
