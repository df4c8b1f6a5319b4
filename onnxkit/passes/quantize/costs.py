"""Estimates the size and time of a layer under a scheme.

Times are a fixed model and not a measurement, so that the same inputs give the same plan on a busy machine.
The figures are those of onnxruntime's x86 kernels, in units of one float multiply-add.
"""

from __future__ import annotations

from onnxkit.passes.quantize.layers import Layer
from onnxkit.passes.quantize.lowering import Context
from onnxkit.passes.quantize.observation import input_port, output_port
from onnxkit.passes.quantize.schemes import FLOAT, Scheme

_INTEGER_PRODUCT = 0.5
_DYNAMIC_CONV = 3.0
_BLOCKED_PRODUCT = {8: 1.15, 4: 0.72}
_PER_BLOCK = 6
_PER_ELEMENT = 8
"""One pass of an elementwise op."""
_NODE_BYTES = 400


def size_of(layer: Layer, scheme: Scheme, context: Context) -> int:
    if scheme == FLOAT:
        return layer.weight.nbytes
    scales = layer.shape[0] * -(-layer.depth // (scheme.block or layer.depth))
    smoothing = context.smoothing(layer, scheme)
    floats = scales if smoothing is None else scales + layer.depth + smoothing.outliers.size * layer.shape[0]
    return layer.weight.size * scheme.bits // 8 + 4 * floats + _NODE_BYTES


def time_of(layer: Layer, scheme: Scheme, context: Context) -> float:
    if layer.kind == "embedding":
        return 0.0
    inputs, outputs = layer.input_channels, layer.shape[0]
    elements = 0
    if (smoothing := context.smoothing(layer, scheme)) is not None:
        elements = inputs + 4 * outputs * bool(smoothing.outliers.size)
    if scheme.block and layer.kind == "matmul":
        rate = _BLOCKED_PRODUCT[scheme.bits] + _PER_BLOCK / scheme.block
        # Without integer arithmetic, MatMulNBits widens the whole weight on every call.
        rate += context.target == "onnxruntime" and scheme.activations == "float"
    elif scheme.activations == "float":
        rate = 1.0
    elif layer.kind == "conv":
        rate, elements = _INTEGER_PRODUCT if scheme.is_static else _DYNAMIC_CONV, inputs + outputs
    else:
        rate = _INTEGER_PRODUCT
        # A fixed range saves little here, and clips data that calibration did not foresee, so it gets no credit.
        elements += 4 * inputs + 2 * outputs if scheme.activations == "dynamic-row" else (1 + scheme.is_static) * inputs
    rows = context.observed[output_port(layer) if layer.kind == "conv" else input_port(layer)].rows
    return rows * (rate * layer.weight.size + _PER_ELEMENT * elements)
