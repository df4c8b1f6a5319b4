"""`prune`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Unpack

from onnxkit.api.calibrated import Calibrated
from onnxkit.api.options import Options
from onnxkit.compress.options import CompressionOptions
from onnxkit.compress.prune import Prune
from onnxkit.compress.prune.plan import PruningPlan
from onnxkit.errors import OptionError
from onnxkit.io.load import PathLike
from onnxkit.options.keywords import PruneKeywords
from onnxkit.passes import Pass
from onnxkit.pipeline import Result


def prune(model: Any, output: PathLike | None = None, **options: Unpack[PruneKeywords]) -> Result:
    """The model without as many heads, neurons and channels as `max_error` allows, by `metric`.

    `flops` asks for that share of the FLOPs instead, and a `plan` names the units. Neither has a budget unless one is
    given. The other arguments are those of `quantize`, but `calibration` must be given.
    """
    given = Options.of("prune", options)
    require_data(given)
    for own in given.of_all_files:
        if own.flops is not None and not 0 < own.flops <= 1:
            raise OptionError(f"flops is the share to keep, above 0 and at most 1, and not {own.flops}")
    return Calibrated(_steps, plan_in, _needs_budget).run(model, output, given)


def _steps(compression: CompressionOptions, options: Options, stored: Any) -> list[Pass]:
    return [Prune(compression, options.flops if options.plan is None else PruningPlan.of(stored))]


def _needs_budget(options: Options) -> bool:
    return options.flops is None and options.plan is None


def require_data(options: Options) -> None:
    if not options.calibration_data:
        raise OptionError("pruning needs real data as --calibration: made-up data would remove the wrong things")


def plan_in(report: Mapping[str, Any]) -> Any:
    return report.get("pruning", {}).get("plan")
