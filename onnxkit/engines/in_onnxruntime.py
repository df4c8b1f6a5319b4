"""A session in onnxruntime."""

from __future__ import annotations

import ctypes
import json
import tempfile
import threading
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxkit.engines.session import CPU, CUDA, Feed, NodeTime, Outputs, Runtime, reporting_failure, too_slow

_CONTAINERS = ("If", "Loop", "Scan")
"""Their time is that of the nodes inside them."""
_BEYOND_NUMPY = ("tensor(bfloat16", "tensor(float8")


def options_with(libraries: Sequence[str]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    with reporting_failure():
        for library in libraries:
            options.register_custom_ops_library(library)
    return options


class OnnxruntimeSession:
    def __init__(
        self,
        source: Path | onnx.ModelProto,
        provider: str,
        runtime: Runtime,
        optimize: bool,
        as_deployed: bool,
        deadline: float | None,
    ) -> None:
        import onnxruntime

        self._runtime, self._deadline, self._as_deployed = onnxruntime, deadline, as_deployed
        self._is_direct = as_deployed or (runtime.is_for_small_models and deadline is None)
        options = options_with(runtime.libraries)
        options.log_severity_level = 4
        options.intra_op_num_threads = 1 if runtime.is_for_small_models else runtime.threads or 0
        self._traces = tempfile.TemporaryDirectory(prefix="onnxkit-") if runtime.is_profiled else None
        if self._traces is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(Path(self._traces.name, "trace"))
        if runtime.takes_turns or not as_deployed:  # its idle threads would spin, on the cores that others need
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
            options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
            options.enable_mem_pattern = False
        if provider in (CUDA, "TensorrtExecutionProvider"):
            onnxruntime.preload_dlls()  # or it misses the libraries that pip installed, and falls back to the CPU
        providers = list(dict.fromkeys([provider, CPU]))
        # TF32 keeps 10 bits of each factor, which is an error above the tolerance.
        settings = [{"use_tf32": "0"} if name == CUDA and not as_deployed else {} for name in providers]
        with reporting_failure():
            model = source if isinstance(source, Path) else source.SerializeToString()
            self._session = onnxruntime.InferenceSession(model, options, providers, settings, enable_fallback=0)
        self._session.disable_fallback()  # older releases ignore that argument
        self.provider: str = self._session.get_providers()[0]
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self._output_names = [item.name for item in outputs]
        self._is_beyond_numpy = any(item.type.startswith(_BEYOND_NUMPY) for item in (*inputs, *outputs))

    def close(self) -> None:
        self._session = None
        if self._traces is not None:
            self._traces.cleanup()

    def node_times(self) -> list[NodeTime]:
        trace = Path(self._session.end_profiling()).read_text(encoding="utf-8", errors="replace")
        return _median_times(json.loads(trace, strict=False))

    def run(self, feed: Feed) -> Outputs:
        hears_signals = threading.current_thread() is threading.main_thread()
        if self._is_direct or not (hears_signals or self._deadline):
            return self._run(feed, None)
        # Python handles signals only between its own instructions, so this thread waits and another one runs.
        options = self._runtime.RunOptions()
        with ThreadPoolExecutor(1) as worker:
            try:
                return worker.submit(self._run, feed, options).result(self._deadline)
            except TimeoutError:
                raise too_slow(self._deadline) from None
            finally:
                options.terminate = True

    def _run(self, feed: Feed, options: Any) -> Outputs:
        session = self._session
        with reporting_failure():
            if self._is_beyond_numpy:
                values = session.run_with_ort_values(
                    None, {name: self._wrap(data) for name, data in feed.items()}, options
                )
                results = [_unwrap(value) for value in values]
            else:
                results = session.run(None, dict(feed), options)
                if not self._as_deployed:  # an output that lies in the session's arena keeps all of that alive
                    results = [result.copy() if isinstance(result, np.ndarray) else result for result in results]
        return dict(zip(self._output_names, results, strict=True))

    def _wrap(self, array: Any) -> Any:
        dtype = ir.DataType.from_numpy(array.dtype)
        return self._runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(
            np.array(array, order="C").view(f"u{array.itemsize}"), dtype.value
        )


def _unwrap(value: Any) -> Any:
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) if all(value.shape()) else b""
    return np.frombuffer(data, ir.DataType(value.element_type()).numpy()).reshape(value.shape())


def _median_times(events: list[dict[str, Any]]) -> list[NodeTime]:
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
    microseconds: defaultdict[tuple[str, str], Any] = defaultdict(lambda: np.zeros(len(starts)))
    for event in events:
        name, suffix, _ = event["name"].rpartition("_kernel_time")
        if suffix and (op := event["args"]["op_name"]) not in _CONTAINERS:
            microseconds[name, op][bisect(starts, event["ts"]) - 1] += event["dur"]
    return [NodeTime(name, op, float(np.median(each)) / 1000) for (name, op), each in microseconds.items()]
