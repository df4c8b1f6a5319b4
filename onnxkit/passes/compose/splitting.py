"""Cuts a model into parts that run in turn."""

from __future__ import annotations

import json
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import constants, edges, marks, schemas, walk
from onnxkit.graph.erase import sweep
from onnxkit.graph.functions import drop_uncalled
from onnxkit.graph.select import NameList, select
from onnxkit.io.copy import copy
from onnxkit.io.write import SingleFile
from onnxkit.passes.compose.merging import WHOLE
from onnxkit.report.table import spell_bytes
from onnxkit.report.weights import stored_tensors
from onnxkit.rewrite.cut import select_inputs, select_outputs
from onnxkit.shapes.facts import Facts

Stage = Sequence[ir.Node]
"""The nodes of one part. Those that only constants feed are in none, and are copied into each that needs them."""
_UNKNOWN_RANK, _UNKNOWN_TYPE = 1 << 10, 1 << 40
_MOST_ATTEMPTS = 8


def split_at(model: ir.Model, cuts: Iterable[NameList]) -> list[ir.Model]:
    """A part ends with the tensors of each cut. One of them that nothing later reads is an earlier cut."""
    pending, stages = _moving_nodes(model), list[Stage]()
    computed = {value.name or "": value for node in pending for value in node.outputs if value.name}
    ends = [[computed[it] for it in select("computed tensor of the main graph", cut, computed)] for cut in cuts]
    for cut in ends:
        before = _cone(cut, pending)
        if buried := [it for it in cut if it not in _crossing(before, set(pending) - before, model)]:
            ends.append(buried)
    for before in sorted((_cone(cut, pending) for cut in ends), key=len):
        stages.append([node for node in pending if node in before])
        pending = [node for node in pending if node not in before]
    if len(stages := [stage for stage in (*stages, pending) if stage]) < 2:
        raise OptionError("no node lies after those tensors, so there is nothing to split")
    return _parts(model, stages)


def split_by_size(model: ir.Model, limit: int) -> list[ir.Model]:
    """Into the fewest parts whose files fit, and among those with the fewest tensors crossing."""
    nodes, budget = _moving_nodes(model), limit
    spare = (SingleFile(model).size - sum(tensor.nbytes for _, tensor in stored_tensors(model))) // max(len(nodes), 1)
    moving = set(nodes)
    weights = [{**_weights(node, moving), node.outputs[0]: spare} for node in nodes]
    costs = _crossing_costs(model, nodes)
    for _ in range(_MOST_ATTEMPTS):
        for node, own in ((node, own) for node, own in zip(nodes, weights, strict=True) if sum(own.values()) > budget):
            raise OptionError(f"{walk.describe(node)} alone takes {spell_bytes(sum(own.values()))}, so no part fits")
        parts = _parts(model, [nodes[start:end] for start, end in pairwise(_cheapest_cuts(weights, costs, budget))])
        if (excess := max(SingleFile(part).size for part in parts) - limit) <= 0:
            return parts
        budget -= excess + (limit - budget)
    raise OptionError(f"no cuts were found that leave parts of {spell_bytes(limit)}")


def _moving_nodes(model: ir.Model) -> list[ir.Node]:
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


def _cone(ends: Iterable[ir.Value], nodes: Stage) -> set[ir.Node]:
    wanted, found = set(ends), set()
    for node in (node for node in reversed(nodes) if not wanted.isdisjoint(node.outputs)):
        found.add(node)
        wanted.update(walk.operands(node))
    return found


def _crossing(before: Iterable[ir.Node], after: Iterable[ir.Node], model: ir.Model) -> list[ir.Value]:
    read = {*model.graph.outputs, *(value for node in after for value in walk.operands(node))}
    return [value for node in before for value in node.outputs if value in read]


def _weights(node: ir.Node, moving: set[ir.Node]) -> dict[ir.Value, int]:
    """The bytes of what is stored for this node."""
    found, pending = {}, dict.fromkeys([node])
    for each in (queue := list(pending)):
        bodies = (body for inner in walk.subgraphs(each) for body in walk.graphs(inner))
        held = (value for body in bodies for value in walk.own_values(body))
        for value in (*walk.operands(each), *held):
            if (tensor := value.const_value or constants.tensor_of(value)) is not None:
                found[value] = tensor.nbytes
            elif (
                (source := value.producer())
                and source.graph is node.graph
                and source not in moving
                and source not in pending
            ):
                pending[source] = None
                queue.append(source)
    return found


def _crossing_costs(model: ir.Model, nodes: Stage) -> list[int]:
    """For a cut before each node, and after the last."""
    facts, changes = Facts(model.graph), [0] * (len(nodes) + 2)
    last_read = {value: index for index, node in enumerate(nodes) for value in walk.operands(node)}
    for index, value in ((index, it) for index, node in enumerate(nodes) for it in node.outputs if it in last_read):
        fact = facts[value]
        cost = _UNKNOWN_TYPE if not (fact.dtype or fact.container) else _UNKNOWN_RANK if fact.shape is None else 1
        changes[index + 1] += cost
        changes[last_read[value] + 1] -= cost
    return list(accumulate(changes))


def _cheapest_cuts(weights: Sequence[dict[ir.Value, int]], costs: Sequence[int], budget: int) -> list[int]:
    """The best way to reach each position extends the best in the window that a part may start in."""
    best, previous = [(0, 0, 0)], [0]
    window, readers, size, start = deque([0]), Counter[ir.Value](), 0, 0
    for end, own in enumerate(weights, 1):
        size += sum(count for value, count in own.items() if not readers[value])
        readers.update(own.keys())
        while size > budget:
            readers.subtract(weights[start].keys())
            size -= sum(count for value, count in weights[start].items() if not readers[value])
            start += 1
        while window[0] < start:
            window.popleft()
        impossible, parts, crossing = best[window[0]]
        best.append((impossible + costs[end] // _UNKNOWN_TYPE, parts + 1, crossing + costs[end]))
        previous.append(window[0])
        while window and best[window[-1]] >= best[end]:
            window.pop()
        window.append(end)
    cuts = [len(weights)]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return cuts[::-1]


def _parts(model: ir.Model, stages: Sequence[Stage]) -> list[ir.Model]:
    graph, parts, earlier = model.graph, [], list[ir.Value]()
    interface = json.dumps([[value.name for value in side] for side in (graph.inputs, graph.outputs)])
    unread = {value.name for value in graph.inputs if not edges.is_read(value)}
    for index, stage in enumerate(stages):
        results = _crossing(stage, (node for later in stages[index + 1 :] for node in later), model)
        results += (it for it in graph.outputs if stage is stages[-1] and it not in (*earlier, *results))
        read = {value for node in stage for value in walk.operands(node)}
        select_outputs(part := copy(model), [value.name or "" for value in results])
        spare = [value for value in part.graph.inputs if value.name in unread and not index]
        if fed := [value.name or "" for value in earlier if value in read]:
            select_inputs(part, fed)
        part.graph.inputs[:] = [value for value in part.graph.inputs if edges.is_read(value) or value in spare]
        sweep(part.graph, marks.pinned(part.graph))
        drop_uncalled(part)
        part.graph.metadata_props[WHOLE] = interface
        parts.append(part)
        earlier += results
    return parts
