"""A session in one of the engines that `--engine` names."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from pathlib import Path

import onnx

from onnxkit.engines.engine import Engine, Loaded
from onnxkit.engines.isolated import IsolatedEngine
from onnxkit.engines.session import Feed, Outputs, reporting_failure
from onnxkit.io.load import load


class EngineSession:
    """It runs in a child process. One that is timed moves into this process once a run there has ended well."""

    def __init__(self, source: Path | onnx.ModelProto, engine: Engine, as_deployed: bool) -> None:
        self.provider, self._engine, self._will_move = engine.name, engine, as_deployed
        self._isolated = IsolatedEngine(engine)
        with ExitStack() as stack:
            stack.callback(self._isolated.close)
            if isinstance(source, Path):
                self._path = source
            else:
                self._path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxkit-")), "model.onnx")
                onnx.save(source, self._path)
            self._inputs = {value.name for value in load(self._path).graph.inputs}
            self._loaded = self._isolated.load(self._path, {})
            self._held = stack.pop_all()

    def run(self, feed: Feed) -> Outputs:
        assert self._loaded.run is not None
        with reporting_failure():
            outputs = self._loaded.run({name: data for name, data in feed.items() if name in self._inputs})
            if self._will_move:
                self._isolated.close()
                self._loaded, self._will_move = self._engine.load(self._path, feed), False
        return outputs

    def close(self) -> None:
        self._loaded = Loaded()
        self._held.close()
