"""The pass: calibrate, equalise, measure, choose, confirm, write."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.errors import ModelError, OptionError, VerificationError, unknown_name
from onnxkit.graph.select import NameList, select
from onnxkit.io.copy import copy
from onnxkit.io.write import SingleFile
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.passes.opset import at_opset
from onnxkit.passes.quantize import costs, sensitivity
from onnxkit.passes.quantize.calibration import Calibration, Data, batch_size, part, read_calibration
from onnxkit.passes.quantize.candidates import FEWEST_WEIGHTS, count_nested_layers, find_layers
from onnxkit.passes.quantize.equalization import equalize
from onnxkit.passes.quantize.lowering import Findings, Writer
from onnxkit.passes.quantize.observation import input_port, observe, output_port
from onnxkit.passes.quantize.schemes import FLOAT, Assignment, Scheme, SchemeSpace, fits, opset_for
from onnxkit.passes.quantize.summary import Row, Summary, Trial, count_quantized, finite
from onnxkit.runtime.session import Feed
from onnxkit.terminal import progress
from onnxkit.verify.claims import Approximate
from onnxkit.verify.difference import error_of
from onnxkit.verify.executable import Executable
from onnxkit.verify.feeds.maker import FeedMaker

_PROBE_OPSET, _BLOCKS_OPSET = 11, 21
_MOST_PROBE_WORK = 1e10
"""In multiply-adds. Sensitivity runs the model about twice for each layer."""
_MOST_RESERVED = 0.5
"""The share of the budget's square that a later lossy pass may hold back."""
_ROWS = 8


@dataclass(frozen=True)
class Quantize(Pass):
    target: str
    data: Data | None
    budget: float | None
    space: SchemeSpace = field(default_factory=SchemeSpace)
    prefer: str | None = None
    exclude: NameList = ()
    planned: Mapping[str, Scheme] | None = None
    """Takes the place of the search."""
    keeps_opset: bool = False
    later: Pass | None = None
    """A lossy pass that will follow. Its error on the float model is set aside first."""
    name = "the quantisation"
    is_lossy = True

    def run(self, model: ir.Model, context: Context) -> Outcome:
        maker, runtime = FeedMaker(model, context.conditions.distinct_dims), context.conditions.runtime
        given = None if self.data is None else read_calibration(self.data, model, maker)
        names = _wanted(every := find_layers(model), self.exclude, self.planned)
        with Executable(model).opened(runtime, optimize=True) as session:
            calibration = Calibration.of(given, session, maker)
        context.measure_on(calibration.checked)
        if (obstacle := context.reference.obstacle) is not None:
            raise OptionError(obstacle)
        budget, layers = self._own_budget(model, context), [layer for layer in every if layer.name in names]
        observed = observe(at_opset(model, _PROBE_OPSET), layers, calibration.feeds, runtime)
        equalized = equalize(model, layers, observed)
        layers = [layer for layer in find_layers(model) if layer.name in names]
        chooser = _Chooser(
            self, model, context, calibration, layers, Findings(self.target, observed, equalized.smoothings)
        )
        trial, rows, errors = (
            chooser.search(budget) if self.planned is None else (chooser.planned(self.planned), [], {})
        )
        summary = Summary(trial, self.budget, len(every), calibration, equalized, model.opset_imports[""], rows, errors)
        chooser.writer.write(model, trial.assignment)
        return Outcome(True, self.claim, summary.section(), _warnings(model, calibration))

    @property
    def claim(self) -> Approximate:
        chooser = "the mildest mix" if self.planned is None else "the plan"
        return Approximate(self.budget, quantized_by=chooser, is_on_made_up_data=self.data is None)

    def _own_budget(self, model: ir.Model, context: Context) -> float:
        """Independent errors add as squares."""
        if self.later is None or self.budget is None or self.planned is not None:
            return self.budget or math.inf
        outcome = self.later.run(trial := copy(model), Context(context.conditions))
        assert isinstance(outcome.claim, Approximate)
        share = min(context.reference.error(Executable(trial), outcome.claim) / self.budget, 1) ** 2
        return self.budget * math.sqrt(1 - min(share, _MOST_RESERVED))


@dataclass
class _Chooser:
    options: Quantize
    model: ir.Model
    context: Context
    calibration: Calibration
    layers: list[Layer]
    findings: Findings

    def __post_init__(self) -> None:
        self.writer = Writer(self.findings)

    def search(self, budget: float) -> tuple[Trial, list[Row], sensitivity.Sensitivities]:
        opset, target, space = self._highest_opset(), self.findings.target, self.options.space
        offered = {layer: space.schemes(layer, target, opset) for layer in self.layers if self._was_seen(layer)}
        if not offered:
            raise OptionError("on the calibration data, every layer's input is empty, infinite or NaN")
        if not (schemes := {layer: found for layer, found in offered.items() if found}):
            raise OptionError(f"the flags leave no scheme that fits a layer, for the target {target} at opset {opset}")
        probed, runtime = at_opset(self.model, _PROBE_OPSET), self.context.conditions.runtime
        errors = sensitivity.measure(probed, schemes, self._probe_feed(), self.findings, runtime)
        is_cautious = not self.calibration.held_out
        feared = sensitivity.allowing_for_wider_inputs(errors) if is_cautious else errors
        frontier, tried = costs.frontier_of(feared, self.findings, self.options.prefer), dict[int, Trial]()

        def assignment(count: int) -> Assignment:
            chosen = {layer: scheme for group, scheme in frontier.choices(count).items() for layer in group}
            return dict.fromkeys(self.layers, FLOAT) | chosen

        def measure(count: int) -> float:
            tried[count] = self._trial(assignment(count))
            bar.update()
            return tried[count].error

        with progress("confirming", None, "model") as bar:
            best = frontier.climb(budget, measure, is_cautious)
        if not tried:
            raise VerificationError("no scheme that is allowed makes a layer cheaper and keeps the outputs' shapes")
        best = best or min(tried, key=lambda count: tried[count].error)
        # Evenly spaced counts, and those that were run. The sizes of the others are estimated from the chosen one's.
        rest, rows = tried[best].size - costs.weight_bytes(assignment(best), self.findings), []
        for count in sorted({*tried, *(math.ceil(len(frontier.steps) * (row + 1) / _ROWS) for row in range(_ROWS))}):
            each, trial, threshold = assignment(count), tried.get(count), frontier.steps[count - 1].threshold
            size, error = (
                (trial.size, finite(trial.error)) if trial else (rest + costs.weight_bytes(each, self.findings), None)
            )
            rows.append(Row(threshold, count_quantized(each), size, frontier.predicted[count], error, count == best))
        return tried[best], rows, errors

    def planned(self, schemes: Mapping[str, Scheme]) -> Trial:
        assignment = {layer: schemes[layer.name] for layer in self.layers}
        opset, target = self._highest_opset(), self.findings.target
        for layer, scheme in assignment.items():
            if scheme != FLOAT and (not fits(layer, scheme, target) or opset_for(layer, scheme, target) > opset):
                known = ", ".join(map(str, [FLOAT, *SchemeSpace().schemes(layer, target, opset)]))
                raise OptionError(f"the plan's layer {layer.name!r} cannot be {scheme}; it can be {known}")
            if scheme != FLOAT and not self._was_seen(layer):
                raise OptionError(f"the plan's layer {layer.name!r} got no finite data during calibration")
        return self._trial(assignment)

    def _trial(self, assignment: Assignment) -> Trial:
        self.writer.write(model := copy(self.model), assignment)
        runs = self.context.reference.measure(self.context.finished(model), self.options.claim)
        return Trial(assignment, SingleFile(model).size, model.opset_imports[""], [*map(error_of, runs)])

    def _was_seen(self, layer: Layer) -> bool:
        ports = {"embedding": [], "matmul": [input_port(layer)], "conv": [input_port(layer), output_port(layer)]}
        return all(self.findings.observed[port].is_usable for port in ports[layer.kind])

    def _highest_opset(self) -> int:
        """An opset that the user names is kept."""
        if not self.options.keeps_opset:
            for opset in (_BLOCKS_OPSET, 13):
                try:
                    return at_opset(self.model, opset).opset_imports[""]
                except OptionError:  # some op has no conversion
                    continue
        return self.model.opset_imports[""]

    def _probe_feed(self) -> Feed:
        """The largest calibration feed, or as many of its samples as are cheap to run."""
        sizes = [sum(map(np.size, feed.values())) for feed in self.calibration.feeds]
        feed = self.calibration.feeds[sizes.index(max(sizes))]
        if not self.calibration.is_batched or not (count := batch_size(feed)):
            return feed
        typical_work = sum(costs.time_of(layer, FLOAT, self.findings) for layer in self.layers)
        work = typical_work * max(sizes) * len(sizes) / sum(sizes)
        return part(feed, 0, max(1, int(count * _MOST_PROBE_WORK / max(work, 1))))


def _wanted(layers: Sequence[Layer], exclude: NameList, planned: Mapping[str, Scheme] | None) -> set[str]:
    """The names of the layers to work on. A plan leaves alone those that it does not name."""
    if not layers:
        raise ModelError(
            "there is nothing to quantise: the main graph has no MatMul, Gemm, Conv or embedding table "
            f"with {FEWEST_WEIGHTS} or more constant, finite float32 weights"
        )
    known = {layer.name: layer for layer in layers}
    for name in (name for name in planned or () if name not in known):
        raise unknown_name("layer", name, known)
    labels = {it.name: (it.name, it.op, it.weight.name or "", it.result.name or "") for it in layers}
    excluded = set(select("layer", exclude, dict.fromkeys(label for each in labels.values() for label in each)))
    if not (wanted := {name for name in (known if planned is None else planned) if excluded.isdisjoint(labels[name])}):
        raise OptionError("every layer is left out, so there is nothing to quantise")
    return wanted


def _warnings(model: ir.Model, calibration: Calibration) -> list[str]:
    warnings = []
    if calibration.is_generated:
        warnings.append("calibrated on generated feeds, so the error on real data may differ; pass --calibration")
    if nested := count_nested_layers(model):
        warnings.append(f"{nested} layers inside If, Loop or Scan stay in float")
    return warnings
