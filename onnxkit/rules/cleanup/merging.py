"""One copy of whatever is there twice."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.rewrite import Builder, Replacement, rule


@rule()
def merge_constants(b: Builder, node: ir.Node) -> Replacement:
    """Constants with the same type, shape and bytes become one. A default for an input is not a constant."""
    for value in node.inputs:
        if value is not None and value.const_value is not None and (first := b.earlier_constant(value)) is not value:
            return {value: first}
    return None


@rule()
def merge_nodes(b: Builder, node: ir.Node) -> Replacement:
    """Nodes with the same op, inputs, attributes and subgraphs become one, unless they may be random or are unknown."""
    twin = b.earlier_twin() if node.op_type not in ("Constant", "Identity") else None
    return None if twin is None else twin.outputs
