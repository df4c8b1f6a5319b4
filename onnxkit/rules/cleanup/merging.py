"""One copy of whatever is there twice."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import first
from onnxkit.graph import grids
from onnxkit.rewrite import Builder, Replacement, rule


@rule()
def merge_constants(b: Builder, node: ir.Node) -> Replacement:
    """Constants with the same type, shape and bytes become one. A default for an input is not a constant.

    Integers that are dequantised by different scales stay apart.
    """
    for value in node.inputs:
        if value is None or value.const_value is None:
            continue
        earlier = b.earlier_constant(value)
        if earlier is value:
            continue
        grid = grids.grid_of(value)
        if grid is None or grid == grids.grid_of(earlier):
            return {value: earlier}
    return None


@rule("DequantizeLinear")
def separate_grids(b: Builder, node: ir.Node) -> Replacement:
    """Stored integers that are dequantised by two scales get a copy for each, unless that would grow the file.

    Qualcomm's QNN keeps one scale for each initializer, so under the target `npu` the copy is made at any size.
    """
    integers = first(node)
    tensor = b.tensor(integers)
    owner = grids.first_dequantizer(integers)
    if tensor is None or owner is None or owner is node or grids.grid_key(owner) == grids.grid_key(node):
        return None
    if not (b.affords(tensor.nbytes) or b.wants("full_integer")):
        return None
    return b.like(node, b.constant(tensor), *node.inputs[1:])


@rule()
def merge_nodes(b: Builder, node: ir.Node) -> Replacement:
    """Nodes with the same op, inputs, attributes and subgraphs become one, unless they may be random or are unknown."""
    twin = b.earlier_twin() if node.op_type not in ("Constant", "Identity") else None
    return None if twin is None else twin.outputs
