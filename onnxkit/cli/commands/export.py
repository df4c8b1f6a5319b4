"""`onnxkit export`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkit.cli import flags, one_model, reporting

if TYPE_CHECKING:
    from onnxkit.report.report import Report

SUMMARY = "export a torch model, slim it, and compare it with torch"
EXAMPLES = """examples:
  onnxkit export program.pt2                     write program.onnx
  onnxkit export net.py:build -o net.onnx --example inputs.npz --axis x:0=batch
  onnxkit export my.models:clip --method encode_text --example text.npz --axis ids:0=batch,1=length --fp16

exit codes:
  0 done; 1 the result differs from torch; 2 bad input or usage
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="FILE.pt2, or FILE.py:NAME or MODULE:NAME for a module or a function that makes one",
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="OUT", help="where to write (default: FILE.onnx or NAME.onnx)"
    )
    add = parser.add_argument_group("exporting").add_argument
    add("--example", type=Path, metavar="FILE.npz", help="example inputs by parameter name (default: a program's own)")
    add("--method", metavar="NAME", help="export this method (default: forward)")
    add("--axis", action="append", type=_axes, default=[], metavar="INPUT:0=batch,1=length", help="name dynamic axes")
    add(
        "--output-names",
        type=lambda word: [name.strip() for name in word.split(",")],
        metavar="A,B",
        help="what to call the outputs",
    )
    flags.add_interface_flags(parser)
    flags.add_rewrite_flags(parser)
    flags.add_precision_flags(parser)
    flags.add_verification_flags(parser)
    reporting.add_report_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.api.export import export, require_torch
    from onnxkit.api.options import Options
    from onnxkit.data.arrays import read_arrays

    require_torch()
    from onnxkit.interop.torch.locating import default_output, locate

    destination = arguments.output or default_output(arguments.model)
    axes: dict[str, dict[int, str]] = {}
    for name, labels in arguments.axis:
        axes.setdefault(name, {}).update(labels)

    def work() -> Report:
        example = arguments.example and read_arrays(arguments.example)
        own = {"method": arguments.method, "dynamic_axes": axes, "output_names": arguments.output_names}
        return export(locate(arguments.model), example, destination, **own, **flags.given_options(arguments)).report

    reads = [
        arguments.model,
        arguments.model.rpartition(":")[0],
        arguments.example,
        *Options.of(flags.given_options(arguments)).files,
    ]
    reporting.prepare(arguments.report, [(None, destination)], reads)
    return one_model.run(work, arguments, destination)


def _axes(word: str) -> tuple[str, dict[int, str]]:
    name, _, rest = word.rpartition(":")
    pairs = [part.strip().partition("=") for part in rest.split(",")]
    if not name or not all(axis.removeprefix("-").isdecimal() and label for axis, _, label in pairs):
        raise argparse.ArgumentTypeError(f"expected INPUT:0=batch,1=length, not {word!r}")
    return name, {int(axis): label for axis, _, label in pairs}
