"""Names the large weights that stay in float, each with the reason."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.analysis.layers import Layer, layers_at
from onnxkit.analysis.weights import final_readers
from onnxkit.compress.quantize.candidates import obstacle_of
from onnxkit.graph import constants, walk
from onnxkit.rewrite import VERBATIM, Rewriter

_FEWEST_ELEMENTS, _SMALLEST_SHARE, _ALWAYS_LARGE = 4096, 0.005, 1 << 22


@dataclass(frozen=True)
class Leftover:
    name: str
    size_bytes: int
    reason: str


def leftovers(model: ir.Model, layers: Collection[Layer], reason_for: Callable[[Layer], str | None]) -> list[Leftover]:
    """The largest first. The layers are not yet written, and `reason_for` gives None for one that will be."""
    held = ((it, constants.tensor_of(it)) for graph in walk.graphs(model.graph) for it in walk.own_values(graph))
    floats = {value: tensor for value, tensor in held if tensor is not None and tensor.dtype.is_floating_point()}
    least = min(_SMALLEST_SHARE * sum(it.nbytes for it in floats.values()), _ALWAYS_LARGE)
    known, found = {(layer.node, layer.weight): layer for layer in layers}, []
    with Rewriter(model, VERBATIM) as rewriter:

        def reason_at(node: ir.Node, weight: ir.Value) -> str | None:
            if (node, weight) in known:
                return reason_for(known[node, weight])
            obstacles = (obstacle_of(it) for it in layers_at(rewriter.at(node), node) if it.weight is weight)
            return next(obstacles, None) or f"{walk.op_name(node)} does not read it as a layer's weight"

        for value, tensor in floats.items():
            if tensor.size >= _FEWEST_ELEMENTS and tensor.nbytes >= least:
                reasons = filter(None, (reason_at(node, value) for node in final_readers(value)))
                found += [Leftover(value.name or "", tensor.nbytes, it) for it in [*reasons][:1]]
    return sorted(found, key=lambda it: -it.size_bytes)
