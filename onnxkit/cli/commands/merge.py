"""`onnxkit merge`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxkit.cli.invocation import Invocation

SUMMARY = "chain models, or set them side by side, in one file"
EXAMPLES = """examples:
  onnxkit merge encoder.onnx head.onnx -o whole.onnx --connect hidden=features
  onnxkit merge parts/*.onnx -o whole.onnx       an input takes the earlier output of its name

exit codes:
  0 done; 1 the result differs from running them in turn, or --strict could not verify; 2 bad input or usage
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        type=Path,
        metavar="MODEL",
        help="the models in the order in which they run, or a folder of them",
    )


def run(invocation: Invocation) -> int:
    from onnxkit.api.merge import merge
    from onnxkit.cli import reporting

    models, flags = invocation.arguments.models, invocation.flags
    keywords = invocation.keywords(flags.output)
    sources_and_output = [*((model, None) for model in models), (None, flags.output)]
    reporting.prepare(
        flags.report, sources_and_output, [invocation.config.path, *invocation.options(flags.output).files]
    )
    heading = f"{' + '.join(map(str, models))} -> {flags.output}"
    return reporting.run_once(lambda: merge(models, flags.output, **keywords).report, heading, flags)
