"""A model that is going to be run."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from onnxkit.engines.providers import is_on_cpu, on_disk, open_session
from onnxkit.engines.session import Feed, Outputs, Runtime, Session
from onnxkit.graph import schemas, tensors, walk
from onnxkit.io.copy import copy
from onnxkit.io.encode import encode
from onnxkit.io.naming import runtimes_can_open

_LARGEST_IN_MEMORY = 1 << 22


@dataclass(frozen=True)
class Executable:
    model: ir.Model
    path: Path | None = None
    """Where exactly this model is stored already, if it is."""

    @contextmanager
    def opened(self, runtime: Runtime, optimize: bool = False, as_deployed: bool = False) -> Iterator[Session]:
        has_loop = any(node.op_type == "Loop" for node in walk.model_nodes(self.model))
        deadline = runtime.timeout if has_loop else None
        with ExitStack() as stack:
            source = self._source(stack, runtime)
            session = open_session(source, runtime, optimize=optimize, as_deployed=as_deployed, deadline=deadline)
            yield stack.enter_context(closing(session))

    def _source(self, stack: ExitStack, runtime: Runtime) -> Path | onnx.ModelProto:
        if self.path and runtimes_can_open(self.path):
            return self.path
        skeleton = encode(self.model)
        if sum(tensor.nbytes for _, tensor in skeleton.hollow) <= _LARGEST_IN_MEMORY:
            return skeleton.filled()
        # onnxruntime maps a data file, where it would copy the weights of a single file twice.
        return stack.enter_context(on_disk(self.model, external_data=is_on_cpu(runtime)))

    def run(self, feeds: Sequence[Feed], runtime: Runtime, optimize: bool = False) -> list[Outputs]:
        return list(self.each_run(feeds, runtime, optimize))

    def each_run(self, feeds: Iterable[Feed], runtime: Runtime, optimize: bool = False) -> Iterator[Outputs]:
        with self.opened(runtime, optimize) as session:
            yield from (session.run(self.adapted(feed)) for feed in feeds)

    def adapted(self, feed: Feed) -> Feed:
        """The part of a feed that this model takes, in its own float types."""
        adapted = {}
        for value in self.model.graph.inputs:
            if (name := value.name or "") not in feed:
                continue
            data, dtype = feed[name], value.dtype
            if data is not None and dtype is not None and dtype.is_floating_point():
                own = dtype.numpy()
                data = [np.asarray(part, own) for part in data] if isinstance(data, list) else np.asarray(data, own)
            adapted[name] = data
        return adapted

    @cached_property
    def fingerprint(self) -> bytes:
        """A hash of the graph and of every weight."""
        skeleton = encode(self.model)
        parts = skeleton.proto.SerializeToString(), *(tensors.digest(tensor) for _, tensor in skeleton.hollow)
        return hashlib.sha256(b"".join(parts)).digest()

    @property
    def random_outputs(self) -> list[str]:
        return sorted(node.outputs[0].name or "" for node in _random_nodes(self.model))

    def seeded(self, by_name: bool) -> Executable:
        """The model with seeds, so that each load draws the same numbers. Unless `by_name`, all ops get one seed."""
        if all(_has_seed(node, by_name) for node in _random_nodes(self.model)):
            return self
        model = copy(self.model)
        for node in _random_nodes(model):
            seed = _seed(node, by_name)
            is_dropout = node.op_type == "Dropout"
            node.attributes.add(ir.AttrInt64("seed", seed) if is_dropout else ir.AttrFloat32("seed", float(seed)))
        return Executable(model)


def _has_seed(node: ir.Node, by_name: bool) -> bool:
    seed = node.attributes.get("seed")
    return seed is not None and seed.value == _seed(node, by_name)


def _seed(node: ir.Node, by_name: bool) -> int:
    return 1 + (zlib.crc32((node.outputs[0].name or "").encode()) % (1 << 20) if by_name else 0)


def _random_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in walk.model_nodes(model) if node.outputs and schemas.draws_random_numbers(node)]
