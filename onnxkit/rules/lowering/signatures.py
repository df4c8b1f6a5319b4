"""The inputs and outputs of nodes by position, as onnxruntime's own ops need, for which onnx has no schema."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxkit.rewrite import Builder
from onnxkit.rewrite.arguments import UnbuildableError


def require(condition: object, reason: str) -> None:
    """Unless the condition holds, the lowering declines."""
    if not condition:
        raise UnbuildableError(reason)


def padded_inputs(node: ir.Node, count: int) -> list[Any]:
    """The first `count` inputs, with None for each that is left out."""
    return [*node.inputs, *[None] * count][:count]


def checked_inputs(node: ir.Node, count: int, attributes: str = "", *, required: int) -> list[Any]:
    """Like `padded_inputs`. The lowering declines if the node has any further input, or an attribute not named here."""
    for name, attribute in node.attributes.items():
        require(name in attributes.split() and not attribute.is_ref(), f"onnxkit cannot lower its attribute {name}")
    for index, value in enumerate(node.inputs[count:], count):
        require(value is None, f"onnxkit cannot lower its input {index}")
    require(None not in padded_inputs(node, required), "it lacks an input that it needs")
    return padded_inputs(node, count)


def used_results(b: Builder, node: ir.Node, *results: ir.Value | Callable[[], Any] | None) -> list[ir.Value | None]:
    """A result for each output that is used. One that is given as a function is built only then."""
    wanted = [result if b.is_used(output) else None for output, result in zip(node.outputs, results, strict=False)]
    return [result() if callable(result) else result for result in wanted]


def plus(b: Builder, value: ir.Value, addend: ir.Value | None) -> ir.Value:
    """The sum with an optional input."""
    return value if addend is None else b.Add(value, addend)
