"""The pass that quantises layers: calibrate, equalise, choose a scheme for each, write."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import weights_of
from onnxkit.compress.layers import require_known
from onnxkit.compress.options import CompressionOptions
from onnxkit.compress.quantize.candidates import FEWEST_WEIGHTS, find_layers
from onnxkit.compress.quantize.compressor import SchemeCompressor
from onnxkit.compress.quantize.layer_statistics import LayerStatistics, equalized, watching
from onnxkit.compress.quantize.leftovers import leftovers
from onnxkit.compress.quantize.offers import SchemeOffers, highest_useful_opset
from onnxkit.compress.quantize.plan import QuantizationPlan
from onnxkit.compress.quantize.rounding import Rounder
from onnxkit.compress.quantize.schemes import FLOAT, Assignment, Scheme, SchemeSpace, assignment_of
from onnxkit.compress.quantize.summary import QuantizationSummary
from onnxkit.compress.quantize.thresholds import ThresholdRow, errors_by_layer, only_row, threshold_rows
from onnxkit.compress.quantize.writer import SchemeWriter
from onnxkit.compress.search.search import search
from onnxkit.compress.search.trials import TrialResult, Trials, run_trial
from onnxkit.compress.statistics.calibration import Calibration, calibrate
from onnxkit.errors import ModelError, OptionError, VerificationError
from onnxkit.io.copy import copy
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.report import advice
from onnxkit.targets.target import Target
from onnxkit.verify.claims import Approximate, Exact

_NOTHING = f"there is nothing to quantise: no layer has {FEWEST_WEIGHTS} or more constant, finite float weights"


@dataclass(frozen=True)
class _ChosenSchemes:
    assignment: Assignment
    trial: TrialResult | None = None
    rows: Sequence[ThresholdRow] = ()
    errors: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """By layer and scheme, the error with all other layers in float."""


@dataclass(frozen=True)
class Quantize(Pass):
    target: Target
    options: CompressionOptions
    space: SchemeSpace = field(default_factory=SchemeSpace)
    prefer: str | None = None
    fixed: QuantizationPlan | Scheme | None = None
    """A plan or a scheme that takes the place of the search."""
    keeps_opset: bool = False
    verifies: bool = True
    name = "the quantisation"
    is_lossy = True

    def run(self, model: ir.Model, context: Context) -> Outcome:
        candidates = find_layers(model)
        if not candidates and self.options.is_alone:
            raise ModelError("; ".join([_NOTHING, *advice.on_stored_defaults(model)]))
        named = self.fixed.layers if isinstance(self.fixed, QuantizationPlan) else [layer.name for layer in candidates]
        require_known(named, candidates)
        excluded = self.options.excluded(candidates).intersection(named)
        wanted = set(named) - excluded
        if not wanted and self.options.is_alone:
            raise OptionError("every layer is left out, so there is nothing to quantise")
        if not wanted:
            return Outcome(False, Exact(), warnings=["every layer is left out" if candidates else _NOTHING])

        calibration, statistics = None, LayerStatistics()
        if self._needs_calibration:
            layers = _among(candidates, wanted)
            calibration = calibrate(self.options.sources, model, context, watching(layers), self.options.measured)
            statistics = equalized(model, layers, calibration)
            candidates = find_layers(model)

        old_opset = model.opset_imports[""]
        opset = old_opset if self.keeps_opset else highest_useful_opset(model)
        offers = SchemeOffers(_among(candidates, wanted), statistics, self.target, opset)
        writer = SchemeWriter(Rounder(statistics), self.target, context.conditions.runtime.threads)
        if self.fixed is None:
            assert calibration is not None
            chosen = self._searched(model, context, offers, writer, calibration)
        else:
            chosen = self._given(self.fixed, model, context, offers, writer)

        def why_float(layer: Layer) -> str | None:
            if layer.name in excluded:
                return "it is excluded"
            if chosen.assignment.get(layer, FLOAT) != FLOAT:
                return None
            by_choice = "the plan leaves it" if self.fixed else "it is not worth its share of the budget"
            return offers.obstacles.get(layer, by_choice)

        float_weights = leftovers(model, candidates, why_float)
        writer.write(model, chosen.assignment)
        schemes = {layer.name: scheme for layer, scheme in chosen.assignment.items()}
        is_lowered = self.follows_lowering and bool(self.target.limits)
        summary = QuantizationSummary(
            plan=QuantizationPlan(schemes, is_calibrated=calibration is not None, is_lowered=is_lowered),
            score=chosen.trial.score if chosen.trial else None,
            budget=self.options.budget,
            metrics=context.conditions.metrics,
            candidates=len(candidates),
            calibration=calibration,
            statistics=statistics,
            opsets=(old_opset, model.opset_imports[""]),
            leftovers=float_weights,
            rows=chosen.rows,
            weights_by_bits=_weights_by_bits(chosen.assignment),
            sensitivities=chosen.errors,
        )
        is_held_back = self.fixed is None and FLOAT in chosen.assignment.values()
        hints = self.options.hints(context) if is_held_back else []
        return Outcome(True, self.claim, summary.section(), calibration.warnings if calibration else (), hints=hints)

    @property
    def follows_lowering(self) -> bool:
        return not isinstance(self.fixed, QuantizationPlan) or self.fixed.is_lowered

    @property
    def claim(self) -> Approximate:
        """A scheme without data or a budget is the one result that is not run unless it is verified."""
        if not (self._needs_calibration or self.verifies or self.options.budget):
            return self.options.claim(None)
        if self.fixed is None:
            return self.options.claim("the mildest mix")
        return self.options.claim("the scheme" if isinstance(self.fixed, Scheme) else "the plan")

    @property
    def _needs_calibration(self) -> bool:
        if self.fixed is None or self.options.sources:
            return True
        if isinstance(self.fixed, Scheme):
            return self.fixed.is_static
        return self.fixed.is_calibrated or any(scheme.is_static for scheme in self.fixed.layers.values())

    def _searched(
        self, model: ir.Model, context: Context, offers: SchemeOffers, writer: SchemeWriter, calibration: Calibration
    ) -> _ChosenSchemes:
        """If nothing meets the budget, this gives what came nearest, for the verdict to refuse."""
        runtime = context.conditions.runtime
        compressor = SchemeCompressor(model, offers, self.space, self.prefer, writer, calibration, runtime)
        trials = Trials.on(model, compressor.apply, context, self.claim)
        result = search(compressor, trials, self.options.search_budget(model, context, calibration.can_be_fitted))
        if result.frontier is None or result.climb is None:
            assert result.choices is not None
            assignment, trial = assignment_of(offers.layers, result.choices), trials.run(result.choices)
            return _ChosenSchemes(assignment, trial, [only_row(assignment, trial)])
        if not result.climb.tried:
            reason = "no scheme that is allowed makes a layer cheaper and keeps the outputs' shapes"
            raise VerificationError("; ".join([reason, *self.options.hints(context)]))
        chosen = result.climb.best or result.climb.nearest
        return _ChosenSchemes(
            assignment_of(offers.layers, chosen.choices),
            trials.run(chosen.choices),
            threshold_rows(result.frontier, result.climb, trials, chosen, compressor.costs),
            errors_by_layer(compressor.sensitivities, calibration.metrics.power),
        )

    def _given(
        self,
        fixed: QuantizationPlan | Scheme,
        model: ir.Model,
        context: Context,
        offers: SchemeOffers,
        writer: SchemeWriter,
    ) -> _ChosenSchemes:
        assignment = offers.uniform(fixed) if isinstance(fixed, Scheme) else offers.planned(fixed)
        is_in_a_chain = context.generation is not None  # which is run once, when all its models are done
        if is_in_a_chain or not self.claim.chosen_by:
            return _ChosenSchemes(assignment)
        candidate = copy(model)
        writer.write(candidate, assignment)
        return _ChosenSchemes(assignment, run_trial(candidate, context, self.claim))


def _weights_by_bits(assignment: Assignment) -> Counter[int]:
    counts: Counter[int] = Counter()
    for weight in weights_of(assignment):
        counts[assignment[weight.lead].bits] += weight.lead.tensor.size
    return counts


def _among(layers: Sequence[Layer], names: Collection[str]) -> list[Layer]:
    return [layer for layer in layers if layer.name in names]
