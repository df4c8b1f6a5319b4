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
from onnxkit.compress.statistics.observation import Port, Watch, input_port, observe_padded_too, watching_inputs
from onnxkit.engines.session import Runtime
from onnxkit.graph.tensors import Array


@dataclass(frozen=True)
class Findings:
    """Without calibration, there are none."""

    observed: Mapping[Port, Observed] = field(default_factory=dict)
    equalized: Equalized = field(default_factory=Equalized)
    can_be_fitted: bool = False

    @classmethod
    def of(cls, model: ir.Model, layers: Sequence[Layer], calibration: Calibration, runtime: Runtime) -> Findings:
        """It equalises the model, after which its layers have to be found again."""
        outputs = {output_port(it): Watch(it.shape[0], len(it.shape)) for it in layers if it.kind == "conv"}
        observed = observe_padded_too(model, {**outputs, **watching_inputs(layers)}, calibration.feeds, runtime)
        return cls(observed, equalize(model, layers, observed), calibration.can_be_fitted)

    def seen(self, port: Port) -> Observed | None:
        found = self.observed.get(port)
        return found if found is not None and found.is_usable else None

    def rows(self, layer: Layer) -> Array:
        """How many times each feed has the layer apply its weights."""
        rows = self.observed[output_port(layer) if layer.kind == "conv" else input_port(layer)].rows
        return rows if layer.kind in ("matmul", "conv", "embedding") else np.ceil(rows / layer.input_channels)

    def work(self, layer: Layer) -> float:
        """Its multiply-adds on all feeds."""
        return 0.0 if layer.kind == "embedding" else float(self.rows(layer).sum()) * layer.tensor.size

    def has_ranges(self, layer: Layer) -> bool:
        return all(map(self.seen, [input_port(layer), *([output_port(layer)] if layer.kind == "conv" else [])]))

    def smoothing(self, layer: Layer, scheme: Scheme) -> Smoothing | None:
        """Blocks, and 8-bit weights alone, are too fine to be worth a node that evens out their input."""
        is_fine = scheme.block or (scheme.activations == "float" and scheme.bits >= 8)
        return None if is_fine or layer.kind != "matmul" else self.equalized.smoothings.get(input_port(layer))

    def span(self, port: Port, scheme: Scheme, smoothing: Smoothing | None = None) -> tuple[float, float]:
        seen = self.observed[port] if smoothing is None else self.observed[port].times(smoothing.for_input)
        return seen.range(by_percentile=scheme.activations == "static-percentile")
