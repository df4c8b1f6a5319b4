"""`onnxkit edit`."""

from __future__ import annotations

import argparse
from pathlib import Path

from onnxkit.cli import edit_flags, flags, one_model, reporting
from onnxkit.errors import OptionError

SUMMARY = "change a model's inputs, outputs or nodes, verify each edit, and rewrite nothing else"
EXAMPLES = """examples:
  onnxkit edit model.onnx -o out.onnx --dynamic images:0=batch --rename output0=boxes
  onnxkit edit model.onnx -o out.onnx --image-input pixels:mean=0.5,std=0.5 --append logits:softmax,topk=5

exit codes:
  0 done; 1 an edit is not what it claims, or --strict could not verify; 2 bad input or usage
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="the model to read")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", help="where to write (default: MODEL.edit.onnx)")
    flags.add_interface_flags(parser)
    add = parser.add_argument
    add("--opset", action=edit_flags.InOrder, type=int, metavar="N", help="convert to this opset")
    flags.add_external_data_flag(add)
    flags.add_verification_flags(parser)
    reporting.add_report_flag(parser, has_brief=True)


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.api.edit import edit, edit_options

    if not (edits := edit_flags.parsed(vars(arguments).pop("given_edits", ()))):
        raise OptionError("no edit was given; `onnxkit edit --help` lists them")
    path, options = arguments.model, flags.given_options(arguments)
    destination = arguments.output or one_model.default_output(path, "edit")
    reporting.prepare(arguments.report, [(path, destination)], edit_options(options, edits).files)
    return one_model.run(lambda: edit(path, edits, destination, **options).report, arguments, destination)
