"""Turns options into the list of passes that a command runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from onnxkit.api.options import Options
from onnxkit.engines.session import OPENVINO, REFERENCE
from onnxkit.errors import OptionError
from onnxkit.passes import BundlePass, Pass
from onnxkit.passes.edit.interface import Interface
from onnxkit.passes.edit.notes import Strip
from onnxkit.passes.edit.plan import passes_for, stamped_passes_for
from onnxkit.passes.opset import ConvertOpset
from onnxkit.passes.repair import Repair
from onnxkit.passes.repair.types import Promotion
from onnxkit.passes.rewrite import Inline, InnerAnnotations, Rewrite
from onnxkit.pipeline import Pipeline
from onnxkit.rewrite import Settings
from onnxkit.rules import DEFAULT_RULES
from onnxkit.targets.releases import installed
from onnxkit.targets.target import Target


def slim_pipeline(
    options: Options, lossy: Sequence[Pass] = (), stores: InnerAnnotations = "types and shapes"
) -> Pipeline:
    """The passes of `slim`, with the lossy ones of another command before half precision."""
    settings = options.settings()
    half = options.half_request()
    edits, stamps = _edits_and_stamps(options)

    passes: list[Pass] = [_repair(options), *edits, _conversion(options, settings.target)]
    if half is not None:
        passes.append(Inline())  # each call of a function may need other types
    if options.shares_cache:
        from onnxkit.passes.genai.attention import ShareCache

        passes += [Rewrite(settings), ShareCache(settings)]
    if half is not None:
        from onnxkit.compress.half import Half, Restamp

        lossy = [*lossy, Half(half, settings)]
        stamps = [Restamp(half), *stamps]
    rewriting = _rewriting(options, settings)
    unlowered = Rewrite(replace(settings, target=replace(settings.target, limits=())))
    for step in lossy:
        passes += [rewriting(None) if step.follows_lowering else unlowered, step]
    if any(isinstance(edit, Strip) for edit in options.edits):
        stores = "nothing"
    passes += [rewriting(stores), *stamps]

    own_rules = [rule.name for rule in settings.rules if rule not in DEFAULT_RULES]
    pipeline = pipeline_of(options, passes)
    return replace(pipeline, conditions=replace(pipeline.conditions, own_rules=own_rules))


def edit_pipeline(options: Options) -> Pipeline:
    """The passes of `edit`, which leaves the opset alone unless the user names one."""
    target = replace(options.fitted_target(), preferred_opsets=())
    return pipeline_of(options, [*passes_for(options.all_edits()), _conversion(options, target)])


def pipeline_of(options: Options, passes: Sequence[Pass | BundlePass]) -> Pipeline:
    """These passes, verified and written as the options say."""
    return Pipeline(passes, options.conditions(), options.verify, options.strict, options.external_data)


def _repair(options: Options) -> Repair:
    if options.promote_types:
        return Repair(options.opset, Promotion.ALL)
    return Repair(options.opset, Promotion.FLOATS if options.fp32 else Promotion.NONE)


def _rewriting(options: Options, settings: Settings) -> Callable[[InnerAnnotations | None], Pass]:
    """Makes the passes that run the rules, and that also lower what a target or an engine lacks."""
    engine = options.chosen_engine
    if engine is None and not settings.target.limits:
        return partial(Rewrite, settings)
    from onnxkit.passes.legalize import Legalize
    from onnxkit.passes.legalize.adviser import Adviser

    kl_budget = options.budget if options.metrics.default == "kl" else None
    adviser = None if engine is None else Adviser(engine, options.verify, options.conditions().tolerance, kl_budget)
    return partial(Legalize, settings, adviser=adviser, keeps_opset=options.opset is not None)


def _edits_and_stamps(options: Options) -> tuple[Sequence[Pass], Sequence[Pass]]:
    """The passes that make the edits, and those that note them in the result so that a second run skips them."""
    if all(isinstance(edit, Interface) for edit in options.edits):
        return passes_for(options.all_edits()), []
    return stamped_passes_for(options.all_edits())


def _conversion(options: Options, target: Target) -> ConvertOpset:
    """A model that is too new is lowered where a release is named or assumed, or the target sets the opset."""
    wanted = options.opset or next(iter(target.preferred_opsets), 0)
    uses_onnxruntime = options.verify and options.provider not in (REFERENCE, OPENVINO)
    if uses_onnxruntime and installed().newest_opset < wanted <= target.release.newest_opset:
        raise OptionError(
            f"opset {wanted} cannot be verified in the installed onnxruntime {installed()}; "
            "upgrade it, or give a lower --opset or --no-verify"
        )
    is_deployed = bool(options.runtime_version or target.preferred_opsets) or not target.follows_installed
    return ConvertOpset(
        options.opset,
        target.preferred_opsets,
        target.release if is_deployed else None,
        is_release_assumed=not (options.runtime_version or target.follows_installed),
    )
