"""Estimates the size and time of a layer under a scheme.

Times are a fixed model and not a measurement, so that the same inputs give the same plan on a busy machine.
The figures are those of onnxruntime's x86 kernels, in units of one float multiply-add.
"""

from __future__ import annotations

import math
from typing import TypeAlias

from onnxkit.analysis.layers import Layer
from onnxkit.passes.frontier import Frontier, Option
from onnxkit.passes.quantize.candidates import by_shared_weight, sharing
from onnxkit.passes.quantize.lowering import Findings
from onnxkit.passes.quantize.observation import input_port, output_port
from onnxkit.passes.quantize.schemes import FLOAT, Assignment, Scheme
from onnxkit.passes.quantize.sensitivity import Sensitivities

_INTEGER_PRODUCT = 0.5
_DYNAMIC_CONV = 3.0
_BLOCKED_PRODUCT = {8: 1.15, 4: 0.72}
_PER_BLOCK = 6
_PER_ELEMENT = 8
"""One pass of an elementwise op."""
_NODE_BYTES = 400


SIZE_WEIGHTS = {None: 0.3, "speed": 0.02, "size": 0.98}
"""By preference, how much a share of the size counts. A share of the time counts for the rest."""

Group: TypeAlias = tuple[Layer, ...]
"""Layers that share a weight, and so a scheme."""


def frontier_of(errors: Sensitivities, findings: Findings, prefer: str | None) -> Frontier[Group, Scheme]:
    groups = [*map(tuple, by_shared_weight(errors))]
    all_bytes = sum(group[0].tensor.nbytes for group in groups)
    all_time = sum(time_of(layer, FLOAT, findings) for layer in errors) or 1.0

    def option(group: Group, scheme: Scheme) -> Option[Scheme]:
        size = size_of(group[0], scheme, findings) / all_bytes
        time = sum(time_of(layer, scheme, findings) for layer in group) / all_time
        variance = 0.0 if scheme == FLOAT else sum(errors[layer].get(scheme, math.inf) ** 2 for layer in group)
        return Option(scheme, SIZE_WEIGHTS[prefer] * size + (1 - SIZE_WEIGHTS[prefer]) * time, variance)

    return Frontier({group: [option(group, it) for it in (FLOAT, *errors[group[0]])] for group in groups})


def weight_bytes(assignment: Assignment, findings: Findings) -> int:
    """A float weight is stored once, even where a table and a product both read it."""
    pairs = assignment.items()
    return sum(
        {it.weight if scheme == FLOAT else sharing(it): size_of(it, scheme, findings) for it, scheme in pairs}.values()
    )


def size_of(layer: Layer, scheme: Scheme, findings: Findings) -> int:
    if scheme == FLOAT:
        return layer.tensor.nbytes
    scales = layer.shape[0] * -(-layer.depth // (scheme.block or layer.depth))
    smoothing = findings.smoothing(layer, scheme)
    floats = scales if smoothing is None else scales + layer.depth + smoothing.outliers.size * layer.shape[0]
    return layer.tensor.size * scheme.bits // 8 + 4 * floats + _NODE_BYTES


def time_of(layer: Layer, scheme: Scheme, findings: Findings) -> float:
    if layer.kind == "embedding":
        return 0.0
    inputs, outputs = layer.input_channels, layer.shape[0]
    elements = 0
    if (smoothing := findings.smoothing(layer, scheme)) is not None:
        elements = inputs + 4 * outputs * bool(smoothing.outliers.size)
    if scheme.block and layer.kind == "matmul":
        rate = _BLOCKED_PRODUCT[scheme.bits] + _PER_BLOCK / scheme.block
        # Without integer arithmetic, MatMulNBits widens the whole weight on every call.
        rate += findings.target == "onnxruntime" and scheme.activations == "float"
    elif scheme.activations == "float":
        rate = 1.0
    elif layer.kind == "conv":
        rate, elements = _INTEGER_PRODUCT if scheme.is_static else _DYNAMIC_CONV, inputs + outputs
    else:
        rate = _INTEGER_PRODUCT
        # A fixed range saves little here, and clips data that calibration did not foresee, so it gets no credit.
        elements += 4 * inputs + 2 * outputs if scheme.activations == "dynamic-row" else (1 + scheme.is_static) * inputs
    rows = findings.observed[output_port(layer) if layer.kind == "conv" else input_port(layer)].rows
    return rows * (rate * layer.tensor.size + _PER_ELEMENT * elements)
