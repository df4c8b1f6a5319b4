"""Removal of the neurons, heads and channels that masking has left without any effect."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer, layers_at
from onnxkit.analysis.rounding import is_rounded_later
from onnxkit.analysis.units.fills import fills_of
from onnxkit.analysis.units.structure import Pool, Structure
from onnxkit.analysis.weights import Weight, weights_of
from onnxkit.graph import constants, tensors, walk
from onnxkit.graph.tensors import Array, Tensor
from onnxkit.rewrite import VERBATIM, Rewriter, model_pass

_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "com.microsoft::FusedMatMul")
_LONGEST_MASK = 1 << 16


@model_pass(late=True)
def remove_dead_units(rewriter: Rewriter) -> None:
    """A neuron, head or channel goes if all weights that read it are zero, or if zero weights make it a constant.

    A constant other than 0 moves into the readers' biases. Widths that are multiples of 8 stay so, and one unit stays.
    """
    graph = rewriter.model.graph
    if not (masked := {node for node in walk.nodes(graph) if _is_masked(node)}):
        return
    layers = [it for node in walk.nodes(graph) for it in layers_at(rewriter.at(node), node) if it.kind != "norm"]
    structure = Structure(rewriter, weights_of(layers))
    zeros = {it: _zeros(it.lead) for it in structure.trace.written if it.lead.node in masked}
    fills = fills_of(rewriter, structure.trace, {weight: np.asarray(it.all(1)) for weight, it in zeros.items()})
    given = {weight: fills[np.stack(each)] for weight, each in structure.trace.read.items()}
    removed = {pool: _dead(rewriter, pool, given, zeros) for pool in structure.pools}
    if not any(map(len, removed.values())):
        return
    is_gone, shifts = structure.gone(removed), {}
    for weight, each in structure.trace.read.items():
        lead, lost = weight.lead, np.where(is_gone[each[0]], np.nan_to_num(given[weight][0]), 0)
        if lost.any() and weight.bias_slot and (shift := lead.matrix() @ lost.repeat(lead.depth // len(lost))).any():
            shifts[lead.result.name or ""] = shift
    with Rewriter(rewriter.model, VERBATIM) as unheard:  # the cuts are right only together
        changed = structure.cut(unheard, is_gone, {}, shifts)
    rewriter.note(sum(len(it) > 0 for it in removed.values()), changed)


def _is_masked(node: ir.Node) -> bool:
    """Whether a layer's weight has a zero row or column, or a factor has a zero. It reads little."""
    if (op := walk.op_name(node)) == "Mul":
        factors = (tensor for it in node.inputs if it is not None and (tensor := constants.tensor_of(it)) is not None)
        return any(_is_float(it) and 1 < it.size <= _LONGEST_MASK and not it.numpy().all() for it in factors)
    weight = next(iter(node.inputs[1:]), None) if op in _LAYERS else None
    while weight is not None and (step := weight.producer()) and walk.op_name(step) in ("Cast", "Transpose"):
        weight = next(iter(step.inputs), None)
    if weight is None or (tensor := constants.tensor_of(weight)) is None or len(tensor.shape) < 2:
        return False
    if isinstance(tensor, tensors.ComputedTensor):
        tensor = tensors.from_array(tensors.glimpse(tensor))
    if (
        not _is_float(tensor)
        or not tensor.size
        or (tensors.first_row(tensor).all() and tensors.first_column(tensor).all())
    ):
        return False
    used = [np.asarray(rows.reshape(*rows.shape[:2], -1).any(2)) for _, rows in tensors.row_blocks(tensor)]
    return not (all(it.any(1).all() for it in used) and np.any([it.any(0) for it in used], 0).all())


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def _zeros(layer: Layer) -> Array:
    """As [output channels, input channels]."""
    array = layer.weights()
    is_zero = ~array.reshape(*array.shape[:2], -1).any(2)
    return np.asarray(is_zero.T if layer.kind == "deconv" else is_zero)


def _dead(rewriter: Rewriter, pool: Pool, given: dict[Weight, Array], zeros: dict[Weight, Array]) -> Array:
    """The places of the units to remove. `given` is what each layer of a weight is known to read."""
    is_dead = np.ones(len(pool.units), bool)
    for weight, channels in pool.readers.items():
        fills = given[weight]
        is_spare = (fills == 0).all(0) | (weight in zeros and zeros[weight].all(0))
        if not np.isnan(fills).all() and _takes_a_constant(rewriter, weight):
            is_spare |= ~np.isnan(fills[0])
        is_dead &= is_spare[channels].all(1)
    step = 1 if len(is_dead) % pool.step else pool.step
    return np.flatnonzero(is_dead)[: min(is_dead.sum(), len(is_dead) - 1) // step * step]


def _takes_a_constant(rewriter: Rewriter, weight: Weight) -> bool:
    """Padding would leave less of it at the borders."""
    lead = weight.lead
    is_padded = any(lead.setting("pads", ())) or (
        lead.setting("auto_pad", "").startswith("SAME") and lead.depth > lead.shape[1]
    )
    if is_padded or weight.bias_slot is None or lead.dtype != ir.DataType.FLOAT:
        return False
    return not is_rounded_later(rewriter.at(lead.node), lead.result)
