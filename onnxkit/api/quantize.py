"""`quantize`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

from onnxkit.api import prune as pruning
from onnxkit.api.calibrated import Calibrated
from onnxkit.api.options import Options
from onnxkit.api.variants import on_names, quantize_variants
from onnxkit.compress.options import CompressionOptions
from onnxkit.compress.prune import Prune
from onnxkit.compress.prune import plan as pruning_plans
from onnxkit.compress.quantize import Quantize
from onnxkit.compress.quantize.costs import SIZE_WEIGHTS
from onnxkit.compress.quantize.npu import QuantizeFully
from onnxkit.compress.quantize.plan import QuantizationPlan
from onnxkit.compress.quantize.schemes import FLOAT, Scheme, SchemeSpace, scheme_named, takes_activations
from onnxkit.errors import OptionError
from onnxkit.io.load import PathLike
from onnxkit.options.keywords import QuantizeKeywords
from onnxkit.passes import Pass
from onnxkit.pipeline import Result
from onnxkit.targets.engines import WASM, WEB
from onnxkit.targets.target import FULL_INTEGER

_PRUNING_SHARE = 0.9
"""Of the budget. Rounding to 8 bits adds little to a larger error."""


def quantize(model: Any, output: PathLike | None = None, **options: Unpack[QuantizeKeywords]) -> Result:
    """The cheapest mix of quantised layers whose outputs stay within `max_error` of the model's, by `metric`.

    `model`, `output` and the further options are those of `slim`, whose rules run before and after. With `fp16` or
    `bf16`, the budget holds for both together. `calibration` is files, folders of them, or feeds. A `plan` or a
    `scheme` replaces the search, and has no budget unless one is given. Raises VerificationError if it cannot be met.
    With `prune`, most of the budget is first spent as the function of that name spends it.
    With `variants`, those that meet the budget are written even if another raises.
    """
    given = Options.of("quantize", options)
    for own in given.of_all_files:
        _require_valid(own)
    quantizer = Calibrated(_steps, _plan_in, _needs_budget, _retargeted)
    if given.variants:
        return quantize_variants(quantizer, model, output, given)
    result = quantizer.run(model, output, given)
    return replace(result, report=replace(result.report, warnings=[*result.report.warnings, *on_names(model, given)]))


def _require_valid(options: Options) -> None:
    if options.prefer not in SIZE_WEIGHTS:
        raise OptionError(f"prefer is size or speed, not {options.prefer!r}")
    _search_space(options)
    if options.scheme is not None and scheme_named(options.scheme) == FLOAT:
        raise OptionError("the scheme float leaves nothing to quantise")


def _search_space(options: Options) -> SchemeSpace:
    return SchemeSpace.of(options.weights, options.block_sizes, options.activations)


def _needs_budget(options: Options) -> bool:
    return options.plan is None and (options.scheme is None or options.prune)


def _retargeted(options: Options, stored: Any) -> tuple[Options, list[str]]:
    """Under the target `web`, activations that the user names may be for the wasm build alone."""
    if options.target != WEB.name or options.engine is not None:
        return options, []
    if options.plan is not None:
        named = list(QuantizationPlan.of(stored).layers.values()) if stored else []
    elif options.scheme is not None:
        named = [scheme_named(options.scheme)]
    else:
        kinds = _search_space(options).activations if options.activations is not None else ()
        named = [Scheme(8, 32 if kind == "dynamic-row" else None, kind) for kind in kinds]
    lacking = sorted({scheme.activations for scheme in named if not takes_activations(WEB, scheme)})
    if not lacking:
        return options, []
    warning = (
        f"WebGPU leaves the ops of {', '.join(lacking)} activations to the CPU, so the result is made for the "
        f"wasm build alone; --target {WASM.name} asks for that"
    )
    return replace(options, target=WASM.name), [warning]


def _steps(compression: CompressionOptions, options: Options, stored: Any) -> list[Pass]:
    plan_prunes = isinstance(stored, Mapping) and pruning_plans.KEY in stored
    if not (options.prune or plan_prunes):
        return [_quantizer(compression, options, stored)]
    pruning.require_data(options)
    removals = None if options.plan is None else pruning_plans.PruningPlan.of(stored)
    return [Prune(replace(compression, share=_PRUNING_SHARE), removals), _quantizer(compression, options, stored)]


def _quantizer(compression: CompressionOptions, options: Options, stored: Any) -> Pass:
    fixed: QuantizationPlan | Scheme | None = None
    if options.plan is not None:
        fixed = QuantizationPlan.of(stored)
    elif options.scheme is not None:
        fixed = scheme_named(options.scheme)
    target, space = options.fitted_target(), _search_space(options)
    is_opset_given = options.opset is not None
    if FULL_INTEGER in target.features:
        if options.half_request():
            raise OptionError(f"the target {target.name} leaves nothing for --fp16 or --bf16 to convert")
        return QuantizeFully(target, compression, space, fixed, is_opset_given)
    if isinstance(fixed, QuantizationPlan) and fixed.tensors is not None:
        raise OptionError("the plan was made for --target npu")
    return Quantize(target, compression, space, options.prefer, fixed, is_opset_given, options.verify)


def _plan_in(report: Mapping[str, Any]) -> Any:
    return report.get("quantization", {}).get("plan", {}) | (pruning.plan_in(report) or {})
