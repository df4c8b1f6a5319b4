"""`onnxkit rules`."""

from __future__ import annotations

import argparse
import textwrap

from onnxkit.errors import OptionError

SUMMARY = "list the rewrite rules, or explain why one does not apply"
EXAMPLES = """examples:
  onnxkit rules                                        all of them, in the order in which they are tried
  onnxkit rules fold_constants                         one of them
  onnxkit rules --plugin mine.py --explain model.onnx  where a plugin's rules fire, and why not elsewhere
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="RULE", help="only these rules")
    add("--plugin", action="append", default=[], metavar="FILE_OR_MODULE", help="the rules defined there")
    add = parser.add_argument_group("explaining").add_argument
    add("--explain", metavar="MODEL", help="run the rules as slim would, and say where each near match failed")
    add("--opset", type=int, metavar="N", help="as for slim")
    add("--target", default="onnx", metavar="NAME", help="as for slim")


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.api.rewriting import explain
    from onnxkit.interop.plugins import load_plugins
    from onnxkit.rules import DEFAULT_RULES

    plugins = load_plugins(arguments.plugin)
    every = DEFAULT_RULES + plugins
    chosen = [every[name] for name in arguments.names] or list(plugins)
    if arguments.explain and not chosen:
        raise OptionError("--explain needs the name of a rule, or a --plugin")
    for rule in chosen or every:
        if arguments.explain:
            print(explain(rule, arguments.explain, alongside=every, opset=arguments.opset, target=arguments.target))
        else:
            print(rule.name, textwrap.indent(rule.doc, "    "), sep="\n", end="\n\n")
    return 0
