"""A session in onnx's reference evaluator."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxkit.engines.session import REFERENCE, Feed, Outputs, reporting_failure, too_slow
from onnxkit.io.load import load
from onnxkit.io.save import to_proto


class ReferenceSession:
    provider = REFERENCE

    def __init__(self, source: Path | onnx.ModelProto, deadline: float | None) -> None:
        from onnx.reference import ReferenceEvaluator

        self._deadline, self._end = deadline, math.inf
        is_late = self._is_late

        class Evaluator(ReferenceEvaluator):
            """Each body gets an evaluator of the same class, so every iteration of a Loop comes by here."""

            def run(self, *arguments: Any, **named: Any) -> Any:
                if is_late():
                    raise too_slow(deadline)
                return super().run(*arguments, **named)

        proto = to_proto(load(source)) if isinstance(source, Path) else source
        with reporting_failure():
            self._evaluator: Any = Evaluator(proto)

    def _is_late(self) -> bool:
        return time.monotonic() > self._end

    def close(self) -> None:
        self._evaluator = None

    def run(self, feed: Feed) -> Outputs:
        self._end = time.monotonic() + (self._deadline or math.inf)
        with reporting_failure(), np.errstate(all="ignore"):
            results = self._evaluator.run(None, dict(feed))
        return dict(zip(self._evaluator.output_names, results, strict=True))
