"""Loads a model file on another thread, while this one has other work."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from onnxkit.engines.providers import open_session
from onnxkit.engines.session import Runtime, Session


class Preload:
    """A session for comparisons. Weights that lie inside a model's file take seconds to parse."""

    def __init__(self, path: Path, runtime: Runtime) -> None:
        self._runtime, worker = runtime, ThreadPoolExecutor(1)
        self._loading: Future[Session] | None = worker.submit(open_session, path, runtime)
        worker.shutdown(wait=False)

    def take(self, runtime: Runtime) -> Session | None:
        """The session, for the first caller that wants this runtime, who closes it. Raises what opening raised."""
        if self._loading is None or runtime != self._runtime:
            return None
        loading, self._loading = self._loading, None
        return loading.result()
