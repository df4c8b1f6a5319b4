"""Finds the units that zero weights have left without any effect, and cuts them out."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer, layers_at
from onnxkit.analysis.rounding import is_rounded_later
from onnxkit.analysis.units.fills import fills_of
from onnxkit.analysis.units.structure import Pool, Structure
from onnxkit.analysis.weights import Weight, weights_of
from onnxkit.graph import walk
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import VERBATIM, Rewriter


def remove_dead(rewriter: Rewriter, masked: Collection[ir.Node]) -> None:
    """`masked` are the nodes whose weights have zero rows or columns."""
    graph = rewriter.model.graph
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
