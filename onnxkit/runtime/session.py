"""One loaded model."""

from __future__ import annotations

import ctypes
import importlib.util
import math
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from onnxkit.errors import OnnxkitError, OptionError, unknown_name
from onnxkit.io.load import load
from onnxkit.io.save import save, to_proto

Feed: TypeAlias = Mapping[str, Any]
Outputs: TypeAlias = dict[str, Any]

REFERENCE = "onnx.reference"
CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
_OUT_OF_MEMORY = re.compile("bad.alloc|failed to allocate|out of memory|cannot allocate|ALLOC_FAILED", re.IGNORECASE)


class RunError(OnnxkitError):
    """The runtime could not load or run a model."""

    feed = 0
    """How many feeds it ran before, where that is known."""
    is_loaded = False
    """Whether it is known to have failed only as it ran."""


class ResourceError(RunError):
    """A run took too long or too much memory, which says nothing about what it would have computed."""


class DeadlineError(ResourceError):
    pass


@dataclass(frozen=True)
class Runtime:
    """Where models run."""

    provider: str | None = None
    timeout: float = 30.0
    """In seconds, for a run of a model that has a Loop. Any other model ends by itself."""
    libraries: tuple[str, ...] = ()
    """Shared libraries with the kernels of custom ops."""
    is_for_small_models: bool = False
    """Their runs end before a second thread would wake."""


class Session(Protocol):
    provider: str
    """The one that really runs, which is not always the one that was asked for."""

    def run(self, feed: Feed) -> Outputs: ...

    def close(self) -> None:
        """Give its memory back now, whoever still refers to it."""


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def open_session(
    source: Path | onnx.ModelProto,
    provider: str | None = None,
    *,
    optimize: bool = False,
    as_deployed: bool = False,
    deadline: float | None = None,
    libraries: Sequence[str] = (),
    is_small: bool = False,
) -> Session:
    """`optimize` turns the runtime's own optimiser on. Comparisons leave it off.

    `as_deployed` leaves everything as users have it, for timing. `deadline` is in seconds, for each run.
    """
    if provider == REFERENCE or (provider is None and not has_onnxruntime()):
        return _Reference(source, deadline)
    provider = resolve_provider(provider or CPU)
    return _Onnxruntime(source, provider, optimize or as_deployed, as_deployed, deadline, libraries, is_small)


def run_once(model: onnx.ModelProto, feed: Feed) -> Outputs:
    with closing(open_session(model)) as session:
        return session.run(feed)


def require_libraries(libraries: Sequence[str]) -> None:
    if libraries and not has_onnxruntime():
        raise OptionError("a custom op library needs onnxruntime, which comes with the cpu or gpu extra")
    for library in libraries:
        try:
            _options_with([library])
        except RunError as error:
            raise OptionError(f"cannot load the custom op library {library}: {error}") from error


def _options_with(libraries: Sequence[str]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    with _reporting_failure():
        for library in libraries:
            options.register_custom_ops_library(library)
    return options


def resolve_provider(name: str) -> str:
    """The full name for one such as `cuda`."""
    if name == REFERENCE:
        return name
    available: list[str] = []
    if has_onnxruntime():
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
    except RunError:
        raise
    except Exception as error:  # the runtimes' errors have no common base
        message = " ".join(str(error).split())
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(message):
            raise ResourceError("it ran out of memory") from error
        raise RunError(message[:400] or type(error).__name__) from error


def _too_slow(deadline: float | None) -> DeadlineError:
    return DeadlineError(
        f"a run did not end within {deadline:g} s, so a Loop may never end on this data; --timeout allows longer"
    )


class _Onnxruntime:
    def __init__(
        self,
        source: Path | onnx.ModelProto,
        provider: str,
        optimize: bool,
        as_deployed: bool,
        deadline: float | None,
        libraries: Sequence[str],
        is_small: bool,
    ) -> None:
        import onnxruntime

        self._runtime, self._deadline = onnxruntime, deadline
        self._is_direct = as_deployed or (is_small and deadline is None)
        options = _options_with(libraries)
        options.log_severity_level, options.intra_op_num_threads = 4, int(is_small)
        if not as_deployed:  # its idle threads would spin, on the cores that numpy and other sessions need
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
            # Outputs that lie in an arena keep all of it alive, and it grows by doubling.
            options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        if provider in (CUDA, "TensorrtExecutionProvider"):
            onnxruntime.preload_dlls()  # or it misses the libraries that pip installed, and falls back to the CPU
        providers = list(dict.fromkeys([provider, CPU]))
        # TF32 keeps 10 bits of each factor, which is an error above the tolerance.
        settings = [{"use_tf32": "0"} if name == CUDA and not as_deployed else {} for name in providers]
        with _reporting_failure():
            model = source if isinstance(source, Path) else source.SerializeToString()
            self._session = onnxruntime.InferenceSession(model, options, providers, settings, enable_fallback=0)
        self.provider: str = self._session.get_providers()[0]

    def close(self) -> None:
        self._session = None

    def run(self, feed: Feed) -> Outputs:
        if self._is_direct:
            return self._run(feed, None)
        # Python handles signals only between its own instructions, so this thread waits and another one runs.
        options = self._runtime.RunOptions()
        with ThreadPoolExecutor(1) as worker:
            try:
                return worker.submit(self._run, feed, options).result(self._deadline)
            except TimeoutError:
                raise _too_slow(self._deadline) from None
            finally:
                options.terminate = True

    def _run(self, feed: Feed, options: Any) -> Outputs:
        session, outputs = self._session, self._session.get_outputs()
        with _reporting_failure():
            if any(_is_beyond_numpy(item.type) for item in (*session.get_inputs(), *outputs)):
                values = session.run_with_ort_values(None, {name: self._wrap(it) for name, it in feed.items()}, options)
                results = [_unwrap(value) for value in values]
            else:
                results = session.run(None, dict(feed), options)
        return {item.name: result for item, result in zip(outputs, results, strict=True)}

    def _wrap(self, array: Any) -> Any:
        dtype = ir.DataType.from_numpy(array.dtype)
        return self._runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(
            np.array(array, order="C").view(f"u{array.itemsize}"), dtype.value
        )


def _is_beyond_numpy(type_name: str) -> bool:
    return type_name.startswith(("tensor(bfloat16", "tensor(float8"))


def _unwrap(value: Any) -> Any:
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) if all(value.shape()) else b""
    return np.frombuffer(data, ir.DataType(value.element_type()).numpy()).reshape(value.shape())


class _Reference:
    provider = REFERENCE

    def __init__(self, source: Path | onnx.ModelProto, deadline: float | None) -> None:
        from onnx.reference import ReferenceEvaluator

        self._deadline, self._end = deadline, math.inf
        is_late = self._is_late

        class Evaluator(ReferenceEvaluator):
            """Each body gets an evaluator of the same class, so every iteration of a Loop comes by here."""

            def run(self, *arguments: Any, **named: Any) -> Any:
                if is_late():
                    raise _too_slow(deadline)
                return super().run(*arguments, **named)

        proto = to_proto(load(source)) if isinstance(source, Path) else source
        with _reporting_failure():
            self._evaluator: Any = Evaluator(proto)

    def _is_late(self) -> bool:
        return time.monotonic() > self._end

    def close(self) -> None:
        self._evaluator = None

    def run(self, feed: Feed) -> Outputs:
        self._end = time.monotonic() + (self._deadline or math.inf)
        with _reporting_failure(), np.errstate(all="ignore"):
            results = self._evaluator.run(None, dict(feed))
        return dict(zip(self._evaluator.output_names, results, strict=True))
