"""Cuts a model into parts that run in turn."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import edges, marks, schemas, walk
from onnxkit.graph.erase import sweep
from onnxkit.graph.select import NameList, select
from onnxkit.io.excerpts import Excerpts
from onnxkit.io.write import SingleFile
from onnxkit.passes.compose.merging import WHOLE
from onnxkit.passes.compose.sizing import (
    Stage,
    cheapest_cuts,
    crossing_costs,
    is_dequantize,
    qdq_groups,
    reads,
    stored_for,
)
from onnxkit.report.table import spell_bytes
from onnxkit.report.weights import stored_tensors
from onnxkit.rewrite.cut import give_types

_MOST_ATTEMPTS = 8


def split_at(model: ir.Model, cuts: Iterable[NameList]) -> list[ir.Model]:
    """A part ends with the tensors of each cut. One of them that nothing later reads is an earlier cut."""
    nodes = _moving_nodes(model)
    positions = {node: position for position, node in enumerate(nodes)}
    computed = {value.name or "": value for node in nodes for value in node.outputs if value.name}
    ends = [[computed[name] for name in select("computed tensor of the main graph", cut, computed)] for cut in cuts]
    for cut in ends:
        if len(cut) > 1 and len(buried := _buried(cut, positions)) not in (0, len(cut)):
            ends.append(buried)
    places = {value: place for place, value in enumerate(computed.values())}
    ends.sort(key=lambda cut: (max(map(places.__getitem__, cut), default=0), len(cut)))
    pending, stages = set(nodes), list[Stage]()
    for cut in ends:
        cone = _cone(cut, pending)
        stages.append(sorted(cone, key=positions.__getitem__))
        pending -= cone
    stages.append(sorted(pending, key=positions.__getitem__))
    if len(stages := [stage for stage in stages if stage]) < 2:
        raise OptionError("no node lies after those tensors, so there is nothing to split")
    return _parts(model, stages, copied=())


def split_by_size(model: ir.Model, limit: int) -> list[ir.Model]:
    """Cut into the fewest parts whose files fit, and among those with the fewest tensors crossing.

    An op stays with the DequantizeLinear nodes before it and the QuantizeLinear after it, or it would run in float.
    """
    nodes, budget = _moving_nodes(model), limit
    copied = set(filter(is_dequantize, nodes))
    groups, staged = qdq_groups(nodes), set(nodes) - copied
    spare = (SingleFile(model).size - sum(tensor.nbytes for _, tensor in stored_tensors(model))) // len(nodes)
    weights = [stored_for(group, staged, spare) for group in groups]
    costs = crossing_costs(model, groups, copied)
    for _ in range(_MOST_ATTEMPTS):
        for group, own in zip(groups, weights, strict=True):
            if (size := sum(own.values())) > budget:
                raise OptionError(f"{walk.describe(group[0])} alone takes {spell_bytes(size)}, so no part fits")
        spans = pairwise(cheapest_cuts(weights, costs, budget))
        parts = _parts(model, [[node for group in groups[start:end] for node in group] for start, end in spans], copied)
        if (excess := max(SingleFile(part).size for part in parts) - limit) <= 0:
            return parts
        budget -= excess + (limit - budget)
    raise OptionError(f"no cuts were found that leave parts of {spell_bytes(limit)}")


def _moving_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes but those that only constants feed, which are copied into each part that needs them."""
    sweep(model.graph, marks.pinned(model.graph))
    moving, found = set(walk.required_inputs(model)), []
    for node in model.graph:
        is_random = any(map(schemas.draws_random_numbers, walk.with_bodies(node)))
        if is_random or not moving.isdisjoint(walk.operands(node)):
            moving.update(node.outputs)
            found.append(node)
    if not found:
        raise OptionError("no node reads an input, so there is nothing to split")
    return found


def _cone(ends: Iterable[ir.Value], among: Collection[ir.Node]) -> set[ir.Node]:
    """The nodes among these that the values are computed by."""
    return walk.ancestors(ends, stops_at=lambda value: value.producer() not in among)


def _buried(cut: list[ir.Value], moving: Collection[ir.Node]) -> list[ir.Value]:
    """The tensors of a cut that only serve to compute its others."""
    before = {inner for node in _cone(cut, moving) for inner in walk.with_bodies(node)}
    return [value for value in cut if not value.is_graph_output() and before.issuperset(edges.readers(value))]


def _parts(model: ir.Model, stages: Sequence[Stage], copied: Collection[ir.Node]) -> list[ir.Model]:
    """A `copied` node is repeated in each part that reads its result."""
    graph = model.graph
    made_in = {value: index for index, stage in enumerate(stages) for node in stage for value in node.outputs}
    places = {value: place for place, value in enumerate(made_in)}
    fed = []
    for index, stage in enumerate(stages):
        earlier = {value for value in reads(stage, copied) if made_in.get(value, index) < index}
        fed.append(sorted(earlier, key=places.__getitem__))
    crossing = list(dict.fromkeys(value for values in fed for value in values))
    shapes = _describe_crossing(model, crossing)
    results: list[list[ir.Value]] = [[] for _ in stages]
    for value in made_in:
        if value in shapes or value.is_graph_output():
            results[made_in[value]].append(value)
    results[-1] += (value for value in dict.fromkeys(graph.outputs) if value not in made_in)
    unread = [value for value in graph.inputs if not edges.is_read(value)]

    excerpts, parts = Excerpts(model), list[ir.Model]()
    interface = json.dumps([[value.name for value in side] for side in (graph.inputs, graph.outputs)])
    for inputs, outputs in zip(fed, results, strict=True):
        part = excerpts.between(inputs, outputs, also_inputs=() if parts else unread)
        for port, value in zip(part.graph.inputs, inputs, strict=False):
            port.shape = shapes[value]
        part.graph.metadata_props[WHOLE] = interface
        parts.append(part)
    return parts


def _describe_crossing(model: ir.Model, values: list[ir.Value]) -> dict[ir.Value, ir.Shape | None]:
    """Returns the inferred shape of each. An output of the model goes on declaring its own, which may be untrue."""
    declared = {value: value.shape for value in values if value.is_graph_output()}
    give_types(model, values)
    inferred = {value: value.shape for value in values}
    for value, shape in declared.items():
        value.shape = shape
    return inferred
