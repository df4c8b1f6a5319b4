"""Decides what must stay float32, and halves the rest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkit.compress.half import selection
from onnxkit.compress.half.apply import apply
from onnxkit.compress.half.compressor import HalfCompressor
from onnxkit.compress.half.magnitudes import hugely_masked, protect_magnitudes
from onnxkit.compress.half.masks import narrowing
from onnxkit.compress.half.plan import HalfPlan
from onnxkit.compress.half.positions import protect_positions
from onnxkit.compress.half.ranges import TensorRanges, measure, protect_ranges
from onnxkit.compress.half.request import Request
from onnxkit.compress.half.roles import protect_indices, protect_phases, protect_statistics
from onnxkit.compress.half.summary import SEARCH_REASON, Conversion
from onnxkit.compress.half.units import Unit, Units
from onnxkit.compress.search.climb import Budget
from onnxkit.compress.search.search import search
from onnxkit.compress.search.trials import Trials
from onnxkit.data.feeds import holds_data
from onnxkit.engines.session import RunError
from onnxkit.errors import OptionError
from onnxkit.graph import constants, schemas
from onnxkit.graph.names import rename_shadows
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.rewrite import Settings
from onnxkit.rewrite.driver import rewrite
from onnxkit.rules.cleanup import merging
from onnxkit.verify.claims import Approximate, Exact

_FIRST_BFLOAT16_OPSET = 13


@dataclass(frozen=True)
class Half(Pass):
    request: Request
    settings: Settings
    name = "the conversion to half precision"
    is_lossy = True

    def resolve(self, model: ir.Model) -> None:
        """A second run must not look for names that the first one's rewrites have removed."""
        if not self.request.is_met_by(model):
            self.request.unstamp(model)
            selection.mark(model, self.request.keep_fp32)

    def run(self, model: ir.Model, context: Context) -> Outcome:
        conversion = self.convert(model, context)
        return Outcome(conversion.changed, self._claim(), conversion.section(), conversion.warnings, details=conversion)

    def convert(self, model: ir.Model, context: Context) -> Conversion:
        request = self.request
        conversion = Conversion(request.half.name)
        if Request.stamped_on(model) == request:
            return conversion
        self._require_opset(model)
        if "" in model.opset_imports:  # or nothing in it could cast
            plan = self._first_plan(model)
            if nodes := hugely_masked(plan):
                rules = [narrowing(nodes), merging.merge_constants, merging.merge_nodes]
                rewrite(model, replace(self.settings, rules=rules))
                plan = self._first_plan(model)
            asked_for = set(plan.kept)
            _protect(plan, _ranges(plan, context, conversion))
            if request.max_error is not None:
                self._limit_error(plan, context.reference.allowance(request.max_error), context, conversion)
            plan.place_casts()
            conversion.record(plan, asked_for)
            apply(plan)
        if conversion.changed or request.keep_fp32:
            request.stamp(model)
        return conversion

    def _claim(self) -> Approximate:
        request = self.request
        flags = "--max-error 0.01" if request.keep_io_types else "--max-error 0.01 or --keep-io-types"
        advice = f"{flags} keeps more in float32, and --rtol allows more error"
        return Approximate(
            request.max_error,
            request.half.dtype,
            advice=f"The conversion to {request.half.name} is at fault: {advice}.",
        )

    def _require_opset(self, model: ir.Model) -> None:
        opset = model.opset_imports.get("", _FIRST_BFLOAT16_OPSET)
        if self.request.half.dtype == ir.DataType.BFLOAT16 and opset < _FIRST_BFLOAT16_OPSET:
            raise OptionError(f"bfloat16 needs opset {_FIRST_BFLOAT16_OPSET}, and convolutions 22; use --opset 22")
        if opset < schemas.OLDEST_OPSET:
            raise OptionError(f"half precision needs opset {schemas.OLDEST_OPSET} or later; use --opset")

    def _first_plan(self, model: ir.Model) -> HalfPlan:
        """The plan that keeps only what cannot be half, and what the user wants kept."""
        rename_shadows(model.graph)  # ranges go by name
        constants.lift_constant_nodes(model.graph)
        units = Units(model, self.request.half, self.settings.target)
        plan = HalfPlan(units)
        selection.keep_marked(plan, self.request.keep_fp32)
        if self.request.keep_io_types:
            plan.keep([*units.inputs.values(), *units.outputs.values()], "")
        return plan

    def _limit_error(self, plan: HalfPlan, limit: float, context: Context, conversion: Conversion) -> None:
        """Keep further nodes in float32, until the error is within the limit."""
        if (obstacle := context.reference.obstacle) is not None:
            raise OptionError(f"--max-error cannot be met, because {obstacle}")
        units = plan.units
        candidates = [unit for unit in units if unit.node is not None and plan.is_half(unit)]

        def kept_under(choices: Mapping[range, bool]) -> list[Unit]:
            halved = {index for run, is_half in choices.items() if is_half for index in run}
            return [unit for index, unit in enumerate(candidates) if index not in halved]

        def convert(copied: ir.Model, choices: Mapping[range, bool]) -> None:
            kept = {*plan.kept, *kept_under(choices)}
            trial = HalfPlan(Units(copied, units.half, self.settings.target))
            trial.keep((twin for unit, twin in zip(units, trial.units, strict=True) if unit in kept), "")
            trial.place_casts()
            apply(trial)

        metrics = context.reference.conditions.metrics
        # Made-up feeds differ on purpose, so the spread of their errors says nothing about a margin.
        budget = Budget(limit, metrics.power, has_margin=False, counts_decisions=metrics.counts_decisions)
        trials = Trials.on(units.model, convert, context, self._claim())
        compressor = HalfCompressor(len(candidates), convert, trials, budget)
        choices = search(compressor, trials, budget).choices
        if choices is None and context.claim is None:
            floor = trials.run(compressor.mildest()).score.described(limit)
            advice = "" if self.request.keep_io_types else "; use --keep-io-types"
            raise OptionError(f"--max-error cannot be met: with every node in float32, {floor}{advice}")
        if choices is None:  # an earlier pass has spent the budget, and the verdict will say so
            choices = compressor.cheapest()
        score = trials.run(choices).score
        conversion.error, conversion.error_name = score.worst.value, score.worst.description
        conversion.record_trials(
            (compressor.kept(dict(tried)), trial.score.error) for tried, trial in trials.results.items()
        )
        plan.keep(kept_under(choices), SEARCH_REASON)


@dataclass(frozen=True)
class Restamp(Pass):
    """The stamp counts the nodes, which the rewrites after the conversion change."""

    request: Request
    name = "the stamp"

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if Request.stamped_on(model) == self.request:
            self.request.stamp(model)
        return Outcome(False, Exact())


def _protect(plan: HalfPlan, ranges: TensorRanges) -> None:
    protect_statistics(plan)
    protect_magnitudes(plan, ranges.peaks)
    protect_indices(plan)
    protect_phases(plan)
    protect_positions(plan, ranges.peaks)
    protect_ranges(plan, ranges)
    plan.close_gaps()


def _ranges(plan: HalfPlan, context: Context, conversion: Conversion) -> TensorRanges:
    if not any(plan.is_half(unit) for unit in plan.units):
        return TensorRanges()
    try:
        ranges = measure(plan.units, context.conditions)
    except RunError as error:
        conversion.warnings.append(f"no ranges were measured, because the model does not run: {error}")
        return TensorRanges()
    has_data = any(map(holds_data, context.conditions.feeds))
    conversion.ranges = "user" if has_data else "generated"
    return ranges
