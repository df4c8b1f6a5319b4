"""The pass: calibrate, equalise, measure, choose, confirm, write."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import Weight, weights_of
from onnxkit.compress.layers import require_known
from onnxkit.compress.options import CompressionOptions, Trial, trial_of
from onnxkit.compress.quantize import sensitivity
from onnxkit.compress.quantize.candidates import FEWEST_WEIGHTS, find_layers
from onnxkit.compress.quantize.chooser import Chooser
from onnxkit.compress.quantize.costs import Costs
from onnxkit.compress.quantize.findings import Findings
from onnxkit.compress.quantize.leftovers import leftovers
from onnxkit.compress.quantize.plan import Plan
from onnxkit.compress.quantize.rounding import Rounder
from onnxkit.compress.quantize.schemes import FLOAT, Assignment, Scheme, SchemeSpace, fits, opset_for
from onnxkit.compress.quantize.summary import Row, Summary
from onnxkit.compress.quantize.writer import Writer
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.compress.statistics.observation import input_port
from onnxkit.errors import ModelError, OptionError
from onnxkit.io.copy import copy
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.passes.opset import at_opset
from onnxkit.targets.target import Target
from onnxkit.verify.claims import Approximate, Exact

_OPSETS = (21, 13)
"""Those that some scheme needs."""
_NOTHING = f"there is nothing to quantise: no layer has {FEWEST_WEIGHTS} or more constant, finite float weights"
_UNREACHED = "no calibration feed gives it finite data"


@dataclass(frozen=True)
class Quantize(Pass):
    target: Target
    brief: CompressionOptions
    space: SchemeSpace = field(default_factory=SchemeSpace)
    prefer: str | None = None
    fixed: Plan | Scheme | None = None
    """Takes the place of the search."""
    keeps_opset: bool = False
    verifies: bool = True
    name = "the quantisation"
    is_lossy = True

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if not (every := find_layers(model)) and self.brief.is_alone:
            raise ModelError(_NOTHING)
        planned = self.fixed.layers if isinstance(self.fixed, Plan) else {layer.name: FLOAT for layer in every}
        require_known(planned, every)
        if not (names := planned.keys() - self.brief.excluded(every)):
            if self.brief.is_alone:
                raise OptionError("every layer is left out, so there is nothing to quantise")
            return Outcome(False, Exact(), warnings=["every layer is left out" if every else _NOTHING])
        calibration, findings = None, Findings()
        if self._needs_calibration:
            calibration = Calibration.of(self.brief.sources, model, context)
            layers = [layer for layer in every if layer.name in names]
            findings = Findings.of(model, layers, calibration, context.conditions.runtime)
            every = find_layers(model)
        job = _Job(self, model, context, calibration, [layer for layer in every if layer.name in names], findings)
        summary = job.finish(every, planned.keys() - names)
        return Outcome(True, self.claim, summary.section(), calibration.warnings if calibration else ())

    @property
    def claim(self) -> Approximate:
        """A scheme without data or a budget is the one result that is not run unless it is verified."""
        if not (self._needs_calibration or self.verifies or self.brief.budget):
            return self.brief.claim(None)
        chooser = "the plan" if isinstance(self.fixed, Plan) else "the scheme" if self.fixed else "the mildest mix"
        return self.brief.claim(chooser)

    @property
    def _needs_calibration(self) -> bool:
        if self.fixed is None or self.brief.sources:
            return True
        if isinstance(self.fixed, Scheme):
            return self.fixed.is_static
        return self.fixed.is_calibrated or any(scheme.is_static for scheme in self.fixed.layers.values())


class _Job:
    def __init__(
        self,
        options: Quantize,
        model: ir.Model,
        context: Context,
        calibration: Calibration | None,
        layers: list[Layer],
        findings: Findings,
    ) -> None:
        self._options, self._model, self._context, self._calibration = options, model, context, calibration
        self._layers, self._findings, self._target = layers, findings, options.target
        self._rounder, self._opset = Rounder(findings), _highest_opset(model, options.keeps_opset)
        self._writer = Writer(self._rounder, self._target)
        self._reasons: dict[Layer, str] = {}
        """Why a layer could not be quantised."""

    def finish(self, every: Sequence[Layer], excluded: set[str]) -> Summary:
        options, model, fixed = self._options, self._model, self._options.fixed
        rows, errors = list[Row](), dict[str, dict[str, float]]()
        trial: Trial | None
        if fixed is None:
            assignment, trial, rows, errors = self._searched()
        else:
            assignment = self._planned(fixed) if isinstance(fixed, Plan) else self._uniform(fixed)
            # A stack is run once, when all its models are done.
            is_measured = options.claim.chosen_by and self._context.conditions.workload is None
            trial = self._trial(assignment) if is_measured else None

        def reason_for(layer: Layer) -> str | None:
            if layer.name in excluded or assignment.get(layer, FLOAT) != FLOAT:
                return "it is excluded" if layer.name in excluded else None
            return self._reasons.get(
                layer, "the plan leaves it" if fixed else "it is not worth its share of the budget"
            )

        left, before = leftovers(model, every, reason_for), model.opset_imports[""]
        self._writer.write(model, assignment)
        plan = Plan({layer.name: scheme for layer, scheme in assignment.items()}, self._calibration is not None)
        facts = options.brief.budget, self._context.conditions.metrics, len(every), self._calibration, self._findings
        return Summary(plan, trial, *facts, (before, model.opset_imports[""]), left, rows, errors)

    def _searched(self) -> tuple[Assignment, Trial, list[Row], dict[str, dict[str, float]]]:
        options, model, context, calibration = self._options, self._model, self._context, self._calibration
        assert calibration is not None
        budget, runtime = options.brief.allowance(model, context), context.conditions.runtime
        offered = self._offered(options.space, needs_data=True)
        variances = sensitivity.measure(model, offered, calibration, self._rounder, self._target, runtime)
        self._reasons |= {layer: _UNREACHED for it in offered if it not in variances for layer in it.layers}
        chooser = Chooser(
            self._layers,
            variances,
            Costs(self._findings, self._target, calibration.is_decoding),
            partial(self._trial, limit=budget),
        )
        errors = {
            layer.name: {
                str(it.for_layer(layer)): variance ** (1 / calibration.metrics.power) for it, variance in each.items()
            }
            for weight, each in variances.items()
            for layer in weight.layers
        }
        return *chooser.choose(budget, options.prefer, not calibration.held_out, context), errors

    def _uniform(self, scheme: Scheme) -> Assignment:
        space = SchemeSpace(activations=["float", scheme.activations])
        chosen = {weight: scheme.nearest(each) for weight, each in self._offered(space, needs_data=False).items()}
        by_layer = {layer: it.for_layer(layer) for weight, it in chosen.items() for layer in weight.layers}
        return dict.fromkeys(self._layers, FLOAT) | by_layer

    def _offered(self, space: SchemeSpace, needs_data: bool) -> dict[Weight, list[Scheme]]:
        target, opset, findings, offered = self._target, self._opset, self._findings, {}
        unfit = f"no scheme that is allowed fits it, for the target {target.name} at opset {opset}"
        for weight in weights_of(layer for layer in self._layers if space.schemes(layer, target, opset)):
            has_ranges = all(map(findings.has_ranges, weight.layers))
            if needs_data and not any(findings.seen(input_port(layer)) for layer in weight.layers):
                self._reasons |= dict.fromkeys(weight.layers, _UNREACHED)
            elif schemes := [it for it in space.shared(weight, target, opset) if has_ranges or not it.is_static]:
                offered[weight] = schemes
        if not offered and len(self._reasons) == len(self._layers):
            raise OptionError("on the calibration data, every layer's input is empty, infinite or NaN")
        if not offered:
            raise OptionError(
                f"the flags leave no scheme that fits a layer, for the target {target.name} at opset {opset}"
            )
        fitted = {layer for weight in offered for layer in weight.layers}
        self._reasons = {layer: unfit for layer in self._layers if layer not in fitted} | self._reasons
        return offered

    def _planned(self, plan: Plan) -> Assignment:
        assignment, target, opset = (
            {layer: plan.layers[layer.name] for layer in self._layers},
            self._target,
            self._opset,
        )
        for layer, scheme in assignment.items():
            if scheme != FLOAT and (not fits(layer, scheme, target) or opset_for(layer, scheme, target) > opset):
                known = ", ".join(map(str, [FLOAT, *SchemeSpace().schemes(layer, target, opset)]))
                raise OptionError(f"the plan's layer {layer.name!r} cannot be {scheme}; it can be {known}")
            if scheme.is_static and not self._findings.has_ranges(layer):
                raise OptionError(f"the plan's layer {layer.name!r} got no finite data during calibration")
        return assignment

    def _trial(self, assignment: Assignment, limit: float = math.inf) -> Trial:
        self._writer.write(candidate := copy(self._model), assignment)
        return trial_of(candidate, self._context, self._options.claim, limit)


def _highest_opset(model: ir.Model, is_kept: bool) -> int:
    for opset in () if is_kept else _OPSETS:
        try:
            return at_opset(model, opset).opset_imports[""]
        except OptionError:  # some op has no conversion
            continue
    return model.opset_imports[""]
