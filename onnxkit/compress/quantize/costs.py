"""Estimates the size and time of a weight's layers under a scheme.

Times are a fixed model and not a measurement, so that the same inputs give the same plan on a busy machine.
The figures are those of onnxruntime's x86 kernels, in units of what one weight costs in float.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import Weight
from onnxkit.compress.quantize.layer_statistics import LayerStatistics
from onnxkit.compress.quantize.rounding import has_many_scales
from onnxkit.compress.quantize.schemes import FLOAT, Scheme, has_own_op, is_fused_on_loading, is_symmetric
from onnxkit.compress.quantize.sensitivity import Sensitivities
from onnxkit.compress.search.frontier import Frontier, PartOption
from onnxkit.targets.target import Target

SIZE_WEIGHTS = {None: 0.3, "speed": 0.02, "size": 0.98}
"""By the user's preference, how much a share of the size counts. A share of the time counts for the rest."""
_DYNAMIC_CONV = 3.0
_PER_ELEMENT = 8
"""The cost of one element in an elementwise op."""
_NODE_BYTES = {"float": 300, "dynamic-row": 1200}
"""By its activations, what the nodes of a layer add to the file."""
_USUAL_NODE_BYTES = 700


@dataclass(frozen=True)
class _KernelRates:
    integer: float
    blocked: dict[int, float]
    """The rate of MatMulNBits, by the bits of the weights."""
    per_block: float
    widening: dict[int, float]
    """Without integer arithmetic, MatMulNBits widens the weight on every call."""
    per_node: float


_MANY_ROWS = _KernelRates(integer=0.5, blocked={8: 1.15, 4: 0.72}, per_block=6, widening={8: 1, 4: 1}, per_node=0)
_ONE_ROW = _KernelRates(
    integer=0.27, blocked={8: 0.29, 4: 0.17}, per_block=1.5, widening={8: 4, 4: 0.25}, per_node=20_000
)
"""A decoder's step waits for memory, and for the start of each node."""


@dataclass(frozen=True)
class SchemeCosts:
    statistics: LayerStatistics
    target: Target
    is_decoding: bool

    def frontier(self, sensitivities: Sensitivities, size_weight: float) -> Frontier[Weight, Scheme]:
        total_size = sum(self.size(weight, FLOAT) for weight in sensitivities)
        total_time = sum(self.time(weight, FLOAT) for weight in sensitivities) or 1.0

        def option(weight: Weight, scheme: Scheme, variance: float) -> PartOption[Scheme]:
            size, time = self.size(weight, scheme) / total_size, self.time(weight, scheme) / total_time
            return PartOption(scheme, size_weight * size + (1 - size_weight) * time, variance)

        options = {
            weight: [option(weight, scheme, variance) for scheme, variance in {FLOAT: 0.0, **variances}.items()]
            for weight, variances in sensitivities.items()
        }
        return Frontier(options)

    def size(self, weight: Weight, scheme: Scheme) -> int:
        """The bytes that the weight and its layers' nodes take in the file."""
        lead = weight.lead
        if scheme == FLOAT:
            return lead.tensor.nbytes
        channels, depth = lead.matrix_shape
        blocks = math.ceil(depth / (scheme.block or depth))
        stored_depth = blocks * (scheme.block or 0) if has_own_op(lead, scheme, self.target) else depth
        has_half_scales = has_many_scales(weight, scheme.block) and not is_symmetric(self.target)
        per_block = (2 if has_half_scales else 4) + (0.5 if scheme.has_zero_points else 0)
        size = channels * (stored_depth * scheme.bits / 8 + blocks * per_block)
        size += len(weight.layers) * _NODE_BYTES.get("float" if scheme.block else scheme.activations, _USUAL_NODE_BYTES)
        if (smoothing := self.statistics.smoothing(lead, scheme)) is not None:
            size += 4 * (depth + smoothing.outliers.size * channels)
        if weight.has_other_readers:  # which keep the float tensor
            size += lead.tensor.nbytes
        return int(size)

    def time(self, weight: Weight, scheme: Scheme) -> float:
        layers = [layer for layer in weight.layers if layer.kind != "embedding"]
        if self.is_decoding:  # a decoder's branches take turns
            return max((self._per_row(weight, layer, scheme, _ONE_ROW) for layer in layers), default=0.0)
        rows = self.statistics.rows
        return sum(rows(layer).mean() * self._per_row(weight, layer, scheme, _MANY_ROWS) for layer in layers)

    def _per_row(self, weight: Weight, layer: Layer, scheme: Scheme, rates: _KernelRates) -> float:
        is_own_op = has_own_op(layer, scheme, self.target)
        added_nodes = self._smoothing_nodes(layer, scheme)
        if scheme.block and (is_own_op or is_fused_on_loading(weight, layer, scheme, self.target)):
            rate = rates.blocked[scheme.bits] + rates.per_block / scheme.block
            if is_own_op and scheme.activations == "float":
                rate += rates.widening[scheme.bits]
        elif scheme.activations == "float":
            rate = 1.0
        else:
            rate = _DYNAMIC_CONV if layer.kind == "conv" and not scheme.is_static else rates.integer
            added_nodes += _rounding_nodes(layer, scheme)
        return rate * layer.tensor.size + _PER_ELEMENT * sum(added_nodes) + rates.per_node * len(added_nodes)

    def _smoothing_nodes(self, layer: Layer, scheme: Scheme) -> list[int]:
        """For each node that evens out the layer's input, the elements of a row that it works on."""
        smoothing = self.statistics.smoothing(layer, scheme)
        inputs, outputs = layer.input_channels, layer.shape[0]
        if smoothing is None:
            return []
        return [inputs, 0, 2 * outputs, 2 * outputs] if smoothing.outliers.size else [inputs]


def _rounding_nodes(layer: Layer, scheme: Scheme) -> list[int]:
    """For each node that rounds the layer's input or scales its result, the elements of a row that it works on."""
    inputs, outputs = layer.input_channels, layer.shape[0]
    if layer.kind == "conv":
        return [inputs, outputs]
    if scheme.activations == "dynamic-row":
        return [inputs, inputs, 0, inputs, inputs, 2 * outputs]
    # A fixed range saves little here, and clips data that calibration did not foresee, so it gets no credit.
    return [inputs, inputs] if scheme.is_static else [inputs]
