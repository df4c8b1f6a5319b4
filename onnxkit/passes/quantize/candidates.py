"""The layers that can be quantised. Their values' names hold for any copy of the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer, layer_at
from onnxkit.graph import constants, edges, walk
from onnxkit.graph.tensors import row_blocks
from onnxkit.rewrite import VERBATIM, Builder, Rewriter

FEWEST_WEIGHTS = 256
"""Below this, the added nodes outweigh what is saved."""


def find_layers(model: ir.Model) -> list[Layer]:
    """In the order in which they run. Each has its node's name, or its result's where that is not unique."""
    names, found = Counter(node.name for node in model.graph), []
    with Rewriter(model, VERBATIM) as rewriter:
        for node in model.graph:
            layer = layer_at(b := rewriter.at(node), node, through_transpose=True)
            if layer is not None and _is_quantizable(b, node, layer):
                found.append(layer if names[node.name] == 1 else replace(layer, name=layer.result.name or ""))
    return found


def _is_quantizable(b: Builder, node: ir.Node, layer: Layer) -> bool:
    if (
        layer.kind in ("norm", "deconv")
        or layer.tensor.dtype != ir.DataType.FLOAT
        or layer.tensor.size < FEWEST_WEIGHTS
    ):
        return False
    is_scaled = b.attribute(node, "alpha", 1) != 1 or (layer.bias is not None and b.attribute(node, "beta", 1) != 1)
    if is_scaled or b.attribute(node, "transA") or (layer.kind == "conv" and layer.bias and not b.tensor(layer.bias)):
        return False
    return all(np.isfinite(rows).all() for _, rows in row_blocks(layer.tensor))


def count_nested_layers(model: ir.Model) -> int:
    """Products with a weight inside If, Loop or Scan, which stay in float."""
    nested = (node for node in walk.nodes(model.graph) if node.graph is not model.graph)
    operands = (node.inputs[1] for node in nested if node.op_type in ("MatMul", "Gemm", "Conv"))
    return sum(value is not None and constants.tensor_of(value) is not None for value in operands)


def output_of(layer: Layer) -> ir.Value:
    """Its result, or a Relu of it where that is all a Conv feeds: integer kernels do both at once."""
    result = layer.result
    if layer.kind != "conv" or edges.use_count(result) != 1 or result.is_graph_output():
        return result
    reader = next(edges.readers(result))
    return reader.outputs[0] if walk.op_name(reader) == "Relu" and reader.graph is result.graph else result


def sharing(layer: Layer) -> Hashable:
    """Layers that agree in this can read one quantised weight."""
    return layer.weight.name, layer.kind, layer.transposed


def by_shared_weight(layers: Iterable[Layer]) -> list[list[Layer]]:
    groups: dict[Hashable, list[Layer]] = {}
    for layer in layers:
        groups.setdefault(sharing(layer), []).append(layer)
    return list(groups.values())


def narrowed(layer: Layer, most: int) -> Layer:
    """With evenly spaced output channels alone, which round as they do in the whole layer."""
    if layer.kind == "embedding" or layer.groups > 1 or layer.shape[0] <= most:
        return layer
    kept = np.linspace(0, layer.shape[0] - 1, most).astype(int)
    bias = constants.tensor_of(layer.bias) if layer.bias and layer.kind == "conv" else None
    part = None if bias is None else constants.new_constant(ir.Tensor(bias.numpy()[kept]))
    return replace(layer, tensor=ir.Tensor(layer.weights()[kept]), transposed=False, bias=part)
