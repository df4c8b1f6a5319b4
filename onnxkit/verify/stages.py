"""Runs a model a few nodes at a time, so that every tensor can be seen while few are in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.engines.session import Feed, Outputs, RunError, Runtime
from onnxkit.graph import constants, walk
from onnxkit.graph.clone import Cloner
from onnxkit.graph.functions import called_by
from onnxkit.shapes.annotate import forget_shapes_of
from onnxkit.shapes.concrete import ConcreteShapes
from onnxkit.shapes.facts import Facts
from onnxkit.terminal import progress
from onnxkit.verify.executable import Executable

_MOST_ELEMENTS = 1 << 24
"""The most in one stage's weights and wanted results together, unless a single node has more."""
_MOST_NODES = 512
_UNKNOWN_ELEMENTS = _MOST_ELEMENTS // 32
_SMALLEST_FED_WEIGHT = 1 << 14
_CARRIED_TYPES = frozenset(
    dtype
    for dtype in ir.DataType
    if dtype.value and np.dtype(dtype.numpy()).kind in "fiubO" and dtype.name[:6] != "FLOAT8"
)
"""The types that pass through numpy, from one stage to the next."""


@dataclass(frozen=True)
class ModelStage:
    """A run of nodes of the main graph."""

    facts: Facts
    whole: ir.Model
    nodes: Sequence[ir.Node]
    results: Sequence[ir.Value]
    """The values that are wanted, or that a later stage reads."""
    read_later: frozenset[str]

    def model(self, given: Collection[str], feeds_weights: bool = False) -> tuple[ir.Model, Feed]:
        """These nodes alone, with inputs for what is `given` by name. Fed weights need not be written to a file."""
        made = {value for node in self.nodes for value in node.outputs}
        copies: dict[ir.Value, ir.Value | None] = {}
        inputs, weights, fed = [], [], {}
        for value in dict.fromkeys(value for node in self.nodes for value in walk.operands(node)):
            if value in made:
                continue
            tensor = None if (name := value.name or "") in given else value.const_value
            is_large = tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.size >= _SMALLEST_FED_WEIGHT
            if tensor is not None and not (is_large and feeds_weights):
                weights.append(copy := constants.new_constant(tensor, name))
            else:
                inputs.append(copy := _as_input(self.facts, value))
                if tensor is not None:
                    fed[name] = tensor.numpy()
            copies[value] = copy
        cloner = Cloner(copies, lambda name: name)
        body = [cloner.node(node) for node in self.nodes]
        forget_shapes_of(body)
        outputs, opsets = [copies[value] or value for value in self.results], dict(self.whole.opset_imports)
        graph = ir.Graph(inputs, outputs, nodes=body, initializers=weights, opset_imports=opsets, name="stage")
        return ir.Model(graph, ir_version=self.whole.ir_version, functions=called_by(graph, self.whole)), fed


def cut(
    facts: Facts,
    model: ir.Model,
    wanted: Collection[ir.Value],
    load: Callable[[ir.Node], float],
    may_start: Callable[[ir.Node], bool] = lambda node: True,
) -> list[ModelStage]:
    """The nodes that the wanted values need, in stages whose nodes' loads add up to 1 at most, where they can."""
    needed = walk.ancestors(wanted)
    views = _views_of_weights(model, wanted)
    nodes = [node for node in model.graph if node in needed and node not in views]
    last_read = {value: index for index, node in enumerate(nodes) for value in walk.operands(node)}
    ends, total, joined_until = [], 0.0, -1
    for index, node in enumerate(nodes):
        if total and total + load(node) > 1 and index > joined_until and may_start(node):
            ends.append(index)
            total = 0.0
        total += load(node)
        bound = (value for value in node.outputs if not is_carried(facts, value))
        joined_until = max([joined_until, *(last_read.get(value, -1) for value in bound)])
    stages = []
    for start, end in zip([0, *ends], [*ends, len(nodes)], strict=True):
        own = (value for node in nodes[start:end] for value in node.outputs if value.name)
        results = [value for value in own if value in wanted or last_read.get(value, -1) >= end]
        later = frozenset(value.name or "" for value, index in last_read.items() if index >= end)
        if results:
            stages.append(ModelStage(facts, model, _with_their_views(nodes[start:end], views), results, later))
    return stages


def _views_of_weights(model: ir.Model, wanted: Collection[ir.Value]) -> set[ir.Node]:
    """Each stage repeats those that it reads. Handed on, a tied table would be in memory once for each feed."""
    views: set[ir.Node] = set()
    for node in model.graph:
        source = node.inputs[0] if walk.op_name(node) in ("Cast", "Transpose") else None
        if source is None or source.is_graph_input() or node.outputs[0] in wanted:
            continue
        if source.const_value is not None or source.producer() in views:
            views.add(node)
    return views


def _with_their_views(nodes: Sequence[ir.Node], views: Collection[ir.Node]) -> list[ir.Node]:
    read = (value.producer() for node in nodes for value in walk.operands(node))
    own = list(dict.fromkeys(node for node in read if node is not None and node in views))
    return list(dict.fromkeys([*_with_their_views(own, views), *nodes])) if own else list(nodes)


def in_stages(
    facts: Facts,
    model: ir.Model,
    feeds: Sequence[Feed],
    runtime: Runtime,
    wanted: Collection[ir.Value],
    step: str,
    optimize: bool = False,
    most_nodes: int = _MOST_NODES,
) -> Iterator[tuple[int, Outputs]]:
    """Some of the wanted values on each feed in turn, with its number, and then the next ones. `step` labels a bar."""
    names, lives = {value.name for value in wanted}, [dict(feed) for feed in feeds]
    stored = {value.name or "": value.const_value.numpy() for value in wanted if value.const_value is not None}
    for index, feed in enumerate(feeds):
        yield index, {name: data for name, data in {**stored, **feed}.items() if name in names}
    largest = ConcreteShapes(
        facts, max(feeds, key=lambda feed: sum(getattr(data, "size", 0) for data in feed.values()))
    )

    views = _views_of_weights(model, wanted)

    def load(node: ir.Node) -> float:
        held = [value for value in node.outputs if value in wanted]
        held += [value for value in walk.operands(node) if value.const_value is not None or value.producer() in views]
        return max(sum(_element_count(largest[value]) for value in held) / _MOST_ELEMENTS, 1 / most_nodes)

    stages = cut(facts, model, wanted, load)
    with progress(step, sum(len(stage.nodes) for stage in stages), "node") as bar:
        for stage in stages:
            part, weights = stage.model(lives[0], feeds_weights=not optimize)
            with (executable := Executable(part)).opened(runtime, optimize) as session:
                for index, live in enumerate(lives):
                    try:
                        outputs = session.run(executable.adapted({**weights, **live}))
                    except RunError as error:
                        error.feed, error.is_loaded = index, True
                        raise
                    lives[index] = {name: data for name, data in (live | outputs).items() if name in stage.read_later}
                    yield index, {name: data for name, data in outputs.items() if name in names}
            bar.update(len(stage.nodes))


def is_carried(facts: Facts, value: ir.Value) -> bool:
    producer = value.producer()
    return facts[value].dtype in _CARRIED_TYPES and (producer is None or "sparse_value" not in producer.attributes)


def _element_count(shape: Sequence[int | None] | None) -> int:
    return _UNKNOWN_ELEMENTS if shape is None or None in shape else math.prod(size or 0 for size in shape)


def _as_input(facts: Facts, value: ir.Value) -> ir.Value:
    """A runtime needs the rank to expand an op for which it has no kernel."""
    fact = facts[value]
    shape = None if fact.shape is None else ir.Shape([size if isinstance(size, int) else None for size in fact.shape])
    return ir.Value(name=value.name, type=value.type if fact.dtype is None else ir.TensorType(fact.dtype), shape=shape)
