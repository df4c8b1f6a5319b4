"""Makes a session of any engine, and an engine of onnxruntime's sessions."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import onnx

from onnxkit.engines.engine import Engine, Loaded
from onnxkit.engines.isolated import IsolatedEngine
from onnxkit.engines.providers import open_session, resolve_provider
from onnxkit.engines.session import Feed, Outputs, Runtime
from onnxkit.graph import walk
from onnxkit.io.load import load


class Onnxruntime(Engine):
    """One of onnxruntime's own providers."""

    is_the_reference = True

    def __init__(self, runtime: Runtime, optimize: bool = True) -> None:
        self._runtime, self._optimize = replace(runtime, is_isolated=False), optimize

    @property
    def name(self) -> str:
        return "onnxruntime" if self._runtime.provider is None else resolve_provider(self._runtime.provider)

    def load(self, model: Path, feed: Feed) -> Loaded:
        has_loop = any(node.op_type == "Loop" for node in walk.model_nodes(load(model)))
        deadline = self._runtime.timeout if has_loop else None
        return Loaded(open_session(model, self._runtime, optimize=self._optimize, deadline=deadline).run)


class EngineSession:
    """It runs in a child process, which also times each run."""

    def __init__(self, source: Path | onnx.ModelProto, engine: Engine) -> None:
        self.provider, self._engine = engine.name, IsolatedEngine(engine)
        with ExitStack() as stack:
            stack.callback(self._engine.close)
            if isinstance(source, Path):
                self._path = source
            else:
                self._path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxkit-")), "model.onnx")
                onnx.save(source, self._path)
            self._inputs = {value.name for value in load(self._path).graph.inputs}
            self._loaded: Loaded | None = self._engine.load(self._path, {})
            if not self._loaded.partitions:
                self.provider += ", all on the CPU"
            self._held = stack.pop_all()

    def run(self, feed: Feed) -> Outputs:
        loaded = self._loaded or self._engine.load(self._path, feed)
        assert loaded.run is not None
        self._loaded = None  # a run that fails ends the child
        outputs = loaded.run({name: data for name, data in feed.items() if name in self._inputs})
        self._loaded = loaded
        return outputs

    def close(self) -> None:
        self._held.close()
