"""What the commands that learn from data share."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxkit.cli import flags, one_model, reporting

if TYPE_CHECKING:
    from onnxkit.pipeline import Result

_SHARED = ("calibration", "max_error", "exclude", "plan", "save_plan")


def add_arguments(parser: argparse.ArgumentParser, title: str, suffix: str) -> Callable[..., Any]:
    """Returns what adds the command's own flags."""
    parser.add_argument("model", type=Path, metavar="MODEL", help="the model, or a folder of models")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="OUT", help=f"where to write (default: MODEL.{suffix}.onnx)"
    )
    add = parser.add_argument_group(title).add_argument
    add("--calibration", action="append", metavar="DATA", help="arrays, text, sound or images, or a folder of them")
    add("--max-error", type=float, metavar="E", help="the error allowed (default: 0.05 for l2, else 0.01)")
    flags.add_metric_flag(add)
    add("--exclude", action="append", metavar="A,B", help="leave these layers or ops as they are; * matches any text")
    add("--plan", type=Path, metavar="FILE", help="apply a saved plan in place of the search")
    add("--save-plan", type=Path, metavar="FILE", help="write what was chosen for each layer as JSON")
    flags.add_interface_flags(parser)
    flags.add_rewrite_flags(parser)
    flags.add_precision_flags(parser, has_own_budget=True)
    flags.add_verification_flags(parser)
    reporting.add_report_flag(parser).add_argument("--verbose", action="store_true", help="say what was left, and why")
    return add


def run(command: Callable[..., Result], arguments: argparse.Namespace, own: Sequence[str], suffix: str) -> int:
    path: Path = arguments.model
    destination = arguments.output or one_model.default_output(path, suffix)
    given = {name: value for name in (*_SHARED, *own) if (value := getattr(arguments, name)) is not None}
    options = flags.given_options(arguments) | given
    reporting.prepare(
        arguments.report, [(path, destination)], [arguments.plan, arguments.tokenizer], [arguments.save_plan]
    )
    return one_model.run(lambda: command(path, destination, **options).report, arguments, destination)
