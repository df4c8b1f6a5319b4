"""Finds the channel groups that zero weights have left without any effect, and cuts them out."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer, layers_at
from onnxkit.analysis.rounding import is_rounded_later
from onnxkit.analysis.units.fills import constant_channels
from onnxkit.analysis.units.structure import ChannelStructure, PrunableGroup
from onnxkit.analysis.weights import Weight, weights_of
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import VERBATIM, Rewriter


def remove_dead(rewriter: Rewriter, masked: Collection[ir.Node]) -> None:
    """`masked` are the nodes whose weights have zero rows or columns."""
    layers = [layer for node in walk.nodes(rewriter.model.graph) for layer in layers_at(rewriter.at(node), node)]
    layers = [layer for layer in layers if layer.kind != "stack"]
    structure = ChannelStructure(rewriter, weights_of(layer for layer in layers if layer.kind != "norm"))
    trace = structure.trace
    zeros = {weight: _zeros(weight.lead) for weight in trace.written if weight.lead.node in masked}
    fills = constant_channels(rewriter, trace, {weight: np.asarray(own.all(1)) for weight, own in zeros.items()})
    inputs = {weight: fills[np.stack(ids)] for weight, ids in trace.read.items()}
    removed = {group: _dead_members(rewriter, group, inputs, zeros) for group in structure.prunable}
    changed_groups = sum(1 for indices in removed.values() if len(indices))
    if not changed_groups:
        return

    is_gone, shifts = structure.gone(removed), {}
    for weight, ids in trace.read.items():
        lost = np.where(is_gone[ids[0]], np.nan_to_num(inputs[weight][0]), 0)
        if lost.any() and weight.bias_slot:
            shift = weight.lead.matrix() @ lost.repeat(weight.lead.depth // len(lost))
            if shift.any():
                shifts[weight.lead.result_name] = shift
    with Rewriter(rewriter.model, VERBATIM) as without_listeners:  # the cuts are right only together
        changed_nodes = structure.cut(without_listeners, is_gone, {}, shifts)
    rewriter.note(changed_groups, changed_nodes)


def _zeros(layer: Layer) -> Array:
    """Where all of the layer's weights are zero, as [output channels, input channels]."""
    array = layer.weights()
    is_zero = ~array.reshape(*array.shape[:2], -1).any(2)
    return np.asarray(is_zero.T if layer.kind == "deconv" else is_zero)


def _dead_members(
    rewriter: Rewriter, group: PrunableGroup, inputs: Mapping[Weight, Array], zeros: Mapping[Weight, Array]
) -> Array:
    """The indices of the members to remove. `inputs` has the constants that each layer of a weight reads, or NaN."""
    is_dead = np.ones(group.size, bool)
    for weight, channels in group.readers.items():
        fills = inputs[weight]
        is_needless = (fills == 0).all(0)
        if weight in zeros:
            is_needless |= zeros[weight].all(0)
        if not np.isnan(fills).all() and _bias_can_take_a_constant(rewriter, weight):
            is_needless |= ~np.isnan(fills[0])
        is_dead &= is_needless[channels].all(1)
    step = 1 if group.size % group.step else group.step
    count = min(is_dead.sum(), group.size - 1) // step * step
    return np.flatnonzero(is_dead)[:count]


def _bias_can_take_a_constant(rewriter: Rewriter, weight: Weight) -> bool:
    """A padded layer's cannot, since the padding leaves less of the constant at the borders."""
    lead = weight.lead
    pads_itself = lead.setting("auto_pad", "").startswith("SAME") and lead.depth > lead.shape[1]
    if pads_itself or any(lead.setting("pads", ())) or weight.bias_slot is None or lead.dtype != ir.DataType.FLOAT:
        return False
    return not is_rounded_later(rewriter.at(lead.node), lead.result)
