"""Qualcomm's QNN takes no 16-bit MatMul whose first operand is the constant one, so such products are turned round."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.analysis.operands import inputs
from onnxkit.graph import walk
from onnxkit.rewrite import VERBATIM, Builder, Rewriter


def put_constants_second(model: ir.Model) -> None:
    with Rewriter(model, VERBATIM) as rewriter:
        for node in [node for node in walk.nodes(model.graph) if walk.op_name(node) == "MatMul"]:
            if (turned := _turned(rewriter.at(node), *inputs(node))) is not None:
                rewriter.replace(node.outputs[0], turned)


def _turned(b: Builder, left: ir.Value, right: ir.Value) -> ir.Value | None:
    tensor, rank = b.tensor(left), len(b.shape(right) or ())
    if tensor is None or b.tensor(right) is not None or min(len(tensor.shape), rank) < 2:
        return None
    if tensor.shape[-1] == 1:  # an outer product, as of rotary frequencies and positions
        return b.Mul(left, right)

    def transposed(value: ir.Value, rank: int) -> ir.Value:
        return b.Transpose(value, perm=[*range(rank - 2), rank - 1, rank - 2])

    product = b.MatMul(transposed(right, rank), b.constant(tensor.numpy().swapaxes(-1, -2).copy()))
    return transposed(product, max(rank, len(tensor.shape)))
