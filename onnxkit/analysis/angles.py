"""Which ops hand a position or an angle on to a periodic function, where its absolute error is what counts."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph import traits, walk
from onnxkit.shapes.facts import Facts

WAVES = frozenset({"Sin", "Cos", "Tan"})
_BOUNDED = WAVES | {"Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softsign", "Sign"}
CARRIERS = (
    traits.VIEW_OPS
    | traits.UNARY_OPS - _BOUNDED
    | traits.BROADCAST_OPS - traits.COMPARISON_OPS
    | traits.REDUCE_OPS
    | {"Identity", "CastLike", "Concat", "Split", "Slice", "Expand", "Tile", "Pad", "Trilu", "Compress", "Clip"}
    | {"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Range", "CumSum", "Resize", "Upsample"}
)
"""Ops that are no layer, and whose result may be as large as their operands."""


def angle_inputs(facts: Facts) -> set[ir.Value]:
    """The model's inputs that reach a sine or a cosine through arithmetic and at most one product."""
    pending = [(node.inputs[0], False) for node in walk.nodes(facts.root) if walk.op_name(node) in WAVES]
    seen = set(pending)
    for value, is_past_product in pending:
        if value is None or (node := value.producer()) is None:
            continue
        op = walk.op_name(node)
        is_product = op in traits.MATRIX_PRODUCT_OPS  # one of those may spread positions over frequencies
        if op in CARRIERS or (is_product and not is_past_product):
            earlier = {(operand, is_past_product or is_product) for operand in node.inputs}
            pending += earlier - seen
            seen |= earlier
    return {value for value, _ in seen if value is not None and value.is_graph_input()}
