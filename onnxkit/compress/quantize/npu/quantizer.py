"""The pass for the target `npu`: round the weights, and give 8 bits to as many tensors as the budget allows."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkit.analysis.layers import Layer
from onnxkit.compress.layers import named_layers, require_known
from onnxkit.compress.options import CompressionOptions
from onnxkit.compress.quantize.layer_statistics import equalized, watching
from onnxkit.compress.quantize.npu import ops
from onnxkit.compress.quantize.npu.compressor import FIRST_WIDE_OPSET, PrecisionCompressor
from onnxkit.compress.quantize.npu.network import FloatOp, Network, ScaleGroup
from onnxkit.compress.quantize.npu.products import put_constants_second
from onnxkit.compress.quantize.npu.ranges import GroupRanges, watches_for
from onnxkit.compress.quantize.npu.summary import section_with_tensors
from onnxkit.compress.quantize.npu.writer import PairWriter
from onnxkit.compress.quantize.offers import UNREACHED
from onnxkit.compress.quantize.plan import NARROW, NARROW_PERCENTILE, UNROUNDED, WIDE, QuantizationPlan
from onnxkit.compress.quantize.rounding import Rounder
from onnxkit.compress.quantize.schemes import FLOAT, Scheme, SchemeSpace
from onnxkit.compress.quantize.summary import QuantizationSummary
from onnxkit.compress.search.search import search
from onnxkit.compress.search.trials import Trials
from onnxkit.compress.statistics.calibration import calibrate
from onnxkit.compress.statistics.observation import observe_padded_too
from onnxkit.errors import ModelError, OptionError, unknown_name
from onnxkit.graph import walk
from onnxkit.passes import Context, Outcome, Pass
from onnxkit.passes.opset import convert_opset
from onnxkit.targets.audit import illegal_nodes
from onnxkit.targets.target import ANY_VENDOR, Target
from onnxkit.verify.claims import Approximate

_FIRST_OPSET = 13
_PRECISION_OF = {Scheme(8, None, "static-minmax"): NARROW, Scheme(8, None, "static-percentile"): NARROW_PERCENTILE}


@dataclass(frozen=True)
class QuantizeFully(Pass):
    target: Target
    options: CompressionOptions
    space: SchemeSpace
    fixed: QuantizationPlan | Scheme | None = None
    """A plan or a scheme that takes the place of the search."""
    keeps_opset: bool = False
    name = "the quantisation"
    is_lossy = True

    def __post_init__(self) -> None:
        named = self.fixed.layers.values() if isinstance(self.fixed, QuantizationPlan) else [self.fixed or FLOAT]
        if not self._schemes or not set(named) <= {FLOAT, *_PRECISION_OF}:
            raise OptionError(f"the target npu takes only {' and '.join(map(str, _PRECISION_OF))}")

    @property
    def follows_lowering(self) -> bool:
        return not isinstance(self.fixed, QuantizationPlan) or self.fixed.is_lowered

    @property
    def claim(self) -> Approximate:
        if self.fixed is None:
            return self.options.claim("the widest mix")
        return self.options.claim("the scheme" if isinstance(self.fixed, Scheme) else "the plan")

    def run(self, model: ir.Model, context: Context) -> Outcome:
        old_opset = model.opset_imports.get("", 0)
        self._prepare(model)
        layers = _float_layers(model)
        compressor = self._calibrated(model, context, layers)
        calibration = compressor.calibration

        trials = Trials.on(model, compressor.apply, context, self.claim)
        choices: Mapping[ScaleGroup, str]
        if self.fixed is None:
            budget = self.options.search_budget(model, context, calibration.can_be_fitted)
            # If even the widest mix misses the budget, the verdict refuses that one.
            choices = search(compressor, trials, budget).choices or compressor.mildest()
        else:
            choices = self._given(compressor)
        score = trials.run(choices).score

        writer = compressor.writer(choices)
        float_ops = [*compressor.network.float_ops, *_unrounded_ops(model, writer, compressor.offered)]
        integer_sites = {step.site for step in compressor.network.steps if writer.is_integer(step)}
        writer.write(model)
        float_ops += self._refused_on_integers(model, float_ops)
        plan = QuantizationPlan(
            {layer.name: self._schemes[0] if layer.result_name in integer_sites else FLOAT for layer in layers},
            tensors={group.name: precision for group, precision in writer.precisions.items()},
            is_lowered=self.follows_lowering,
        )
        summary = QuantizationSummary(
            plan=plan,
            score=score,
            budget=self.options.budget,
            metrics=context.conditions.metrics,
            candidates=len(layers),
            calibration=calibration,
            statistics=compressor.rounder.statistics,
            opsets=(old_opset, model.opset_imports[""]),
        )
        hints = self.options.hints(context) if self.fixed is None and WIDE in writer.precisions.values() else []
        return Outcome(True, self.claim, section_with_tensors(summary, float_ops), calibration.warnings, hints=hints)

    @property
    def _schemes(self) -> list[Scheme]:
        """The 8-bit schemes that the flags allow."""
        space = self.space
        if isinstance(self.fixed, Scheme):
            space = replace(space, activations=[self.fixed.activations])
        return [scheme for scheme in _PRECISION_OF if scheme in space]

    def _refused_on_integers(self, model: ir.Model, known: Sequence[FloatOp]) -> list[FloatOp]:
        """The lowering that follows spells these in float ops, if it can."""
        illegal = illegal_nodes(model, self.target)
        found = (FloatOp.at(node, str(limit)) for node, limit in illegal.items() if node.op_type in ops.INTEGER_OPS)
        names = {node.name for node in known}
        return [node for node in found if node.name not in names]

    def _prepare(self, model: ir.Model) -> None:
        if "DequantizeLinear" in walk.op_counts(model):
            raise ModelError("the model is quantised already, and the target npu needs the float one")
        if model.opset_imports.get("", 0) < _FIRST_OPSET:
            if self.keeps_opset:
                raise OptionError(f"the target npu needs opset {_FIRST_OPSET}, and {FIRST_WIDE_OPSET} for 16 bits")
            convert_opset(model, _FIRST_OPSET)
        if ANY_VENDOR not in self.target.features:
            put_constants_second(model)

    def _calibrated(self, model: ir.Model, context: Context, layers: Sequence[Layer]) -> PrecisionCompressor:
        planned = self.fixed.layers if isinstance(self.fixed, QuantizationPlan) else {}
        require_known(planned, layers)
        spared = self.options.excluded(layers) | {name for name, scheme in planned.items() if scheme == FLOAT}
        network = Network(model, {layer.result_name for layer in layers if layer.name in spared})
        if not network.steps:
            raise ModelError("there is nothing to quantise: no op that the target runs on integers computes in float32")

        products, runtime = _products_among(layers, network), context.conditions.runtime
        calibration = calibrate(self.options.sources, model, context, watching(products))
        statistics = equalized(model, products, calibration)
        # Equalising has changed the layers' weights, and the ranges between them.
        products = _products_among(_float_layers(model), network)
        ranges = GroupRanges(network, observe_padded_too(model, watches_for(network), calibration.feeds, runtime))
        narrow = [_PRECISION_OF[scheme] for scheme in self._schemes]
        rounder = Rounder(statistics)
        return PrecisionCompressor(model, network, ranges, products, rounder, narrow, calibration, runtime, self.target)

    def _given(self, compressor: PrecisionCompressor) -> dict[ScaleGroup, str]:
        """The precisions that a plan names, and 8 bits for all other groups."""
        named = (self.fixed.tensors or {}) if isinstance(self.fixed, QuantizationPlan) else {}
        known = {group.name for group in compressor.network.groups}
        for name in named:
            if name not in known:
                raise unknown_name("tensor", name, known)
        if WIDE in named.values() and compressor.model.opset_imports[""] < FIRST_WIDE_OPSET:
            raise OptionError(f"the plan has tensors of 16 bits, which need opset {FIRST_WIDE_OPSET}")
        return {group: named.get(group.name, narrow) for group, narrow in compressor.cheapest().items()}


def _float_layers(model: ir.Model) -> list[Layer]:
    return named_layers(model, lambda layer: layer.kind not in ("norm", "stack") and layer.dtype == ir.DataType.FLOAT)


def _products_among(layers: Collection[Layer], network: Network) -> list[Layer]:
    """The layers whose weights are rounded with regard to their input."""
    sites = {step.site for step in network.steps}
    return [layer for layer in layers if layer.kind in ("conv", "matmul") and layer.result_name in sites]


def _unrounded_ops(model: ir.Model, writer: PairWriter, seen: Collection[ScaleGroup]) -> Iterator[FloatOp]:
    """The ops that could be integer ones, and stay in float because one of their tensors does."""
    nodes = {value.name: node for node in walk.nodes(model.graph) for value in node.outputs}
    for step in writer.network.steps:
        group = next((group for group in writer.network.groups_at(step) if writer.precisions[group] == UNROUNDED), None)
        if group is None:
            continue
        if group not in seen:
            reason = UNREACHED
        elif group.is_final:
            reason = "the results that it joins need scales of their own"
        else:
            reason = "the plan says so"
        yield FloatOp.at(nodes[step.site], reason)
