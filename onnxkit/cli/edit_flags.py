"""The flags that stand for edits. They are kept in the order given, and read once the library is loaded."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxkit.passes.edit.protocol import ModelEdit

FLAGS = {
    "--dynamic": ("NAME:AXIS=DIM", "free a size that the export fixed"),
    "--rename": ("OLD=NEW", "rename a tensor"),
    "--rename-dim": ("OLD=NEW", "rename a dimension"),
    "--set-input": ("NAME=VALUE", "make an input a constant: a number, a list or an .npy file"),
    "--add-outputs": ("A,B", "also return these tensors; globs work"),
    "--drop-outputs": ("A,B", "no longer return these; globs work"),
    "--io-type": ("NAME=TYPE", "give an input or an output another type, such as int32"),
    "--layout": ("NAME=nhwc", "give an input or an output its channels last, or with nchw first"),
    "--image-input": ("NAME:STEPS", "take uint8 NHWC pixels: mean=R/G/B, std=, scale=, bgr, resize, crop, letterbox"),
    "--append": ("OUTPUT:STEP", "softmax, sigmoid, argmax, topk=5, l2norm, mean-pool=MASK, last-token or nms"),
    "--replace": ("INS:OUTS=DOMAIN.Op", "make one node of a region; attributes may follow as :NAME=VALUE,.."),
    "--remove": ("NODE", "bypass a node"),
    "--set-attribute": ("NODE:NAME=VALUE", "change an attribute"),
    "--set-weight": ("NAME=VALUE", "change a weight: a number, a list or an .npy file"),
    "--metadata": ("KEY=VALUE", "set an entry of the model's metadata"),
    "--strip": ("", "drop doc strings, inner shapes, and the stack traces and paths that exporters leave in"),
}


class InOrder(argparse.Action):
    """Notes the flag with its argument in `given_edits`."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, *_: Any, **__: Any
    ) -> None:
        namespace.given_edits = [*getattr(namespace, "given_edits", []), (self.option_strings[0], values)]


def add_edit_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("edits, made in the order given")
    for flag, (metavar, text) in FLAGS.items():
        arguments: dict[str, Any] = {"metavar": metavar} if metavar else {"nargs": 0}
        group.add_argument(flag, action=InOrder, default=argparse.SUPPRESS, help=text, **arguments)
    return group


def parsed(given: Iterable[tuple[str, Any]]) -> list[ModelEdit]:
    from onnxkit import edits

    kinds = {kind.name: kind for name in edits.__all__ if (kind := getattr(edits, name)).name in FLAGS}
    others: dict[str, Callable[[Any], ModelEdit]] = {
        "--outputs": edits.Outputs,
        "--inputs": edits.Inputs,
        "--input-shape": edits.InputShapes,
        "--dim": edits.Dims,
        "--freeze-initializers": lambda _: edits.FreezeInitializers(),
        "--opset": edits.Opset,
    }
    return [kinds[flag].parse(value) if flag in kinds else others[flag](value) for flag, value in given]
