"""Names the large weights that stay in float, each with the reason."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.analysis.layers import Layer, layers_at
from onnxkit.analysis.weights import final_readers
from onnxkit.compress.quantize.candidates import obstacle_of
from onnxkit.graph import constants, walk
from onnxkit.graph.tensors import Tensor
from onnxkit.rewrite import VERBATIM, Rewriter

_FEWEST_ELEMENTS, _SMALLEST_SHARE, _ALWAYS_LARGE = 4096, 0.005, 1 << 22


@dataclass(frozen=True)
class Leftover:
    name: str
    size_bytes: int
    reason: str


def leftovers(model: ir.Model, layers: Collection[Layer], why_float: Callable[[Layer], str | None]) -> list[Leftover]:
    """The weights that will stay in float, the largest first. `why_float` gives None for a layer that will not."""
    known = {(layer.node, layer.weight): layer for layer in layers}
    found = []
    with Rewriter(model, VERBATIM) as rewriter:

        def reason_at(node: ir.Node, weight: ir.Value) -> str | None:
            if (node, weight) in known:
                return why_float(known[node, weight])
            obstacles = (obstacle_of(layer) for layer in layers_at(rewriter.at(node), node) if layer.weight is weight)
            return next(obstacles, None) or f"{walk.op_name(node)} does not read it as a layer's weight"

        for value, tensor in _large_floats(model).items():
            reasons = (reason_at(node, value) for node in final_readers(value))
            if (reason := next(filter(None, reasons), None)) is not None:
                found.append(Leftover(value.name or "", tensor.nbytes, reason))
    return sorted(found, key=lambda leftover: -leftover.size_bytes)


def _large_floats(model: ir.Model) -> dict[ir.Value, Tensor]:
    floats = {}
    for graph in walk.graphs(model.graph):
        for value in walk.own_values(graph):
            tensor = constants.tensor_of(value)
            if tensor is not None and tensor.dtype.is_floating_point():
                floats[value] = tensor
    least = min(_SMALLEST_SHARE * sum(tensor.nbytes for tensor in floats.values()), _ALWAYS_LARGE)
    return {
        value: tensor for value, tensor in floats.items() if tensor.size >= _FEWEST_ELEMENTS and tensor.nbytes >= least
    }
