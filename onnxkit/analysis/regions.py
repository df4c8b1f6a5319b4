"""Finds the nodes that serve only to compute one value, so that a rule can rebuild them in another form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import onnx_ir as ir

from onnxkit.analysis.operands import inputs, reads_quantized
from onnxkit.graph import traits
from onnxkit.rewrite import Builder

_ONE_DATA_INPUT = (
    traits.REDUCE_OPS
    | {"Clip", "MatMul", "LayerNormalization", "RMSNormalization"}
    | {"CumSum", "Gather", "Pad", "Resize", "Slice", "Tile"}
)
_LARGEST_REGION = 48


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs that change form with the node. The others are its settings and weights."""
    return inputs(node)[: 1 if node.op_type in _ONE_DATA_INPUT else None]


def region_above(
    b: Builder, top: ir.Value, joins: Callable[[ir.Node], bool], pays: Callable[[ir.Node], bool]
) -> list[ir.Node]:
    """The nodes from the first that pay for the move down to `top`, in the graph's order. Nothing else reads them."""
    reads = Counter([top])
    pending = [top]
    found: list[ir.Node] = []
    while pending and len(found) < _LARGEST_REGION:
        value = pending.pop()
        node = b.producer(value) if reads[value] == b.use_count(value) else None
        if node is not None and not node.domain and len(node.outputs) == 1 and node not in found and joins(node):
            if reads_quantized(b, node):
                continue
            found.append(node)
            reads.update(data_inputs(node))
            pending += data_inputs(node)
    useful: list[ir.Node] = []
    for node in reversed(found):
        if pays(node) or any(value.producer() in useful for value in data_inputs(node)):
            useful.append(node)
    return useful


def rebuilt(
    b: Builder,
    region: list[ir.Node],
    bring_in: Callable[[ir.Value], ir.Value | None],
    changes: Callable[[ir.Node], dict[str, object]] = lambda node: {},
) -> ir.Value | None:
    """The region's last value in the new form. `bring_in` converts outer values, and `changes` gives attributes."""
    done: dict[ir.Value, ir.Value] = {}
    for node in region:
        operands = [new for value in data_inputs(node) if (new := done.get(value) or bring_in(value)) is not None]
        if len(operands) < len(data_inputs(node)):
            return None
        settings = () if node.op_type in traits.REDUCE_OPS else node.inputs[len(operands) :]
        done[node.outputs[0]] = b.like(node, *operands, *settings, **changes(node))
    return done[region[-1].outputs[0]] if region else None
