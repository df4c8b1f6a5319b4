"""Removal of the neurons, heads and channels that masking has left without any effect."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, tensors, traits, walk
from onnxkit.graph.tensors import Tensor
from onnxkit.rewrite import Rewriter, model_pass

_LAYERS = traits.WEIGHTED_OPS | {"com.microsoft::FusedMatMul"}
_LONGEST_MASK = 1 << 16


@model_pass(late=True)
def remove_dead_units(rewriter: Rewriter) -> None:
    """A neuron, head or channel goes if all weights that read it are zero, or if zero weights make it a constant.

    A constant other than 0 moves into the readers' biases. Widths that are multiples of 8 stay so, and one unit stays.
    """
    if masked := {node for node in walk.nodes(rewriter.model.graph) if _is_masked(node)}:
        from onnxkit.analysis.units.dead import remove_dead

        remove_dead(rewriter, masked)


def _is_masked(node: ir.Node) -> bool:
    """Whether a layer's weight has a zero row or column, or a factor has a zero. It reads little."""
    if (op := walk.op_name(node)) == "Mul":
        factors = (
            tensor
            for operand in node.inputs
            if operand is not None and (tensor := constants.tensor_of(operand)) is not None
        )
        return any(
            _is_float(factor) and 1 < factor.size <= _LONGEST_MASK and not factor.numpy().all() for factor in factors
        )
    weight = next(iter(node.inputs[1:]), None) if op in _LAYERS else None
    while weight is not None and (step := weight.producer()) and walk.op_name(step) in ("Cast", "Transpose"):
        weight = next(iter(step.inputs), None)
    if weight is None or (tensor := constants.tensor_of(weight)) is None or len(tensor.shape) < 2:
        return False
    if isinstance(tensor, tensors.ComputedTensor) and tensor.part is None:
        tensor = tensors.from_array(tensors.glimpse(tensor))
    if (
        not _is_float(tensor)
        or not tensor.size
        or (tensors.first_row(tensor).all() and tensors.first_column(tensor).all())
    ):
        return False
    used = [np.asarray(rows.reshape(*rows.shape[:2], -1).any(2)) for _, rows in tensors.row_blocks(tensor)]
    return not (all(block.any(1).all() for block in used) and np.any([block.any(0) for block in used], 0).all())


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
