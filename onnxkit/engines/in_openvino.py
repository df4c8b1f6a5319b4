"""A session on OpenVINO's CPU device, through its own package."""

from __future__ import annotations

import io
import math
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxkit.engines.session import OPENVINO, Feed, NodeTime, Outputs, Runtime, reporting_failure, too_slow
from onnxkit.io.load import load

_FULL_PRECISION = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    "KV_CACHE_PRECISION": "f32",
}
"""By default it computes in bfloat16 or int8 where the processor can."""
_POLL_MS = 100
"""Python handles signals only between its own instructions."""


class OpenvinoSession:
    provider = OPENVINO

    def __init__(
        self, source: Path | onnx.ModelProto, runtime: Runtime, as_deployed: bool, deadline: float | None
    ) -> None:
        import openvino
        from openvino.frontend import FrontEndManager

        settings: dict[str, Any] = {"PERF_COUNT": runtime.is_profiled} | ({} if as_deployed else _FULL_PRECISION)
        settings |= {"INFERENCE_NUM_THREADS": runtime.threads} if runtime.threads else {}
        # It merges the names of equal tensors, and keeps the order of the outputs.
        outputs = load(source).graph.outputs if isinstance(source, Path) else source.graph.output
        self._outputs, self._deadline = [value.name or "" for value in outputs], deadline
        self._is_direct = as_deployed and deadline is None
        self._times = defaultdict[tuple[str, str], list[float]](list) if runtime.is_profiled else None
        with reporting_failure():
            reader = FrontEndManager().load_by_framework("onnx")  # a draft's name does not end in .onnx
            model = reader.load(str(source) if isinstance(source, Path) else io.BytesIO(source.SerializeToString()))
            compiled = openvino.Core().compile_model(reader.convert(model), "CPU", settings)
            self._inputs = {name for port in compiled.inputs for name in port.get_names()}
            self._request: Any = compiled.create_infer_request()

    def close(self) -> None:
        self._request = None

    def run(self, feed: Feed) -> Outputs:
        taken = {name: data for name, data in feed.items() if name in self._inputs}
        with reporting_failure():
            if self._is_direct:
                self._request.infer(taken, share_inputs=True, share_outputs=True)
            else:
                self._run_stoppably(taken)
            results = [np.array(tensor.data) for tensor in self._request.output_tensors]
        if self._times is not None:
            for entry in self._request.profiling_info:
                self._times[entry.node_name, entry.node_type].append(1000 * entry.real_time.total_seconds())
        return dict(zip(self._outputs, results, strict=True))

    def _run_stoppably(self, feed: Feed) -> None:
        end = time.monotonic() + (self._deadline or math.inf)
        self._request.start_async(feed)
        while not self._request.wait_for(_POLL_MS):
            if time.monotonic() > end:
                self._request.cancel()
                raise too_slow(self._deadline)

    def node_times(self) -> list[NodeTime]:
        times = (NodeTime(name, op, float(np.median(each))) for (name, op), each in (self._times or {}).items())
        return [node for node in times if node.ms]
