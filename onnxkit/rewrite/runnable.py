"""Holds a new node to its schema and to the target."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rewrite.queries import Queries
from onnxkit.targets.target import Target, data_input


def require_runnable(b: Queries, node: ir.Node, target: Target) -> None:
    """Ops of a domain that the target says nothing about are the rule author's business."""
    if (schema := b.schema(node)) is None:
        return
    name, dtype = walk.op_name(node), _data_type(b, node)
    for index, value in enumerate(node.inputs):
        if value is not None and (given := b.dtype(value)) and not schema.accepts(index, given):
            raise UnbuildableError(f"{name} does not take {given.name.lower()} at opset {b.opset}")
    if not target.runs(name, dtype, b.opset) and not _replaces_its_like(b, node, dtype):
        raise UnbuildableError(f"target {target.name} does not run {name} on {dtype}")


def _data_type(b: Queries, node: ir.Node) -> ir.DataType | None:
    return None if (data := data_input(node)) is None else b.dtype(data)


def _replaces_its_like(b: Queries, node: ir.Node, dtype: ir.DataType | None) -> bool:
    """A model that has such a node already is no worse off."""
    here = getattr(b, "node", None)
    nearby = [here, *(value.producer() for value in here.inputs if value is not None)] if here else []
    return any(
        other is not None and other.op_type == node.op_type and _data_type(b, other) == dtype for other in nearby
    )
