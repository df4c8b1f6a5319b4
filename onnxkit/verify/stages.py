"""Runs a model a few nodes at a time, so that every tensor can be seen while few are in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, walk
from onnxkit.graph.clone import Cloner
from onnxkit.runtime.session import Feed, Outputs, Runtime
from onnxkit.shapes import dims
from onnxkit.shapes.facts import Facts
from onnxkit.shapes.polynomial import Atom, lone_atom, symbols
from onnxkit.terminal import progress
from onnxkit.verify.executable import Executable

_MOST_ELEMENTS = 1 << 24
"""Of one stage's weights and results together, unless a single node has more."""
_MOST_NODES = 512
_UNKNOWN_ELEMENTS = _MOST_ELEMENTS // 32
_SMALLEST_FED_WEIGHT = 1 << 14
"""Larger weights are fed like inputs, which spares writing them to a file."""
_CARRIED_TYPES = frozenset(
    dtype
    for dtype in ir.DataType
    if dtype.value and np.dtype(dtype.numpy()).kind in "fiubO" and dtype.name[:6] != "FLOAT8"
)
"""Those that pass through numpy, from one stage to the next."""


def run_in_stages(
    facts: Facts, model: ir.Model, feeds: Sequence[Feed], runtime: Runtime, see: Callable[[str, Any], None]
) -> list[Outputs]:
    """The model's outputs on each feed. `see` is shown each float32 tensor of the main graph, by name."""
    graph = model.graph
    last_read: dict[ir.Value, float] = {
        value: index for index, node in enumerate(graph) for value in walk.operands(node)
    }
    last_read.update(dict.fromkeys(graph.outputs, math.inf))
    lives = [{value: feed[value.name or ""] for value in graph.inputs if value.name in feed} for feed in feeds]
    largest = max(feeds, key=lambda feed: sum(getattr(data, "size", 0) for data in feed.values()))
    done = 0
    with progress("measuring ranges", len(graph), "node") as bar:
        for nodes in _stages(facts, largest, last_read):
            done += len(nodes)
            results = [value for node in nodes for value in node.outputs if value.name]
            floats = [
                value for value in results if facts[value].dtype == ir.DataType.FLOAT and _is_carried(facts, value)
            ]
            wanted = list(dict.fromkeys([*floats, *(value for value in results if last_read.get(value, -1) >= done)]))
            stage, weights = _stage(facts, model, nodes, lives[0].keys(), wanted)
            given = ({**weights, **{value.name or "": data for value, data in live.items()}} for live in lives)
            for index, outputs in enumerate(Executable(stage).each_run(given, runtime) if wanted else ()):
                for value in floats:
                    see(value.name or "", outputs[value.name or ""])
                live = lives[index] | {value: outputs[value.name or ""] for value in wanted}
                lives[index] = {value: data for value, data in live.items() if last_read.get(value, -1) >= done}
            bar.update(len(nodes))
    return [{value.name or "": data for value, data in live.items() if value.is_graph_output()} for live in lives]


def _stages(facts: Facts, feed: Feed, last_read: dict[ir.Value, float]) -> Iterator[list[ir.Node]]:
    sizes: dict[Atom, int] = {}
    for value in facts.root.inputs:
        pairs = zip(facts[value].shape or (), getattr(feed.get(value.name or ""), "shape", ()), strict=False)
        sizes.update({atom: size for dim, size in pairs if (atom := lone_atom(dim))})
    nodes: list[ir.Node] = []
    elements, joined_until = 0, -1.0
    for index, node in enumerate(facts.root):
        held = [*node.outputs, *(value for value in walk.operands(node) if value.const_value is not None)]
        needs = sum(_element_count(facts, value, sizes) for value in held)
        if nodes and index > joined_until and (elements + needs > _MOST_ELEMENTS or len(nodes) >= _MOST_NODES):
            yield nodes
            nodes, elements = [], 0
        nodes.append(node)
        elements += needs
        bound = (value for value in node.outputs if not _is_carried(facts, value))
        joined_until = max([joined_until, *(last_read.get(value, -1) for value in bound)])
    if nodes:
        yield nodes


def _is_carried(facts: Facts, value: ir.Value) -> bool:
    producer = value.producer()
    return facts[value].dtype in _CARRIED_TYPES and (producer is None or "sparse_value" not in producer.attributes)


def _element_count(facts: Facts, value: ir.Value, sizes: dict[Atom, int]) -> int:
    shape = facts[value].shape
    if shape is None or not all(symbols(dim) <= sizes.keys() for dim in shape):
        return _UNKNOWN_ELEMENTS
    return math.prod(dims.evaluate(dim, sizes) for dim in shape)


def _as_input(facts: Facts, value: ir.Value) -> ir.Value:
    """A runtime needs the rank to expand an op for which it has no kernel."""
    fact = facts[value]
    shape = None if fact.shape is None else ir.Shape([it if isinstance(it, int) else None for it in fact.shape])
    return ir.Value(name=value.name, type=value.type if fact.dtype is None else ir.TensorType(fact.dtype), shape=shape)


def _stage(
    facts: Facts, model: ir.Model, nodes: list[ir.Node], live: Collection[ir.Value], wanted: list[ir.Value]
) -> tuple[ir.Model, Feed]:
    """A model of these nodes alone, and the weights that it is to be fed."""
    made = {value for node in nodes for value in node.outputs}
    copies: dict[ir.Value, ir.Value | None] = {}
    inputs, weights, fed = [], [], {}
    for value in dict.fromkeys(value for node in nodes for value in walk.operands(node) if value not in made):
        tensor, name = None if value in live else value.const_value, value.name or ""
        if tensor is not None and (tensor.dtype != ir.DataType.FLOAT or tensor.size < _SMALLEST_FED_WEIGHT):
            weights.append(copy := constants.new_constant(tensor, name))
        else:
            inputs.append(copy := _as_input(facts, value))
            fed.update({} if tensor is None else {name: tensor.numpy()})
        copies[value] = copy
    cloner = Cloner(copies, lambda name: name)
    body = [cloner.node(node) for node in nodes]
    outputs = [copies[value] or value for value in wanted]
    for value in (value for node in body for value in node.outputs):
        value.shape = None
    graph = ir.Graph(
        inputs, outputs, nodes=body, initializers=weights, opset_imports=dict(model.opset_imports), name="stage"
    )
    return ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values())), fed
