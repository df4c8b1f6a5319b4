"""How far each scheme of each weight moves the model's output.

Running the whole model for every pair would take hours. So it runs once for each weight, with a small error in it,
which shows how much of that layer's error arrives. Each scheme is scaled from there. A fixed range also clips, which
samples cannot foretell, so those get runs of their own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import Weight
from onnxkit.compress.quantize.candidates import output_port
from onnxkit.compress.quantize.grids import activation_grid
from onnxkit.compress.quantize.local_errors import LocalErrors
from onnxkit.compress.quantize.rounding import Rounder
from onnxkit.compress.quantize.schemes import Scheme, is_symmetric, rounds_output
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.compress.statistics.observation import Port, input_port
from onnxkit.compress.statistics.probing import Knob, Probe, effects
from onnxkit.compress.statistics.switches import Switch, feeding
from onnxkit.engines.session import Feed, Runtime
from onnxkit.targets.target import Target
from onnxkit.verify.taps import Taps

Sensitivities: TypeAlias = dict[Weight, dict[Scheme, float]]
"""Variances, with all other layers in float."""

_LEAST_GAIN = 1e-6
"""A layer that these feeds show to have no effect may have some on others."""
WIDER_INPUTS = 1.5**2


def measure(
    model: ir.Model,
    schemes: Mapping[Weight, Sequence[Scheme]],
    calibration: Calibration,
    rounder: Rounder,
    target: Target,
    runtime: Runtime,
) -> Sensitivities:
    """A weight is left out if only branches that did not run read it."""
    kinds = {it: dict.fromkeys(layer.kind for layer in it.layers) for it in schemes}
    studies = [_Study(it, kind, schemes[it], rounder, target) for it in schemes for kind in kinds[it]]
    layers = [layer for weight in schemes for layer in weight.layers]
    rows = np.array([rounder.findings.rows(layer) for layer in layers])
    feeds = calibration.for_probes(rows, [layer.tensor.size * (layer.kind != "embedding") for layer in layers])
    measured = effects(model, [study.probe for study in studies], feeds, calibration.metrics, runtime)
    found: Sensitivities = {}
    for study, each in zip(studies, measured, strict=True):
        if any(each) or not all(layer.is_nested for layer in study.layers):
            before = found.get(study.weight, {})
            found[study.weight] = {it: before.get(it, 0.0) + more for it, more in study.variances(each).items()}
    return found


def allowing_for_wider_inputs(found: Sensitivities) -> Sensitivities:
    """New data has a larger extreme than a few samples do, and that coarsens a grid that all rows share."""
    return {
        weight: {scheme: it * (WIDER_INPUTS if scheme.has_one_range else 1) for scheme, it in variances.items()}
        for weight, variances in found.items()
    }


@dataclass
class _Study:
    """Of those layers of a weight that are of one kind."""

    weight: Weight
    kind: str
    schemes: Sequence[Scheme]
    rounder: Rounder
    target: Target
    _probed: float = 0.0
    _signal: float = 0.0
    _local: dict[Scheme, float] = field(default_factory=dict)

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in self.weight.layers if layer.kind == self.kind]

    @property
    def probe(self) -> Probe:
        outputs = [output_port(layer)[0] for layer in self.layers if layer.kind == "conv"]
        return Probe([*(layer.result.name or "" for layer in self.layers), *outputs], self._install)

    def variances(self, effects: Sequence[float]) -> dict[Scheme, float]:
        if not effects:  # it leads to no output
            return dict.fromkeys(self.schemes, 0.0)
        gain = max(effects[0] / self._probed, _LEAST_GAIN / self._signal) if self._probed and self._signal else 0.0
        fixed = dict(zip((it.activations for it in self._fixed_ranges), effects[1:], strict=True))
        local = {it: gain * error if math.isfinite(gain) else math.inf for it, error in self._local.items()}
        return {scheme: error + fixed.get(scheme.activations, 0.0) for scheme, error in local.items()}

    @property
    def _fixed_ranges(self) -> list[Scheme]:
        """A product seldom gains by one, so there it is only estimated, unless nothing else rounds its input."""
        is_dynamic = self.kind == "matmul" and any(it.activations.startswith("dynamic") for it in self.schemes)
        if is_dynamic or self.kind == "embedding" or any(it.setting("transA", 0) for it in self.layers):
            return []
        return [*{it.activations: it for it in self.schemes if it.is_static}.values()]

    def _install(self, taps: Taps) -> Knob:
        layers, original = self.layers, self.weight.columns().T
        operands = [layer.operand(original) for layer in layers]
        names = [
            feeding(taps, it.result.name or "", it.position, data) for it, data in zip(layers, operands, strict=True)
        ]
        switches = [*self._switches(taps)] if self._fixed_ranges else []

        def turns() -> Iterator[Feed]:
            local = LocalErrors(self.weight, self.kind, self.rounder, self.target)
            fixed = {it.activations for it in self._fixed_ranges}
            for it in self.schemes:
                self._local[it] = local.of_weights(it) + (0.0 if it.activations in fixed else local.of_inputs(it))
            (columns, self._probed), self._signal = local.probe(), local.signal()
            yield {name: layer.operand(columns.T) for name, layer in zip(names, layers, strict=True)}
            for scheme in self._fixed_ranges:
                yield {name: data for it in switches for name, data in self._setting(*it, scheme).items()}

        off = {name: data for switch, _, _ in switches for name, data in switch.off.items()}
        return Knob(dict(zip(names, operands, strict=True)) | off, turns)

    def _switches(self, taps: Taps) -> Iterator[tuple[Switch, Layer, Port]]:
        for layer in self.layers:
            yield Switch.before(taps, layer.result.name or ""), layer, input_port(layer)
            if rounds_output(layer, self._fixed_ranges[0], self.target):
                yield Switch.after(taps, output_port(layer)[0]), layer, output_port(layer)

    def _setting(self, switch: Switch, layer: Layer, port: Port, scheme: Scheme) -> Feed:
        findings = self.rounder.findings
        smoothing = findings.smoothing(layer, scheme)
        scale, zero = activation_grid(*findings.span(port, scheme, smoothing), is_symmetric(self.target))
        return switch.rounding(scale, zero, None if smoothing is None else smoothing.for_input)
