"""Decides what must stay float32, and halves the rest."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkit.compress.half import selection
from onnxkit.compress.half.apply import apply
from onnxkit.compress.half.magnitudes import hugely_masked, protect_magnitudes
from onnxkit.compress.half.masks import narrowing
from onnxkit.compress.half.plan import Plan
from onnxkit.compress.half.positions import protect_positions
from onnxkit.compress.half.ranges import Ranges, measure, protect_ranges
from onnxkit.compress.half.request import Request
from onnxkit.compress.half.roles import protect_indices, protect_phases, protect_statistics
from onnxkit.compress.half.search import MOST_TRIALS, Search
from onnxkit.compress.half.summary import Conversion
from onnxkit.compress.half.units import Units
from onnxkit.data.feeds import holds_data
from onnxkit.engines.session import RunError
from onnxkit.errors import OptionError
from onnxkit.graph import constants, schemas
from onnxkit.graph.names import rename_shadows
from onnxkit.io.copy import copy
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.rewrite import Settings
from onnxkit.rewrite.driver import rewrite
from onnxkit.rules.cleanup import merging
from onnxkit.terminal import progress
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
        return Outcome(conversion.changed, self._claim(), conversion.section(), conversion.warnings)

    def convert(self, model: ir.Model, context: Context) -> Conversion:
        request, conversion = self.request, Conversion(self.request.half.name)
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

    def _first_plan(self, model: ir.Model) -> Plan:
        """It keeps what cannot be half, and what the user wants kept."""
        rename_shadows(model.graph)  # ranges go by name
        constants.lift_constant_nodes(model.graph)
        plan = Plan(units := Units(model, self.request.half, self.settings.target))
        selection.keep_marked(plan, self.request.keep_fp32)
        if self.request.keep_io_types:
            plan.keep([*units.inputs.values(), *units.outputs.values()], "")
        return plan

    def _limit_error(self, plan: Plan, limit: float, context: Context, conversion: Conversion) -> None:
        if (obstacle := context.reference.obstacle) is not None:
            raise OptionError(f"--max-error cannot be met, because {obstacle}")
        units = plan.units

        def error_of(further: Collection[int]) -> float:
            trial = Plan(Units(model := copy(units.model), units.half, self.settings.target))
            pairs = enumerate(zip(units, trial.units, strict=True))
            trial.keep((twin for index, (unit, twin) in pairs if index in further or unit in plan.kept), "")
            trial.place_casts()
            apply(trial)
            bar.update()
            return context.error(model, self._claim())

        nodes = [index for index, unit in enumerate(units) if unit.node is not None and plan.is_half(unit)]
        search, further = Search(nodes, error_of, limit), set[int]()
        with progress("searching", MOST_TRIALS, "trial") as bar:
            if search.error(further) > limit and (floor := search.error(nodes)) <= limit:
                further = search.fewest()
            elif search.error(further) > limit and context.claim is None:  # or the earlier pass has spent it all
                advice = "" if self.request.keep_io_types else "; use --keep-io-types"
                raise OptionError(
                    f"--max-error {limit:g} cannot be met: with every node in float32 it is {floor:.2g}{advice}"
                )
        plan.keep((units.all[index] for index in sorted(further)), "--max-error")
        conversion.error = search.error(further)
        for count, error in sorted((len(kept), error) for kept, error in search.errors.items()):
            if error < (conversion.trials[-1][1] if conversion.trials else math.inf):
                conversion.trials.append((count, error))


@dataclass(frozen=True)
class Restamp(Pass):
    """The stamp counts the nodes, which the rewrites after the conversion change."""

    request: Request
    name = "the stamp"

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if Request.stamped_on(model) == self.request:
            self.request.stamp(model)
        return Outcome(False, Exact())


def _protect(plan: Plan, ranges: Ranges) -> None:
    protect_statistics(plan)
    protect_magnitudes(plan, ranges.peaks)
    protect_indices(plan)
    protect_phases(plan)
    protect_positions(plan, ranges.peaks)
    protect_ranges(plan, ranges)
    plan.close_gaps()


def _ranges(plan: Plan, context: Context, conversion: Conversion) -> Ranges:
    if not any(plan.is_half(unit) for unit in plan.units):
        return Ranges()
    try:
        ranges = measure(plan.units, context.conditions)
    except RunError as error:
        conversion.warnings.append(f"no ranges were measured, because the model does not run: {error}")
        return Ranges()
    has_data = any(map(holds_data, context.conditions.feeds))
    conversion.ranges = "user" if has_data else "generated"
    return ranges
