"""Decides what must stay float32, and halves the rest."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, schemas, walk
from onnxkit.graph.names import rename_shadows
from onnxkit.io.load import load
from onnxkit.passes.half.apply import apply
from onnxkit.passes.half.magnitudes import hugely_masked, protect_magnitudes
from onnxkit.passes.half.masks import narrowing
from onnxkit.passes.half.plan import Plan
from onnxkit.passes.half.ranges import Ranges, measure, protect_ranges
from onnxkit.passes.half.request import Request
from onnxkit.passes.half.roles import protect_indices, protect_phases, protect_statistics
from onnxkit.passes.half.search import MOST_TRIALS, Search
from onnxkit.passes.half.selection import Selection
from onnxkit.passes.half.units import Units
from onnxkit.rewrite import RuleSet, Settings
from onnxkit.rewrite.driver import rewrite
from onnxkit.rules.cleanup import merging
from onnxkit.runtime.session import RunError
from onnxkit.terminal import progress
from onnxkit.verify.difference import Difference, Tolerance
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedSpec
from onnxkit.verify.half import half_differences
from onnxkit.verify.reference import Comparison

_FIRST_BFLOAT16_OPSET = 13


@dataclass
class Conversion:
    """What a conversion did."""

    dtype: str
    converted: int = 0
    """How many nodes became half."""
    kept: dict[str, list[str]] = field(default_factory=dict)
    """The nodes, inputs and outputs that stayed float32, by the reason."""
    ranges: str = "none"
    """Where the ranges came from: `user` feeds, `generated` ones, or `none`."""
    error: float | None = None
    """The relative L2 error that the search for `max_error` reached."""
    trials: list[tuple[int, float]] = field(default_factory=list)
    """The least error that the search saw for each number of further nodes."""
    warnings: list[str] = field(default_factory=list)
    changed: bool = False


class Converter:
    def __init__(
        self,
        model: ir.Model,
        request: Request,
        selection: Selection,
        settings: Settings,
        feeds: Sequence[FeedSpec] = (),
        provider: str | None = None,
    ) -> None:
        self._model, self._request, self._selection = model, request, selection
        self._settings, self._feeds, self._provider = settings, feeds, provider
        self._outcome = Conversion(request.half.name)
        opset = model.opset_imports.get("", _FIRST_BFLOAT16_OPSET)
        if request.half.dtype == ir.DataType.BFLOAT16 and opset < _FIRST_BFLOAT16_OPSET:
            raise OptionError(f"bfloat16 needs opset {_FIRST_BFLOAT16_OPSET}, and convolutions 22; use --opset 22")
        if opset < schemas.OLDEST_OPSET:
            raise OptionError(f"half precision needs opset {schemas.OLDEST_OPSET} or later; use --opset")

    def run(self) -> Conversion:
        if "" not in self._model.opset_imports:  # nothing in it could cast
            return self._outcome
        plan = self._first_plan()
        if nodes := hugely_masked(plan):
            rules = RuleSet([narrowing(nodes), merging.merge_constants, merging.merge_nodes])
            rewrite(self._model, replace(self._settings, rules=rules))
            plan = self._first_plan()
        asked_for = set(plan.kept)
        ranges = self._ranges(plan)
        protect_statistics(plan)
        protect_magnitudes(plan, ranges.peaks)
        protect_indices(plan)
        protect_phases(plan)
        protect_ranges(plan, ranges)
        plan.close_gaps()
        if self._request.max_error is not None:
            self._limit_error(plan, self._request.max_error)
        plan.place_casts()
        self._describe(plan, asked_for)
        apply(plan)
        return self._outcome

    def _first_plan(self) -> Plan:
        """It keeps what cannot be half, and what the user wants kept."""
        rename_shadows(self._model.graph)  # ranges go by name
        constants.lift_constant_nodes(self._model.graph)
        plan = Plan(units := Units(self._model, self._request.half, self._settings.target))
        self._selection.keep(plan)
        if self._request.keep_io_types:
            plan.keep([*units.inputs.values(), *units.outputs.values()], "")
        return plan

    def _ranges(self, plan: Plan) -> Ranges:
        if not any(plan.is_half(unit) for unit in plan.units):
            return Ranges()
        try:
            ranges = measure(self._model, plan.units, self._feeds, self._provider, self._settings.distinct_dims)
        except RunError as error:
            self._outcome.warnings.append(f"no ranges were measured, because the model does not run: {error}")
            return Ranges()
        has_data = any(not isinstance(given, tuple) for spec in self._feeds for given in spec.values())
        self._outcome.ranges = "user" if has_data else "generated"
        return ranges

    def _limit_error(self, plan: Plan, limit: float) -> None:
        units, tolerance = plan.units, Tolerance(half=self._request.half.name)
        comparison = Comparison(
            Executable(self._model), self._feeds, tolerance, self._provider, self._settings.distinct_dims
        )
        if comparison.obstacle is not None:
            raise OptionError(f"--max-error cannot be met, because {comparison.obstacle}")
        floats = {value.name for value in units.outputs}

        def error_of(further: Collection[int]) -> float:
            trial = Plan(Units(model := load(self._model), units.half, self._settings.target))
            pairs = enumerate(zip(units, trial.units, strict=True))
            trial.keep((copy for index, (unit, copy) in pairs if index in further or unit in plan.kept), "")
            trial.place_casts()
            apply(trial)
            bar.update()
            return _error(half_differences(comparison, Executable(model), units.half.dtype), floats)

        nodes = [index for index, unit in enumerate(units) if unit.node is not None and plan.is_half(unit)]
        search, further = Search(nodes, error_of, limit), set[int]()
        with progress("searching", MOST_TRIALS, "trial") as bar:
            if search.error(further) > limit:
                if (floor := search.error(nodes)) > limit:
                    advice = "" if self._request.keep_io_types else "; use --keep-io-types"
                    raise OptionError(
                        f"--max-error {limit:g} cannot be met: with every node in float32 it is {floor:.2g}{advice}"
                    )
                further = search.fewest()
        plan.keep((units.all[index] for index in sorted(further)), "--max-error")
        self._outcome.error = search.error(further)
        for count, error in sorted((len(kept), error) for kept, error in search.errors.items()):
            if error < (self._outcome.trials[-1][1] if self._outcome.trials else math.inf):
                self._outcome.trials.append((count, error))

    def _describe(self, plan: Plan, asked_for: Collection[object]) -> None:
        units, outcome = plan.units, self._outcome
        ports = {unit: f"input {value.name!r}" for value, unit in units.inputs.items()}
        ports.update({unit: f"output {value.name!r}" for value, unit in units.outputs.items()})
        kept: dict[str, dict[str, None]] = {}
        for unit in units:
            if reason := plan.kept.get(unit):
                kept.setdefault(reason, {})[ports[unit] if unit.node is None else walk.describe(unit.node)] = None
            if unit in ports and unit in plan.kept and unit not in asked_for:
                outcome.warnings.append(f"{ports[unit]} stays float32: {reason}")
        outcome.kept = {reason: list(names) for reason, names in kept.items()}
        outcome.converted = len({unit.node for unit in units if unit.node is not None and plan.is_half(unit)})
        outcome.changed = any(plan.is_half(unit) for unit in units)


def _error(differences: Mapping[str, Difference], floats: Collection[str | None]) -> float:
    """Indices count only where they are all that the model returns, since one near tie would make them differ."""
    judged = [it for name, it in differences.items() if name in floats or not floats]
    return max((math.inf if it.mismatch else it.relative_l2 for it in judged), default=0.0)
