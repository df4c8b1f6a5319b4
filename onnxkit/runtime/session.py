"""One loaded model."""

from __future__ import annotations

import ctypes
import importlib.util
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OnnxkitError, unknown_name
from onnxkit.io.load import load
from onnxkit.io.save import save, to_proto

Feed: TypeAlias = Mapping[str, Any]
Outputs: TypeAlias = dict[str, Any]

REFERENCE = "onnx.reference"
CPU = "CPUExecutionProvider"


class RunError(OnnxkitError):
    """The runtime could not load or run a model."""


class Session(Protocol):
    provider: str
    """The one that really runs, which is not always the one that was asked for."""

    def run(self, feed: Feed) -> Outputs: ...


def open_session(path: Path, provider: str | None = None, *, optimize: bool = False) -> Session:
    """`optimize` turns the runtime's own optimiser on, as it is for users. Comparisons leave it off."""
    if provider == REFERENCE or (provider is None and importlib.util.find_spec("onnxruntime") is None):
        return _Reference(path)
    return _Onnxruntime(path, resolve_provider(provider or CPU), optimize)


def resolve_provider(name: str) -> str:
    """The full name for one such as `cuda`."""
    if name == REFERENCE:
        return name
    available: list[str] = []
    if importlib.util.find_spec("onnxruntime") is not None:
        import onnxruntime

        available = onnxruntime.get_available_providers()
    for full in available:
        if name.lower() in (full.lower(), full.lower().removesuffix("executionprovider")):
            return full
    raise unknown_name("installed provider", name, [*available, REFERENCE])


@contextmanager
def on_disk(model: ir.Model) -> Iterator[Path]:
    """A temporary copy of the model that a session can load."""
    with tempfile.TemporaryDirectory(prefix="onnxkit-", ignore_cleanup_errors=True) as folder:
        save(model, path := Path(folder, "model.onnx"))
        yield path


@contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the runtimes' errors have no common base
        raise RunError(" ".join(str(error).split())[:400] or type(error).__name__) from error


class _Onnxruntime:
    def __init__(self, path: Path, provider: str, optimize: bool) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
        with _reporting_failure():
            providers = list(dict.fromkeys([provider, CPU]))
            self._session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=0)
        self._value_type = onnxruntime.OrtValue
        self.provider: str = self._session.get_providers()[0]

    def run(self, feed: Feed) -> Outputs:
        outputs = self._session.get_outputs()
        with _reporting_failure():
            if any(_is_beyond_numpy(item.type) for item in (*self._session.get_inputs(), *outputs)):
                values = self._session.run_with_ort_values(None, {name: self._wrap(it) for name, it in feed.items()})
                results = [_unwrap(value) for value in values]
            else:
                results = self._session.run(None, dict(feed))
        return {item.name: result for item, result in zip(outputs, results, strict=True)}

    def _wrap(self, array: Any) -> Any:
        dtype = ir.DataType.from_numpy(array.dtype)
        return self._value_type.ortvalue_from_numpy_with_onnx_type(
            np.array(array, order="C").view(f"u{array.itemsize}"), dtype.value
        )


def _is_beyond_numpy(type_name: str) -> bool:
    return type_name.startswith(("tensor(bfloat16", "tensor(float8"))


def _unwrap(value: Any) -> Any:
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) if all(value.shape()) else b""
    return np.frombuffer(data, ir.DataType(value.element_type()).numpy()).reshape(value.shape())


class _Reference:
    provider = REFERENCE

    def __init__(self, path: Path) -> None:
        from onnx.reference import ReferenceEvaluator

        proto = to_proto(load(path))
        with _reporting_failure():
            self._evaluator = ReferenceEvaluator(proto)

    def run(self, feed: Feed) -> Outputs:
        with _reporting_failure(), np.errstate(all="ignore"):
            results = self._evaluator.run(None, dict(feed))
        return dict(zip(self._evaluator.output_names, results, strict=True))
