"""How far each scheme of each weight moves the model's output.

Running the whole model for every pair would take hours. So each weight gets one small error, and a probe
shows how much of that layer's error arrives. Each scheme is scaled from there. A fixed range also clips, which
samples cannot foretell, so those get runs of their own.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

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
from onnxkit.compress.statistics.probing import ProbeParameters, SensitivityProbe, measure_effects
from onnxkit.compress.statistics.switches import RoundingSwitch, feed_operand
from onnxkit.compress.workers import workers
from onnxkit.engines.session import Feed, Runtime
from onnxkit.targets.target import Target
from onnxkit.verify.taps import Taps

Sensitivities: TypeAlias = dict[Weight, dict[Scheme, float]]
"""The variance of each weight's schemes, with all other layers in float."""

_LEAST_GAIN = 1e-6
"""A layer that these feeds show to have no effect may have some on others."""
_NEGLIGIBLE = 0.3
"""As a share of what is notable."""
_PROBE_WORK = 1e9
"""Each layer has up to three settings, so the feeds are half as large as for other probes."""
_ON_THE_WORST_FEED = {"static-minmax": 2, "static-percentile": 6}
"""Probes see few feeds, and what a fixed range clips differs much between feeds. These are factors on a variance."""
WIDER_INPUTS = 1.5**2
"""New data has a larger extreme than a few samples do, and that coarsens a grid that all rows share."""


def measure_sensitivities(
    model: ir.Model,
    schemes: Mapping[Weight, Sequence[Scheme]],
    calibration: Calibration,
    rounder: Rounder,
    target: Target,
    runtime: Runtime,
    notable: float,
) -> Sensitivities:
    """A weight is left out if only branches that did not run read it."""
    studies = [
        _WeightStudy(weight, kind, schemes[weight], rounder, target, _NEGLIGIBLE * notable)
        for weight in schemes
        for kind in dict.fromkeys(layer.kind for layer in weight.layers)
    ]
    layers = [layer for weight in schemes for layer in weight.layers]
    rows = np.array([rounder.statistics.rows(layer) for layer in layers])
    sizes = [0 if layer.kind == "embedding" else layer.tensor.size for layer in layers]
    feeds = calibration.for_probes(rows, sizes, most_work=_PROBE_WORK)
    with workers(runtime.threads) as pool:
        list(pool.map(rounder.curvature, schemes))
    probed = [study for study in studies if study.probed_ranges or study.key not in calibration.gains]
    probes = [study.probe for study in probed]
    measured = measure_effects(model, probes, feeds, calibration.metrics, runtime, notable) if probes else []
    effects_of = dict(zip(probed, measured, strict=True))

    found: Sensitivities = {}
    for study in studies:
        effects = effects_of.get(study, [])
        if study in effects_of:
            if not any(effects) and all(layer.is_nested for layer in study.layers):
                continue
            calibration.gains[study.key] = study.gain(effects[0]) if effects else 0.0
        variances = found.setdefault(study.weight, {})
        for scheme, variance in study.variances(calibration.gains[study.key], effects[1:]).items():
            variances[scheme] = variances.get(scheme, 0.0) + variance
    return found


def guess_sensitivities(
    schemes: Mapping[Weight, Sequence[Scheme]], rounder: Rounder, target: Target, threads: int | None
) -> Sensitivities:
    """Each layer's relative error times its size. That takes no run, and ranks schemes but predicts nothing."""

    def relative_errors(weight: Weight) -> dict[Scheme, float]:
        local = LocalErrors(weight, weight.lead.kind, rounder, target)
        gain = weight.lead.tensor.size / (local.signal() or 1.0)
        return {scheme: gain * (local.of_weights(scheme) + local.of_inputs(scheme)) for scheme in schemes[weight]}

    with workers(threads) as pool:
        return dict(zip(schemes, pool.map(relative_errors, schemes), strict=True))


def allowing_for_wider_inputs(sensitivities: Sensitivities) -> Sensitivities:
    def widened(scheme: Scheme, variance: float) -> float:
        return variance * WIDER_INPUTS if scheme.has_one_range else variance

    return {
        weight: {scheme: widened(scheme, variance) for scheme, variance in variances.items()}
        for weight, variances in sensitivities.items()
    }


class _SwitchedPort(NamedTuple):
    switch: RoundingSwitch
    layer: Layer
    port: Port


@dataclass(eq=False)
class _WeightStudy:
    """The probe of those layers of a weight that are of one kind, and what follows from its effects."""

    weight: Weight
    kind: str
    schemes: Sequence[Scheme]
    rounder: Rounder
    target: Target
    negligible: float
    """A variance that is not worth a further run to lessen."""
    _probe_error: float = 0.0
    """The squared error that the probe causes in the layer's own output."""
    _signal: float = 0.0
    _local_errors: dict[Scheme, float] = field(default_factory=dict)

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in self.weight.layers if layer.kind == self.kind]

    @property
    def probe(self) -> SensitivityProbe:
        results = [layer.result_name for layer in self.layers]
        activated = [output_port(layer)[0] for layer in self.layers if layer.kind == "conv"]
        return SensitivityProbe([*results, *activated], self._install)

    @property
    def key(self) -> Hashable:
        return tuple(layer.result_name for layer in self.layers)

    def gain(self, effect: float) -> float:
        """How much of the layer's squared error arrives at the outputs, given the effect of the perturbed weight."""
        if not (self._probe_error and self._signal):
            return 0.0
        return max(effect / self._probe_error, _LEAST_GAIN / self._signal)

    def variances(self, gain: float, range_effects: Sequence[float]) -> dict[Scheme, float]:
        """A kind of range that was not worth a run is left out."""
        if not math.isfinite(gain):
            return dict.fromkeys(self.schemes, math.inf)
        kinds = [scheme.activations for scheme in self.probed_ranges]
        by_range = {kind: _ON_THE_WORST_FEED[kind] * effect for kind, effect in zip(kinds, range_effects, strict=False)}
        skipped = kinds[len(range_effects) :] if range_effects else []
        errors = self._local_errors or self._estimated(self._local())
        return {
            scheme: gain * error + by_range.get(scheme.activations, 0.0)
            for scheme, error in errors.items()
            if scheme.activations not in skipped
        }

    def _local(self) -> LocalErrors:
        return LocalErrors(self.weight, self.kind, self.rounder, self.target)

    def _estimated(self, local: LocalErrors) -> dict[Scheme, float]:
        """Each scheme's squared error in the layer's own output, but for that of ranges that get a run."""
        probed = {scheme.activations for scheme in self.probed_ranges}
        return {
            scheme: local.of_weights(scheme) + (0.0 if scheme.activations in probed else local.of_inputs(scheme))
            for scheme in self.schemes
        }

    @property
    def probed_ranges(self) -> list[Scheme]:
        """A scheme for each kind of fixed range that gets a run of its own.

        A product seldom gains by a fixed range, so there it is only estimated, unless nothing else rounds the input.
        """
        is_dynamic = self.kind == "matmul" and any(scheme.is_dynamic for scheme in self.schemes)
        if is_dynamic or self.kind == "embedding" or any(layer.setting("transA", 0) for layer in self.layers):
            return []
        return list({scheme.activations: scheme for scheme in self.schemes if scheme.is_static}.values())

    def _install(self, taps: Taps) -> ProbeParameters:
        neutral, layer_of_input = {}, {}
        for layer in self.layers:
            operand = layer.operand(self.weight.columns().T)
            name = feed_operand(taps, layer.result_name, layer.position, operand)
            neutral[name], layer_of_input[name] = operand, layer
        switched = list(self._switched_ports(taps)) if self.probed_ranges else []
        for port in switched:
            neutral.update(port.switch.off)
        return ProbeParameters(neutral, partial(self._settings, layer_of_input, switched))

    def _settings(
        self, layer_of_input: Mapping[str, Layer], switched: Sequence[_SwitchedPort], effects: Sequence[float]
    ) -> Iterator[Feed]:
        """The perturbed weight, and then each fixed range until one does no harm."""
        yield self._perturbed(layer_of_input)
        for scheme in self.probed_ranges:
            yield {name: data for port in switched for name, data in self._rounding(port, scheme).items()}
            if effects[-1] < self.negligible:
                return

    def _perturbed(self, layer_of_input: Mapping[str, Layer]) -> Feed:
        """The local errors are estimated here too, while the weight is in memory."""
        local = self._local()
        self._local_errors, self._signal = self._estimated(local), local.signal()
        columns, self._probe_error = local.perturbed()
        del local  # a table can be a tenth of the model
        return {name: layer.operand(columns.T) for name, layer in layer_of_input.items()}

    def _switched_ports(self, taps: Taps) -> Iterator[_SwitchedPort]:
        for layer in self.layers:
            yield _SwitchedPort(RoundingSwitch.before(taps, layer.result_name), layer, input_port(layer))
            if rounds_output(layer, self.probed_ranges[0], self.target):
                port = output_port(layer)
                yield _SwitchedPort(RoundingSwitch.after(taps, port[0]), layer, port)

    def _rounding(self, switched: _SwitchedPort, scheme: Scheme) -> Feed:
        statistics = self.rounder.statistics
        smoothing = statistics.smoothing(switched.layer, scheme)
        scale, zero = activation_grid(*statistics.span(switched.port, scheme, smoothing), is_symmetric(self.target))
        return switched.switch.rounding(scale, zero, None if smoothing is None else smoothing.for_input)
