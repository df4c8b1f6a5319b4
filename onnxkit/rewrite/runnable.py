"""Holds a new node to its schema and to the target."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.rewrite.arguments import UnbuildableError
from onnxkit.rewrite.queries import Queries
from onnxkit.shapes import dims
from onnxkit.targets.kinds import data_input
from onnxkit.targets.target import Target


def require_runnable(b: Queries, node: ir.Node, target: Target) -> None:
    """A rule may build what the target lacks only in place of such a node, since the model is then no worse off."""
    if (obstacle := type_obstacle(b, node)) is not None:
        raise UnbuildableError(obstacle)
    if (obstacle := kernel_obstacle(b, node, target)) is not None and not _likes(b, node):
        raise UnbuildableError(obstacle)
    if not target.limits or _will_fold(b, node) or (limit := b.limit_on(node)) is None:
        return
    is_plugin = bool(node.domain) and walk.op_name(node) not in target.kernels and not limit.words
    if not is_plugin and not any(b.limit_on(like) for like in _likes(b, node)):
        raise UnbuildableError(f"it would need {walk.op_name(node)}, and {limit}")


def type_obstacle(b: Queries, node: ir.Node) -> str | None:
    """Why the node's schema does not allow the types of its inputs."""
    schema = b.schema(node)
    for index, value in enumerate(node.inputs if schema is not None else ()):
        if value is not None and (given := b.dtype(value)) and schema and not schema.accepts(index, given):
            return f"{node.op_type} does not take {given.name.lower()} at opset {b.opset}"
    return None


def kernel_obstacle(b: Queries, node: ir.Node, target: Target) -> str | None:
    """Why onnxruntime could not run a standard node. Ops of other domains are the rule author's business."""
    if b.schema(node) is None or target.has_kernel(node.op_type, dtype := _data_type(b, node), b.opset):
        return None
    return f"target {target.name} does not run {node.op_type} on {dtype}"


def _data_type(b: Queries, node: ir.Node) -> ir.DataType | None:
    return None if (data := data_input(node)) is None else b.dtype(data)


def _likes(b: Queries, node: ir.Node) -> list[ir.Node]:
    """The nodes of the same op and type, at the rule's own node or just before it."""
    here = getattr(b, "node", None)
    nearby = [here, *(value.producer() for value in here.inputs if value is not None)] if here else []
    same_op = [other for other in nearby if other is not None and other.op_type == node.op_type]
    return [other for other in same_op if _data_type(b, other) == _data_type(b, node)]


def _will_fold(b: Queries, node: ir.Node) -> bool:
    if dims.static(b.elements(node.outputs[0])) is not None:
        return True
    return all(value is None or b.tensor(value) is not None for value in node.inputs)
