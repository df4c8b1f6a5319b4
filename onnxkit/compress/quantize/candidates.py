"""The layers that can be quantised."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.compress.layers import named_layers
from onnxkit.compress.statistics.observation import Port
from onnxkit.graph import constants, edges, walk
from onnxkit.graph.tensors import row_blocks

FEWEST_WEIGHTS = 256
"""Below this count, the added nodes outweigh what is saved."""
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


def find_layers(model: ir.Model) -> list[Layer]:
    return named_layers(model, lambda layer: layer.kind != "norm" and obstacle_of(layer) is None)


def obstacle_of(layer: Layer) -> str | None:
    """Why the layer's weight cannot be quantised, or None if it can."""
    if layer.tensor.size < FEWEST_WEIGHTS:
        return "it is too small"
    if layer.dtype not in _FLOATS or layer.tensor.dtype not in (*_FLOATS, ir.DataType.BFLOAT16):
        return "its layer does not compute in float32 or float16"
    if layer.kind == "conv" and layer.bias and not constants.tensor_of(layer.bias):
        return "its layer's bias is not constant"
    if layer.setting("transA", 0) and layer.op != "Gemm" and (layer.input_rank or 0) < 2:
        return "its layer transposes an input of unknown rank"
    return None if all(np.isfinite(rows).all() for _, rows in row_blocks(layer.tensor)) else "it is not finite"


def output_of(layer: Layer) -> ir.Value:
    """The layer's result, or a Relu of it where that is all a Conv feeds: integer kernels do both at once."""
    result = layer.result
    if layer.kind != "conv" or edges.use_count(result) != 1 or result.is_graph_output():
        return result
    reader = next(edges.readers(result))
    return reader.outputs[0] if walk.op_name(reader) == "Relu" and reader.graph is result.graph else result


def output_port(conv: Layer) -> Port:
    return output_of(conv).name or "", 1
