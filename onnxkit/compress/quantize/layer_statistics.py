"""What calibration has found out about the layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.compress.quantize.candidates import output_port
from onnxkit.compress.quantize.equalization import Equalized, equalize
from onnxkit.compress.quantize.schemes import Scheme
from onnxkit.compress.quantize.smoothing import Smoothing
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.compress.statistics.moments import Observed
from onnxkit.compress.statistics.observation import Port, Watch, input_port, watching_inputs
from onnxkit.graph.tensors import Array

_WIDEST_GRAM, _WIDEST_PATCH_GRAM = 640, 1152
"""Rounding errors are made up for within panels of this width, so the work grows only in line with the depth."""


@dataclass(frozen=True)
class LayerStatistics:
    """The statistics of the layers' inputs. A run without calibration has none."""

    observed: Mapping[Port, Observed] = field(default_factory=dict)
    equalized: Equalized = field(default_factory=Equalized)
    can_be_fitted: bool = False

    def seen(self, port: Port) -> Observed | None:
        """The port's statistics, if some feed gave it finite data."""
        found = self.observed.get(port)
        return found if found is not None and found.is_usable else None

    def rows(self, layer: Layer) -> Array:
        """How many times the layer applies its weights on each feed."""
        rows = self.observed[output_port(layer) if layer.kind == "conv" else input_port(layer)].rows
        return rows if layer.kind in ("matmul", "conv", "embedding") else np.ceil(rows / layer.input_channels)

    def work(self, layer: Layer) -> float:
        """The layer's multiply-adds on all feeds."""
        return 0.0 if layer.kind == "embedding" else float(self.rows(layer).sum()) * layer.tensor.size

    def has_ranges(self, layer: Layer) -> bool:
        """Whether enough is known of the layer for a static scheme."""
        if layer.kind == "conv" and self.seen(output_port(layer)) is None:
            return False
        return self.seen(input_port(layer)) is not None

    def smoothing(self, layer: Layer, scheme: Scheme) -> Smoothing | None:
        """Blocks, and 8-bit weights alone, are too fine to be worth a node that evens out their input."""
        is_fine = scheme.block or (scheme.activations == "float" and scheme.bits >= 8)
        if is_fine or layer.kind != "matmul" or not scheme.is_smoothed:
            return None
        return self.equalized.smoothings.get(input_port(layer))

    def span(self, port: Port, scheme: Scheme, smoothing: Smoothing | None = None) -> tuple[float, float]:
        seen = self.observed[port] if smoothing is None else self.observed[port].times(smoothing.for_input)
        return seen.range(by_percentile=scheme.activations == "static-percentile")


def watching(layers: Sequence[Layer]) -> dict[Port, Watch]:
    """What calibration has to observe for these layers."""
    convs = [layer for layer in layers if layer.kind == "conv"]
    others = [layer for layer in layers if layer.kind != "conv"]
    outputs = {output_port(layer): Watch(layer.shape[0], len(layer.shape)) for layer in convs}
    return outputs | watching_inputs(convs, _WIDEST_PATCH_GRAM) | watching_inputs(others, _WIDEST_GRAM)


def equalized(model: ir.Model, layers: Sequence[Layer], calibration: Calibration) -> LayerStatistics:
    """Equalising changes the model's weights, so its layers have to be found again afterwards."""
    observed = dict(calibration.observed)
    return LayerStatistics(observed, equalize(model, layers, observed), calibration.can_be_fitted)
