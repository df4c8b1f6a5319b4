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
    flops, plan = given.flops, given.plan
    require_data(given)
    if flops is not None and not 0 < flops <= 1:
        raise OptionError(f"flops is the share to keep, above 0 and at most 1, and not {flops}")

    def steps(brief: CompressionOptions, settings: Options, stored: Any) -> list[Pass]:
        return [Prune(brief, flops if plan is None else PruningPlan.of(stored))]

    return Calibrated(steps, plan_in, needs_budget=flops is None and plan is None).run(model, output, given)


def require_data(options: Options) -> None:
    if not options.calibration_data:
        raise OptionError("pruning needs real data as --calibration: made-up data would remove the wrong things")


def plan_in(report: Mapping[str, Any]) -> Any:
    return report.get("pruning", {}).get("plan")
