"""Finds the engine for a provider's name, and opens a session in it."""

from __future__ import annotations

import importlib.util
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxkit.engines.in_onnxruntime import OnnxruntimeSession, options_with
from onnxkit.engines.in_openvino import OpenvinoSession
from onnxkit.engines.in_reference import ReferenceSession
from onnxkit.engines.session import CPU, OPENVINO, REFERENCE, Feed, Outputs, RunError, Runtime, Session
from onnxkit.errors import OptionError, unknown_name
from onnxkit.io.save import save

_OTHER_ENGINES = ("webgpu", "qnn", "opencv", "tract")
"""The engines of `--engine` that can run a model, besides OpenVINO, which has a session of its own."""
_VERSION = re.compile(rb'^__version__ = "(.+)"', re.MULTILINE)


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def onnxruntime_version() -> str | None:
    """From its source if that will do, since a run without verification need not load it."""
    if (spec := importlib.util.find_spec("onnxruntime")) is None:
        return None
    stated = "onnxruntime" not in sys.modules and spec.origin and _VERSION.search(Path(spec.origin).read_bytes())
    return stated[1].decode() if stated else str(importlib.import_module("onnxruntime").__version__)


def open_session(
    source: Path | onnx.ModelProto,
    runtime: Runtime,
    *,
    optimize: bool = False,
    as_deployed: bool = False,
    deadline: float | None = None,
) -> Session:
    """`optimize` turns onnxruntime's own optimiser on. Comparisons leave it off.

    `as_deployed` leaves everything as users have it, for timing. `deadline` is in seconds, for each run.
    """
    provider = resolve_provider(runtime.provider or (CPU if has_onnxruntime() else REFERENCE))
    if runtime.is_isolated:
        from onnxkit.engines.in_engine import EngineSession, Onnxruntime

        return EngineSession(source, Onnxruntime(runtime, optimize))
    if provider == REFERENCE:
        return ReferenceSession(source, deadline)
    if provider == OPENVINO:
        return OpenvinoSession(source, runtime, as_deployed, deadline)
    if provider in _OTHER_ENGINES:
        from onnxkit.engines.catalog import installed_engine
        from onnxkit.engines.in_engine import EngineSession

        return EngineSession(source, installed_engine(provider))
    return OnnxruntimeSession(source, provider, runtime, optimize or as_deployed, as_deployed, deadline)


def is_on_cpu(runtime: Runtime) -> bool:
    """Whether models run in onnxruntime's CPU provider."""
    return has_onnxruntime() and (runtime.provider is None or resolve_provider(runtime.provider) == CPU)


def for_instrumented_models(runtime: Runtime) -> Runtime:
    """Taps and switches leave ranks open, which only onnxruntime is sure to take."""
    is_foreign = runtime.provider is not None and resolve_provider(runtime.provider) in (OPENVINO, *_OTHER_ENGINES)
    return replace(runtime, provider=None) if is_foreign else runtime


def run_once(model: onnx.ModelProto, feed: Feed) -> Outputs:
    with closing(open_session(model, Runtime())) as session:
        return session.run(feed)


def require_libraries(libraries: Sequence[str]) -> None:
    if libraries and not has_onnxruntime():
        raise OptionError("a custom op library needs onnxruntime, which comes with the cpu or gpu extra")
    for library in libraries:
        try:
            options_with([library])
        except RunError as error:
            raise OptionError(f"cannot load the custom op library {library}: {error}") from error


def resolve_provider(name: str) -> str:
    """The full name for one such as `cuda`. A provider that onnxruntime has built in comes before a package."""
    if name == REFERENCE:
        return name
    available: list[str] = []
    if has_onnxruntime():
        import onnxruntime

        available += onnxruntime.get_available_providers()
    if name != CPU and importlib.util.find_spec(OPENVINO) is not None:
        available.append(OPENVINO)
    for full in available:
        if name.lower() in (full.lower(), full.lower().removesuffix("executionprovider")):
            return full
    if name.lower() in (OPENVINO, *_OTHER_ENGINES):
        from onnxkit.engines.catalog import installed_engine

        return installed_engine(name.lower()).name
    raise unknown_name("installed provider", name, [*available, *_OTHER_ENGINES, REFERENCE])


@contextmanager
def on_disk(model: ir.Model, external_data: bool = False) -> Iterator[Path]:
    """A temporary copy of the model that a session can load."""
    with tempfile.TemporaryDirectory(prefix="onnxkit-", ignore_cleanup_errors=True) as folder:
        save(model, path := Path(folder, "model.onnx"), external_data=external_data)
        yield path
