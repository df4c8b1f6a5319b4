"""`prune`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from onnxkit.api.calibrated import Calibrated
from onnxkit.api.options import Options
from onnxkit.compress.options import CompressionOptions
from onnxkit.compress.prune import Prune
from onnxkit.compress.prune.plan import Plan
from onnxkit.data.reader import Data, DataSources
from onnxkit.errors import OptionError
from onnxkit.graph.select import NameList
from onnxkit.io.load import PathLike
from onnxkit.passes import Pass
from onnxkit.pipeline import Result


def prune(
    model: Any,
    output: PathLike | None = None,
    *,
    calibration: DataSources | None = None,
    max_error: float | None = None,
    flops: float | None = None,
    exclude: NameList = (),
    plan: PathLike | Mapping[str, Any] | None = None,
    save_plan: PathLike | None = None,
    **options: Any,
) -> Result:
    """The model without as many heads, neurons and channels as `max_error` allows, by `metric`.

    `flops` asks for that share of the FLOPs instead, and a `plan` names the units. Neither has a budget unless one is
    given. The other arguments are those of `quantize`, but `calibration` must be given.
    """
    calibration = list(calibration) if isinstance(calibration, Iterator) else calibration
    require_data(calibration)
    if flops is not None and not 0 < flops <= 1:
        raise OptionError(f"flops is the share to keep, above 0 and at most 1, and not {flops}")
    if flops is not None and plan is not None:
        raise OptionError("a plan fixes what is removed, so it cannot go with flops")

    def steps(brief: CompressionOptions, settings: Options, stored: Any) -> list[Pass]:
        return [Prune(brief, flops if plan is None else Plan.of(stored))]

    job = Calibrated(steps, plan_in, calibration, max_error, flops is None and plan is None, exclude, plan, save_plan)
    return job.run(model, output, options)


def require_data(calibration: DataSources | None) -> None:
    if not Data.of(calibration):
        raise OptionError("pruning needs real data as --calibration: made-up data would remove the wrong things")


def plan_in(report: Mapping[str, Any]) -> Any:
    return report.get("pruning", {}).get("plan")
