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

from onnxkit.cli import console, flags
from onnxkit.errors import OnnxkitError

if TYPE_CHECKING:
    from onnxkit.api.inspect import Inspection

SUMMARY = "show what models consist of, without reading their weights"
EXAMPLES = """examples:
  onnxkit inspect model.onnx model.slim.onnx      side by side
  onnxkit inspect model.onnx --dim sequence=512   count FLOPs at this size
  onnxkit inspect model.onnx --csv > nodes.csv
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="the models to read, or folders of them")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="print JSON: an object, or a list of them for several models")
    form("--csv", action="store_true", help="print CSV, with a row per node")
    form("--text", action="store_true", help="print every node, and a hash of each weight, as for git diff")
    add = parser.add_argument_group("the sizes at which FLOPs are counted").add_argument
    add("--input-shape", action="append", type=flags.input_shape, metavar="NAME:1,3,224,224", help="an input's shape")
    add("--dim", action="append", type=flags.dimensions, metavar="NAME=SIZE", help="a named dimension")
    flags.add_like_flag(add)


def run(arguments: argparse.Namespace) -> int:
    from onnxkit.api.inspect import inspect, side_by_side

    if arguments.text:
        return max(map(_print_listing, arguments.models))
    shapes = {name: shape for given in arguments.input_shape or () for name, shape in given.items()}
    dims = {name: size for given in arguments.dim or () for name, size in given.items()}
    code, found, paths = 0, {}, dict.fromkeys(arguments.models)
    for path in paths:
        try:
            with warnings.catch_warnings(record=True, action="always", category=UserWarning) as guesses:
                found[path] = inspect(path, input_shapes=shapes, dims=dims, like=arguments.like or ())
            for guess in guesses:
                console.say(f"warning: {guess.message}")
        except OnnxkitError as error:
            code = console.fail(error, path)
    if found and arguments.json:
        listed = [{"model": path, **inspection.to_dict()} for path, inspection in found.items()]
        print(json.dumps(listed if len(paths) > 1 else listed[0], indent=2))
    elif found and arguments.csv:
        files = (
            {str(Path(path, name)): it for name, it in each.files.items()} or {path: each}
            for path, each in found.items()
        )
        _print_csv({path: it for each in files for path, it in each.items()})
    elif found:
        print(side_by_side(found))
    return code


def _print_listing(path: str) -> int:
    from onnxkit.io.folder import folder_at
    from onnxkit.io.load import load
    from onnxkit.report.listing import listing

    try:
        if (folder := folder_at(path)) is None:
            print(*listing(load(path)), sep="\n")
        for name in folder.names if folder else ():
            console.show(f"file {name}")
            print(*listing(load(Path(path, name))), sep="\n")
    except OnnxkitError as error:
        return console.fail(error, path)
    return 0


def _print_csv(inspections: Mapping[str, Inspection]) -> None:
    from onnxkit.api.inspect import NodeRow
    from onnxkit.terminal import printable

    def cell(value: object) -> object:
        """A spreadsheet would run a name that starts like a formula."""
        if not isinstance(value, str):
            return value
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["model", *(item.name for item in fields(NodeRow))])
    for path, inspection in inspections.items():
        writer.writerows(map(cell, (path, *vars(row).values())) for row in inspection.node_rows)
