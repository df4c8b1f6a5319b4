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
    """Whether a layer's weight has a zero row or column, or a factor has a zero."""
    op = walk.op_name(node)
    if op == "Mul":
        return any(_is_mask(constants.tensor_of(operand)) for operand in node.inputs if operand is not None)
    weight = _stored_weight(node) if op in _LAYERS else None
    return weight is not None and len(weight.shape) >= 2 and _has_zero_line(weight)


def _is_mask(factor: Tensor | None) -> bool:
    return factor is not None and _is_float(factor) and 1 < factor.size <= _LONGEST_MASK and not factor.numpy().all()


def _stored_weight(layer: ir.Node) -> Tensor | None:
    """The constant behind the layer's second input, before any Cast or Transpose."""
    weight = next(iter(layer.inputs[1:]), None)
    while weight is not None and (step := weight.producer()) and walk.op_name(step) in ("Cast", "Transpose"):
        weight = next(iter(step.inputs), None)
    return None if weight is None else constants.tensor_of(weight)


def _has_zero_line(weight: Tensor) -> bool:
    """Whether a row or a column is zero. Most weights are ruled out by their first row and column alone."""
    if isinstance(weight, tensors.ComputedTensor) and weight.part is None:
        weight = tensors.from_array(tensors.glimpse(weight))
    if not _is_float(weight) or not weight.size:
        return False
    if tensors.first_row(weight).all() and tensors.first_column(weight).all():
        return False
    used = [np.asarray(rows.reshape(*rows.shape[:2], -1).any(2)) for _, rows in tensors.row_blocks(weight)]
    uses_all_rows = all(block.any(1).all() for block in used)
    return not (uses_all_rows and np.any([block.any(0) for block in used], 0).all())


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
