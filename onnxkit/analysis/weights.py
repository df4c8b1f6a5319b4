"""The weights that layers share, and the bias that can make up for a change to one."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer, bias_slot
from onnxkit.graph import edges, walk
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Rewriter


@dataclass(frozen=True)
class Weight:
    """Layers that read one tensor as the same matrix, so that it is changed and stored once for all of them."""

    layers: tuple[Layer, ...]

    @property
    def lead(self) -> Layer:
        """The first that computes with it."""
        return next((layer for layer in self.layers if layer.kind != "embedding"), self.layers[0])

    @property
    def is_tied(self) -> bool:
        """Whether it is both a table and a product's operand."""
        return len({layer.kind for layer in self.layers}) > 1

    @property
    def has_other_readers(self) -> bool:
        return not {*final_readers(self.lead.weight)} <= {layer.node for layer in self.layers}

    @property
    def bias_slot(self) -> tuple[ir.Node, int] | None:
        """The input at which a number can be added to each output channel, if one layer alone reads the weight."""
        lead = self.lead
        is_plain = lead.kind in ("matmul", "conv") and lead.setting("alpha", 1) == lead.setting("beta", 1) == 1
        return bias_slot(lead.node, lead.shape[0]) if is_plain and len(self.layers) == 1 else None

    def columns(self) -> Array:
        """The weight in float32, with a column for each output channel."""
        return self.lead.matrix().T


def weights_of(layers: Iterable[Layer]) -> list[Weight]:
    groups: dict[Hashable, list[Layer]] = {}
    for layer in layers:
        kind = "matmul" if layer.kind == "embedding" else layer.kind
        groups.setdefault((layer.weight, kind, layer.transposed, layer.groups), []).append(layer)
    return [Weight(tuple(group)) for group in groups.values()]


def final_readers(weight: ir.Value) -> Iterator[ir.Node]:
    for node in edges.readers(weight):
        if walk.op_name(node) in ("Cast", "Transpose") and not node.outputs[0].is_graph_output():
            yield from final_readers(node.outputs[0])
        else:
            yield node


def shift_bias(rewriter: Rewriter, node: ir.Node, shift: Array) -> None:
    slot = bias_slot(node, len(shift))
    assert slot is not None
    reader, position = slot
    b = rewriter.at(reader)
    reader.resize_inputs(max(len(reader.inputs), position + 1))
    old = b.tensor(reader.inputs[position])
    dtype = b.dtype(node.outputs[0])
    rewriter.rewire(
        reader, position, b.constant(shift if old is None else old.numpy().astype(np.float32) + shift, dtype)
    )
