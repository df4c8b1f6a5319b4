"""`onnxkit merge`."""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxkit.cli import flags, one_model, reporting

SUMMARY = "chain models, or set them side by side, in one file"
EXAMPLES = """examples:
  onnxkit merge encoder.onnx head.onnx -o whole.onnx --connect hidden=features
  onnxkit merge parts/*.onnx -o whole.onnx       an input takes the earlier output of its name

exit codes:
  0 done; 1 the result differs from running them in turn, or --strict could not verify; 2 bad input or usage
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL", help="the models, in the order in which they run")
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="where to write")
    add("--connect", action="extend", type=_pairs, default=[], metavar="OUT=IN", help="feed an output to a later input")
    flags.add_surgery_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.api.merge import merge

    models, output, options = arguments.models, arguments.output, flags.given_options(arguments)
    reporting.prepare(arguments.report, [*((path, None) for path in models), (None, output)])
    arguments.model = " + ".join(map(str, models))
    return one_model.run(lambda: merge(models, output, connect=arguments.connect, **options).report, arguments, output)


def _pairs(text: str) -> list[tuple[str, str]]:
    found = [part.strip().rpartition("=") for part in (text.split(",") if text.count("=") > 1 else [text])]
    if not all(output and name for output, _, name in found):
        raise argparse.ArgumentTypeError(f"expected OUTPUT=INPUT, not {text!r}")
    return [(output, name) for output, _, name in found]
