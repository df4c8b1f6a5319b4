"""The pass: round the weights, start with 16 bits everywhere, and give 8 to as much as the budget allows."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.analysis.weights import weights_of
from onnxkit.compress.layers import named_layers, require_known
from onnxkit.compress.options import CompressionOptions, Trial, trial_of
from onnxkit.compress.quantize.findings import Findings
from onnxkit.compress.quantize.npu.network import FloatOp, Group, Network
from onnxkit.compress.quantize.npu.options import frontier_of, work_of
from onnxkit.compress.quantize.npu.ranges import Ranges, watches_for
from onnxkit.compress.quantize.npu.summary import with_tensors
from onnxkit.compress.quantize.npu.writer import Writer
from onnxkit.compress.quantize.plan import NARROW, NARROW_PERCENTILE, UNROUNDED, WIDE, Plan
from onnxkit.compress.quantize.rounding import Rounder
from onnxkit.compress.quantize.schemes import FLOAT, Scheme, SchemeSpace
from onnxkit.compress.quantize.summary import Summary
from onnxkit.compress.search.climb import Search, trials_for
from onnxkit.compress.search.frontier import Selection
from onnxkit.compress.statistics.calibration import Calibration
from onnxkit.compress.statistics.observation import observe_padded_too
from onnxkit.errors import ModelError, OptionError, unknown_name
from onnxkit.graph import walk
from onnxkit.io.copy import copy
from onnxkit.metrics.scoring import Score
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.passes.opset import convert_opset
from onnxkit.terminal import progress
from onnxkit.verify.claims import Approximate

_FIRST_OPSET, _FIRST_WIDE_OPSET = 13, 21
_NARROW = {Scheme(8, None, "static-minmax"): NARROW, Scheme(8, None, "static-percentile"): NARROW_PERCENTILE}
_ONLY = f"the target npu takes only {' and '.join(map(str, _NARROW))}"
_FURTHER_TRIALS = 2
"""Those of 16 bits everywhere, and of 8."""


@dataclass(frozen=True)
class QuantizeFully(Pass):
    brief: CompressionOptions
    space: SchemeSpace
    fixed: Plan | Scheme | None = None
    keeps_opset: bool = False
    name = "the quantisation"
    is_lossy = True

    def __post_init__(self) -> None:
        fixed = self.fixed
        named = fixed.layers.values() if isinstance(fixed, Plan) else [fixed or FLOAT]
        if not self.narrow or not {*named} <= {FLOAT, *_NARROW}:
            raise OptionError(_ONLY)

    @property
    def narrow(self) -> list[str]:
        """The 8-bit precisions that the flags allow."""
        space = (
            replace(self.space, activations=[self.fixed.activations]) if isinstance(self.fixed, Scheme) else self.space
        )
        return [it for scheme, it in _NARROW.items() if scheme in space]

    @property
    def claim(self) -> Approximate:
        chooser = "the plan" if isinstance(self.fixed, Plan) else "the scheme" if self.fixed else "the widest mix"
        return self.brief.claim(chooser)

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if "DequantizeLinear" in walk.op_counts(model):
            raise ModelError("the model is quantised already, and the target npu needs the float one")
        if (before := model.opset_imports.get("", 0)) < _FIRST_OPSET:
            if self.keeps_opset:
                raise OptionError(f"the target npu needs opset {_FIRST_OPSET}, and {_FIRST_WIDE_OPSET} for 16 bits")
            convert_opset(model, _FIRST_OPSET)
        planned = self.fixed.layers if isinstance(self.fixed, Plan) else {}
        require_known(planned, every := _layers(model))
        spared = self.brief.excluded(every) | {name for name, scheme in planned.items() if scheme == FLOAT}
        network = Network(model, {layer.result.name or "" for layer in every if layer.name in spared})
        if not network.steps:
            raise ModelError("there is nothing to quantise: no op that the target runs on integers computes in float32")
        calibration = Calibration.of(self.brief.sources, model, context)
        findings = Findings.of(model, _rounded_among(every, network), calibration, context.conditions.runtime)
        job = _Job(self, model, context, network, findings, calibration)
        precisions, trial = job.searched() if self.fixed is None else job.given(self.fixed)
        float_ops, integer = job.finish(precisions)
        scheme = next(scheme for scheme, it in _NARROW.items() if it in self.narrow)
        schemes = {layer.name: scheme if layer.result.name in integer else FLOAT for layer in every}
        plan = Plan(schemes, tensors={group.name: it for group, it in precisions.items()})
        facts = self.brief.budget, context.conditions.metrics, len(every), calibration, findings
        summary = Summary(plan, trial, *facts, (before, model.opset_imports[""]), ())
        return Outcome(True, self.claim, with_tensors(summary, float_ops), [*calibration.warnings, *_warnings(model)])


class _Job:
    def __init__(
        self,
        options: QuantizeFully,
        model: ir.Model,
        context: Context,
        network: Network,
        findings: Findings,
        calibration: Calibration,
    ) -> None:
        self._options, self._model, self._context, self._calibration = options, model, context, calibration
        # Equalising has changed the layers' weights, and the ranges between them.
        layers, self._rounder = _rounded_among(_layers(model), network), Rounder(findings)
        observed = observe_padded_too(model, watches_for(network), calibration.feeds, context.conditions.runtime)
        self._network, self._ranges = network, Ranges(network, observed)
        self._work = work_of(network, self._ranges, layers, findings)
        self._seen = [group for group in network.groups if self._ranges.is_seen(group)]
        self._layers = {it.result.name or "": (it, weight) for weight in weights_of(layers) for it in weight.layers}

    def given(self, fixed: Plan | Scheme) -> tuple[dict[Group, str], Trial]:
        named = (fixed.tensors or {}) if isinstance(fixed, Plan) else {}
        for name in named.keys() - (known := {group.name for group in self._network.groups}):
            raise unknown_name("tensor", name, known)
        if WIDE in named.values() and WIDE not in self._offered(self._seen[0]):
            raise OptionError(f"the plan has tensors of 16 bits, which need opset {_FIRST_WIDE_OPSET}")
        precisions = self._all({group: named.get(group.name, self._options.narrow[0]) for group in self._seen})
        return precisions, self._trial(precisions)

    def searched(self) -> tuple[dict[Group, str], Trial]:
        """If even the widest mix misses the budget, it gives that one, for the verdict to refuse."""
        budget, conditions = self._options.brief.allowance(self._model, self._context), self._context.conditions
        offered, trials = {group: self._offered(group) for group in self._seen}, list[Trial]()
        frontier = frontier_of(self._model, offered, self._ranges, self._work, self._calibration, conditions.runtime)

        def measure(mix: Selection[Group, str]) -> Score:
            trials.append(self._trial(self._all(mix.choices), budget if trials else math.inf))
            bar.update()
            return trials[-1].score

        count = trials_for(sum(self._work.values())) + _FURTHER_TRIALS
        search = Search(measure, budget, conditions.metrics.power, count, is_cautious=not self._calibration.held_out)
        with progress("confirming", None, "model") as bar:
            if search.start_from(frontier.start):
                search.rival([frontier.after(len(frontier.steps))])
                search.climb(frontier)
        best = search.best or frontier.start
        return self._all(best.choices), next(
            it for it, (mix, _) in zip(trials, search.tried, strict=True) if mix is best
        )

    def finish(self, precisions: Mapping[Group, str]) -> tuple[list[FloatOp], set[str]]:
        """The ops that stay in float, and the results of those that do not."""
        writer, float_ops = self._writer(precisions), [*self._network.float_ops]
        nodes = {value.name: node for node in walk.nodes(self._model.graph) for value in node.outputs}
        for step in (step for step in self._network.steps if not writer.is_integer(step)):
            groups = [group for group in self._network.groups_at(step) if precisions[group] == UNROUNDED]
            reason = "no calibration feed gives it finite data"
            if groups[0] in self._seen:
                reason = (
                    "the results that it joins need scales of their own" if groups[0].is_final else "the plan says so"
                )
            float_ops.append(FloatOp.at(nodes[step.site], reason))
        writer.write(self._model)
        return float_ops, {step.site for step in self._network.steps if writer.is_integer(step)}

    def _offered(self, group: Group) -> list[str]:
        has_wide = self._model.opset_imports[""] >= _FIRST_WIDE_OPSET
        narrow = self._options.narrow[: 1 if all(it.known for it in group.sources) else None]
        return [*[UNROUNDED] * group.is_final, *[WIDE] * has_wide, *narrow]

    def _all(self, precisions: Mapping[Group, str]) -> dict[Group, str]:
        return {group: precisions.get(group, UNROUNDED) for group in self._network.groups}

    def _writer(self, precisions: Mapping[Group, str]) -> Writer:
        return Writer(self._network, self._ranges, self._rounder, self._layers, precisions)

    def _trial(self, precisions: Mapping[Group, str], limit: float = math.inf) -> Trial:
        self._writer(precisions).write(candidate := copy(self._model))
        return trial_of(candidate, self._context, self._options.claim, limit)


def _layers(model: ir.Model) -> list[Layer]:
    return named_layers(model, lambda layer: layer.kind != "norm" and layer.dtype == ir.DataType.FLOAT)


def _rounded_among(layers: Collection[Layer], network: Network) -> list[Layer]:
    """Those whose weights are rounded with an eye on their input."""
    sites = {step.site for step in network.steps}
    return [layer for layer in layers if layer.kind in ("conv", "matmul") and layer.result.name in sites]


def _warnings(model: ir.Model) -> Sequence[str]:
    free = [it.name for it in walk.required_inputs(model) if it.shape is None or not it.shape.is_static()]
    return [f"the QNN provider needs fixed sizes, and {free[0]!r} has free ones; see --input-shape"] if free else []
