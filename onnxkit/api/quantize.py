"""`quantize`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

from onnxkit.api import prune as pruning
from onnxkit.api.calibrated import Calibrated
from onnxkit.api.options import Options
from onnxkit.compress.options import CompressionOptions
from onnxkit.compress.prune import Prune
from onnxkit.compress.prune import plan as pruning_plans
from onnxkit.compress.quantize import Quantize
from onnxkit.compress.quantize.costs import SIZE_WEIGHTS
from onnxkit.compress.quantize.npu import QuantizeFully
from onnxkit.compress.quantize.plan import QuantizationPlan
from onnxkit.compress.quantize.schemes import FLOAT, SchemeSpace, scheme_named
from onnxkit.errors import OptionError
from onnxkit.io.load import PathLike
from onnxkit.options.keywords import QuantizeKeywords
from onnxkit.passes import Pass
from onnxkit.pipeline import Result

_PRUNING_SHARE = 0.9
"""Of the budget. Rounding to 8 bits adds little to a larger error."""


def quantize(model: Any, output: PathLike | None = None, **options: Unpack[QuantizeKeywords]) -> Result:
    """The cheapest mix of quantised layers whose outputs stay within `max_error` of the model's, by `metric`.

    `model`, `output` and the further options are those of `slim`, whose rules run before and after. With `fp16` or
    `bf16`, the budget holds for both together. `calibration` is files, folders of them, or feeds. A `plan` or a
    `scheme` replaces the search, and has no budget unless one is given. Raises VerificationError if it cannot be met.
    With `prune`, most of the budget is first spent as the function of that name spends it.
    """
    given = Options.of("quantize", options)
    prefer, prune, plan = given.prefer, given.prune, given.plan
    if prefer not in SIZE_WEIGHTS:
        raise OptionError(f"prefer is size or speed, not {prefer!r}")
    is_fixed = plan is not None or given.scheme is not None
    space = SchemeSpace.of(given.weights, given.block_sizes, given.activations)
    uniform = None if given.scheme is None else scheme_named(given.scheme)
    if uniform == FLOAT:
        raise OptionError("the scheme float leaves nothing to quantise")

    def steps(brief: CompressionOptions, settings: Options, stored: Any) -> list[Pass]:
        is_planned = isinstance(stored, Mapping) and pruning_plans.KEY in stored
        if not (prune or is_planned):
            return quantizing(brief, settings, stored)
        pruning.require_data(given)
        first = Prune(
            replace(brief, share=_PRUNING_SHARE), None if plan is None else pruning_plans.PruningPlan.of(stored)
        )
        return [first, *quantizing(brief, settings, stored)]

    def quantizing(brief: CompressionOptions, settings: Options, stored: Any) -> list[Pass]:
        fixed, target = uniform if plan is None else QuantizationPlan.of(stored), settings.fitted_target()
        if "full_integer" in target.features:
            if settings.half_request():
                raise OptionError(f"the target {target.name} leaves nothing for --fp16 or --bf16 to convert")
            return [QuantizeFully(brief, space, fixed, settings.opset is not None)]
        if isinstance(fixed, QuantizationPlan) and fixed.tensors is not None:
            raise OptionError("the plan was made for --target npu")
        return [Quantize(target, brief, space, prefer, fixed, settings.opset is not None, settings.verify)]

    needs_budget = not is_fixed or (prune and plan is None)
    return Calibrated(steps, _plan_in, needs_budget).run(model, output, given)


def _plan_in(report: Mapping[str, Any]) -> Any:
    return report.get("quantization", {}).get("plan", {}) | (pruning.plan_in(report) or {})
