"""`onnxkit inspect`."""

from __future__ import annotations

import argparse
import csv
import json
import sys
import warnings
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkit.cli import console
from onnxkit.errors import OnnxkitError
from onnxkit.terminal import printable

if TYPE_CHECKING:
    from onnxkit.api.inspect import Inspection
    from onnxkit.cli.invocation import Invocation

SUMMARY = "show what models consist of, without reading their weights"
EXAMPLES = """examples:
  onnxkit inspect model.onnx model.slim.onnx      side by side
  onnxkit inspect model.onnx --dim sequence=512   count FLOPs at this size
  onnxkit inspect model.onnx --target webgpu      list what would fall back to the CPU
  onnxkit inspect model.onnx --csv > nodes.csv
"""


def add_positionals(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="the models to read, or folders of them")


def run(invocation: Invocation) -> int:
    from onnxkit.api.inspect import inspect, side_by_side

    flags, paths = invocation.flags, list(dict.fromkeys(invocation.arguments.models))
    if flags.text:
        return max(map(_print_listing, paths))
    exit_code, inspections = 0, {}
    for path in paths:
        try:
            with warnings.catch_warnings(record=True, action="always", category=UserWarning) as guesses:
                inspections[path] = inspect(path, **invocation.keywords())
            console.warn(str(guess.message) for guess in guesses)
        except OnnxkitError as error:
            exit_code = console.fail(error, path)
    if not inspections:
        return exit_code
    if flags.json:
        objects = [{"model": path, **inspection.to_dict()} for path, inspection in inspections.items()]
        print(json.dumps(objects if len(paths) > 1 else objects[0], indent=2))
    elif flags.csv:
        _print_csv(_by_file(inspections))
    else:
        print(side_by_side(inspections))
    return exit_code


def _print_listing(path: str) -> int:
    """Print the nodes of a model, or of each model in a folder, and return the exit code."""
    from onnxkit.io.folder import folder_at
    from onnxkit.io.load import load
    from onnxkit.report.listing import listing

    try:
        folder = folder_at(path)
        if folder is None:
            print(*listing(load(path)), sep="\n")
            return 0
        for name in folder.names:
            console.show(f"file {name}")
            print(*listing(load(Path(path, name))), sep="\n")
    except OnnxkitError as error:
        return console.fail(error, path)
    return 0


def _by_file(inspections: Mapping[str, Inspection]) -> dict[str, Inspection]:
    """The same inspections, with those of a folder's models in the place of the folder's."""
    by_file = {}
    for path, inspection in inspections.items():
        inner = {str(Path(path, name)): model for name, model in inspection.files.items()}
        by_file.update(inner or {path: inspection})
    return by_file


def _print_csv(inspections: Mapping[str, Inspection]) -> None:
    from onnxkit.api.inspect import NodeRow

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["model", *(column.name for column in fields(NodeRow))])
    for path, inspection in inspections.items():
        for row in inspection.node_rows:
            writer.writerow(map(_csv_cell, (path, *vars(row).values())))


def _csv_cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("=", "+", "-", "@")):  # a spreadsheet would run it as a formula
        return "'" + printable(value)
    return printable(value)
