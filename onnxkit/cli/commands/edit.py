"""`onnxkit edit`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkit.errors import OptionError

if TYPE_CHECKING:
    from onnxkit.cli.invocation import Invocation

SUMMARY = "change a model's inputs, outputs or nodes, verify each edit, and rewrite nothing else"
EXAMPLES = """examples:
  onnxkit edit model.onnx -o out.onnx --dynamic images:0=batch --rename output0=boxes
  onnxkit edit model.onnx -o out.onnx --image-input pixels:mean=0.5,std=0.5 --append logits:softmax,topk=5

exit codes:
  0 done; 1 an edit failed verification, or --strict could not verify; 2 bad input or usage
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL", help="the models to read, or folders of them")


def run(invocation: Invocation) -> int:
    from onnxkit.cli.batch import BatchRun

    batch = BatchRun(invocation, suffix="edit")
    for model in batch.models:
        keywords = invocation.keywords(model)
        if not any(own.get("edits") for own in (keywords, *keywords.get("by_file", {}).values())):
            raise OptionError(f"no edit was given for {model}; `onnxkit edit --help` lists them")
    return batch.run()
