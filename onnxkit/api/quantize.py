"""`quantize`."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxkit.api.options import Options
from onnxkit.errors import OptionError
from onnxkit.graph.select import NameList
from onnxkit.interop.source import as_source
from onnxkit.io.clashes import require_apart
from onnxkit.io.load import PathLike, path_of
from onnxkit.io.save import require_writable, write_text
from onnxkit.passes.half import Half
from onnxkit.passes.quantize import Quantize
from onnxkit.passes.quantize.calibration import Data, calibration_files
from onnxkit.passes.quantize.costs import SIZE_WEIGHTS
from onnxkit.passes.quantize.plan import read_plan
from onnxkit.passes.quantize.schemes import Choices, SchemeSpace
from onnxkit.pipeline import Result
from onnxkit.runtime.session import REFERENCE, has_onnxruntime

_DEFAULT_BUDGET = 0.05


def quantize(
    model: Any,
    output: PathLike | None = None,
    *,
    calibration: Data | None = None,
    max_error: float | None = None,
    prefer: str | None = None,
    weights: Choices | None = None,
    activations: Choices | None = None,
    block_sizes: Choices | None = None,
    exclude: NameList = (),
    plan: PathLike | Mapping[str, Any] | None = None,
    save_plan: PathLike | None = None,
    **options: Any,
) -> Result:
    """The cheapest mix of quantised layers whose outputs stay within `max_error` (relative L2) of the model's.

    `model`, `output` and the further options are those of `slim`, whose rules run before and after. With `fp16` or
    `bf16`, the budget holds for both together. `calibration` is an .npz file, a folder of them, or feeds. A `plan`
    replaces the search, and has no budget unless one is given. Raises VerificationError if the budget cannot be met.
    """
    if max_error is not None and not 0 < max_error < math.inf:
        raise OptionError(f"the error budget must be a number above 0, not {max_error}")
    if prefer not in SIZE_WEIGHTS:
        raise OptionError(f"prefer is size or speed, not {prefer!r}")
    if plan is not None and any(it is not None for it in (prefer, weights, activations, block_sizes)):
        raise OptionError("a plan fixes every scheme, so it cannot go with prefer, weights, activations or block sizes")
    budget = max_error or (_DEFAULT_BUDGET if plan is None else None)
    space, planned = SchemeSpace.of(weights, block_sizes, activations), None if plan is None else read_plan(plan)
    is_halved = options.get("fp16") or options.get("bf16")
    settings, source = Options.of({**options, "max_error": budget if is_halved else None}), as_source(model)
    if settings.provider == REFERENCE or not has_onnxruntime():
        raise OptionError("quantisation measures its error in onnxruntime, which comes with the cpu or gpu extra")
    if isinstance(calibration, Iterable) and not isinstance(calibration, (str, Mapping)):
        calibration = list(calibration)
    require_apart(
        [(path_of(source), output)], [*settings.files, path_of(plan), *calibration_files(calibration)], [save_plan]
    )
    if save_plan is not None:
        require_writable(Path(save_plan))

    request = settings.half_request()
    later = Half(replace(request, max_error=None), settings.settings()) if request else None
    step = Quantize(
        settings.target, calibration, budget, space, prefer, exclude, planned, settings.opset is not None, later
    )
    # Stored shapes make onnxruntime fuse residuals into norms, with a kernel that is slower than the two ops.
    result = settings.pipeline([step], shapes="drop").run(source, output)
    if save_plan is not None:
        write_text(Path(save_plan), json.dumps(result.report.to_dict()["quantization"]["plan"], indent=2) + "\n")
    return result
