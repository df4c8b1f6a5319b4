"""Estimates the size and time of a weight's layers under a scheme.

Times are a fixed model and not a measurement, so that the same inputs give the same plan on a busy machine.
The figures are those of onnxruntime's x86 kernels, in units of what one weight costs in float.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import Weight
from onnxkit.compress.quantize.findings import Findings
from onnxkit.compress.quantize.schemes import FLOAT, Scheme, has_own_op, is_fused_on_loading, is_symmetric
from onnxkit.compress.quantize.sensitivity import Sensitivities
from onnxkit.compress.quantize.storage import FEWEST_HALF_SCALES
from onnxkit.compress.search.frontier import Frontier, Option
from onnxkit.targets.target import Target

SIZE_WEIGHTS = {None: 0.3, "speed": 0.02, "size": 0.98}
"""By preference, how much a share of the size counts. A share of the time counts for the rest."""
_DYNAMIC_CONV = 3.0
_PER_ELEMENT = 8
"""One pass of an elementwise op."""
_NODE_BYTES = {"float": 300, "dynamic-row": 1200}
"""What the nodes of a layer add to the file."""
_USUAL_NODE_BYTES = 700


@dataclass(frozen=True)
class _Rates:
    integer: float
    blocked: dict[int, float]
    per_block: float
    widening: dict[int, float]
    """Without integer arithmetic, MatMulNBits widens the weight on every call."""
    per_node: float


_MANY_ROWS = _Rates(0.5, {8: 1.15, 4: 0.72}, 6, {8: 1, 4: 1}, 0)
_ONE_ROW = _Rates(0.27, {8: 0.29, 4: 0.17}, 1.5, {8: 4, 4: 0.25}, 20_000)
"""A decoder's step waits for memory, and for the start of each node."""


@dataclass(frozen=True)
class Costs:
    findings: Findings
    target: Target
    is_decoding: bool

    def frontier(self, variances: Sensitivities, size_weight: float) -> Frontier[Weight, Scheme]:
        all_bytes = sum(self.size(weight, FLOAT) for weight in variances)
        all_time = sum(self.time(weight, FLOAT) for weight in variances) or 1.0

        def option(weight: Weight, scheme: Scheme, variance: float) -> Option[Scheme]:
            size, time = self.size(weight, scheme) / all_bytes, self.time(weight, scheme) / all_time
            return Option(scheme, size_weight * size + (1 - size_weight) * time, variance)

        return Frontier({it: [option(it, *pair) for pair in {FLOAT: 0.0, **variances[it]}.items()] for it in variances})

    def size(self, weight: Weight, scheme: Scheme) -> int:
        lead, (channels, depth) = weight.lead, weight.lead.matrix_shape
        if scheme == FLOAT:
            return lead.tensor.nbytes
        blocks, smoothing = -(-depth // (scheme.block or depth)), self.findings.smoothing(lead, scheme)
        stored = blocks * (scheme.block or 0) if has_own_op(lead, scheme, self.target) else depth
        is_half = scheme.block and not is_symmetric(self.target) and channels * blocks >= FEWEST_HALF_SCALES
        per_block = (2 if is_half else 4) + scheme.has_zero_points / 2
        floats = 0 if smoothing is None else depth + smoothing.outliers.size * channels
        nodes = _NODE_BYTES.get("float" if scheme.block else scheme.activations, _USUAL_NODE_BYTES) * len(weight.layers)
        own = channels * (stored * scheme.bits / 8 + blocks * per_block) + 4 * floats + nodes
        return int(own) + lead.tensor.nbytes * weight.has_other_readers

    def time(self, weight: Weight, scheme: Scheme) -> float:
        layers = [layer for layer in weight.layers if layer.kind != "embedding"]
        if self.is_decoding:  # its branches take turns
            return max((self._per_row(weight, layer, scheme, _ONE_ROW) for layer in layers), default=0.0)
        return sum(self.findings.rows(it).mean() * self._per_row(weight, it, scheme, _MANY_ROWS) for it in layers)

    def _per_row(self, weight: Weight, layer: Layer, scheme: Scheme, rates: _Rates) -> float:
        inputs, outputs, is_own = layer.input_channels, layer.shape[0], has_own_op(layer, scheme, self.target)
        passes = []
        if (smoothing := self.findings.smoothing(layer, scheme)) is not None:
            passes = [inputs, *(0, 2 * outputs, 2 * outputs) * bool(smoothing.outliers.size)]
        if scheme.block and (is_own or is_fused_on_loading(weight, layer, scheme, self.target)):
            rate = rates.blocked[scheme.bits] + rates.per_block / scheme.block
            rate += rates.widening[scheme.bits] * (is_own and scheme.activations == "float")
        elif scheme.activations == "float":
            rate = 1.0
        elif layer.kind == "conv":
            rate, passes = rates.integer if scheme.is_static else _DYNAMIC_CONV, [inputs, outputs]
        elif scheme.activations == "dynamic-row":
            rate, passes = rates.integer, [*passes, inputs, inputs, 0, inputs, inputs, 2 * outputs]
        else:  # a fixed range saves little here, and clips data that calibration did not foresee, so it gets no credit
            rate, passes = rates.integer, [*passes, *[inputs] * (1 + scheme.is_static)]
        return rate * layer.tensor.size + _PER_ELEMENT * sum(passes) + rates.per_node * len(passes)
