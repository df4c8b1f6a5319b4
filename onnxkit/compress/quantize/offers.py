"""Which schemes each weight can have in one run, and why a layer can have none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import Weight, weights_of
from onnxkit.compress.quantize.layer_statistics import LayerStatistics
from onnxkit.compress.quantize.plan import QuantizationPlan
from onnxkit.compress.quantize.schemes import FLOAT, Assignment, Scheme, SchemeSpace, assignment_of, fits, opset_for
from onnxkit.compress.statistics.observation import input_port
from onnxkit.errors import OptionError
from onnxkit.passes.opset import at_opset
from onnxkit.targets.target import Target

UNREACHED = "no calibration feed gives it finite data"
_OPSETS = (21, 13)
"""The opsets that some scheme needs."""


@dataclass
class SchemeOffers:
    layers: Sequence[Layer]
    statistics: LayerStatistics
    target: Target
    opset: int
    """The highest opset that the result may have."""
    obstacles: dict[Layer, str] = field(default_factory=dict)
    """Why a layer cannot be quantised, as far as that has been found."""

    def within(self, space: SchemeSpace, needs_data: bool) -> dict[Weight, list[Scheme]]:
        """The schemes of the space that fit each weight. Raises OptionError if no weight has any."""
        target, opset, statistics = self.target, self.opset, self.statistics
        offered = {}
        for weight in weights_of(layer for layer in self.layers if space.schemes(layer, target, opset)):
            if needs_data and not any(statistics.seen(input_port(layer)) for layer in weight.layers):
                self.obstacles |= dict.fromkeys(weight.layers, UNREACHED)
                continue
            has_ranges = all(map(statistics.has_ranges, weight.layers))
            schemes = [scheme for scheme in space.shared(weight, target, opset) if has_ranges or not scheme.is_static]
            schemes += [scheme.unsmoothed for scheme in schemes if statistics.smoothing(weight.lead, scheme)]
            if schemes:
                offered[weight] = list(dict.fromkeys(schemes))

        where = f"for the target {target.name} at opset {opset}"
        if not offered and len(self.obstacles) == len(self.layers):
            raise OptionError("on the calibration data, every layer's input is empty, infinite or NaN")
        if not offered:
            raise OptionError(f"the flags leave no scheme that fits a layer, {where}")
        served = {layer for weight in offered for layer in weight.layers}
        for layer in self.layers:
            if layer not in served:
                self.obstacles.setdefault(layer, f"no scheme that is allowed fits it, {where}")
        return offered

    def uniform(self, scheme: Scheme) -> Assignment:
        """Each layer with this scheme, or with the nearest that fits it."""
        offered = self.within(SchemeSpace(activations=["float", scheme.activations]), needs_data=False)
        return assignment_of(self.layers, {weight: scheme.nearest(own) for weight, own in offered.items()})

    def planned(self, plan: QuantizationPlan) -> Assignment:
        """Each layer with the plan's scheme. Raises OptionError for one that does not fit."""
        target, opset = self.target, self.opset
        assignment = {layer: plan.layers[layer.name] for layer in self.layers}
        for layer, scheme in assignment.items():
            if scheme != FLOAT and (not fits(layer, scheme, target) or opset_for(layer, scheme, target) > opset):
                known = ", ".join(map(str, [FLOAT, *SchemeSpace().schemes(layer, target, opset)]))
                raise OptionError(f"the plan's layer {layer.name!r} cannot be {scheme}; it can be {known}")
            if scheme.is_static and not self.statistics.has_ranges(layer):
                raise OptionError(f"the plan's layer {layer.name!r} got no finite data during calibration")
        return assignment


def highest_useful_opset(model: ir.Model) -> int:
    for opset in _OPSETS:
        try:
            return at_opset(model, opset).opset_imports[""]
        except OptionError:  # some op has no conversion
            continue
    return model.opset_imports[""]
