"""`onnxkit quantize`."""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxkit.cli import flags, one_model, reporting

SUMMARY = "quantise a model as far as an error budget allows"
EXAMPLES = """examples:
  onnxkit quantize model.onnx --calibration samples/ --max-error 0.05    write model.quant.onnx
  onnxkit quantize model.onnx --calibration data.npz --prefer size --save-plan plan.json
  onnxkit quantize model.onnx --calibration data.npz --plan plan.json
  onnxkit quantize chat/ --calibration prompts.txt --metric kl --max-error 0.02
  onnxkit quantize model.onnx --scheme int4/32/float                     no search, and no data

exit codes:
  0 done; 1 the budget cannot be met; 2 bad input or usage
"""
_OWN = (
    "calibration",
    "max_error",
    "prefer",
    "weights",
    "activations",
    "block_sizes",
    "exclude",
    "scheme",
    "plan",
    "save_plan",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="the model, or a folder of models")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", help="where to write (default: MODEL.quant.onnx)")
    add = parser.add_argument_group("quantisation").add_argument
    add(
        "--calibration",
        action="append",
        metavar="DATA",
        help="arrays, text, sound or images, or a folder of them (default: generated)",
    )
    add(
        "--max-error",
        type=float,
        metavar="E",
        help="the error allowed in each output (default: 0.05 for l2, else 0.01)",
    )
    flags.add_metric_flag(add)
    add("--prefer", choices=("size", "speed"), help="what to spend the budget on (default: speed, then size)")
    add("--weights", action="append", metavar="8,4", help="the bits that weights may have")
    add("--activations", action="append", metavar="KINDS", help="among float, dynamic and static")
    add("--block-sizes", action="append", metavar="SIZES", help="among channel, 32, 64, 128, 256 and 512")
    add("--exclude", action="append", metavar="A,B", help="leave these layers or ops in float; * matches any text")
    add("--scheme", metavar="SCHEME", help="give every layer this one, such as int4/32/float, in place of the search")
    add("--plan", type=Path, metavar="FILE", help="apply a saved plan in place of the search")
    add("--save-plan", type=Path, metavar="FILE", help="write each layer's scheme as JSON")
    flags.add_interface_flags(parser)
    flags.add_rewrite_flags(parser)
    flags.add_precision_flags(parser, has_own_budget=True)
    flags.add_verification_flags(parser)
    reporting.add_report_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.api.quantize import quantize

    path: Path = arguments.model
    destination = arguments.output or one_model.default_output(path, "quant")
    own = {name: value for name in _OWN if (value := getattr(arguments, name)) is not None}
    options = flags.given_options(arguments) | own
    reporting.prepare(arguments.report, [(path, destination)], [arguments.plan], [arguments.save_plan])
    return one_model.run(lambda: quantize(path, destination, **options).report, arguments, destination)
