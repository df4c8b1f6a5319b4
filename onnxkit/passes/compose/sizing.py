"""Chooses where to cut a model, so that its parts fit a size."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Sequence
from itertools import accumulate

import onnx_ir as ir

from onnxkit.graph import constants, edges, walk
from onnxkit.io.copy import copy
from onnxkit.rewrite.inlining import inline_all
from onnxkit.shapes.facts import Facts

Stage = Sequence[ir.Node]
"""Nodes that stay together."""
_UNKNOWN_RANK, _UNKNOWN_TYPE = 1 << 10, 1 << 40
_FUSED_ACTIVATIONS = ("Relu", "Clip")


def is_dequantize(node: ir.Node) -> bool:
    return node.op_type == "DequantizeLinear" and node.domain in ("", "com.microsoft")


def qdq_groups(nodes: Stage) -> list[Stage]:
    """Each op with the QuantizeLinear nodes that follow it, and an activation between them, in an order that runs.

    A DequantizeLinear is in none, unless the model returns its result: each reader's part gets a copy.
    """
    groups: list[list[ir.Node]] = []
    places: dict[ir.Value | None, int] = {}  # for each tensor, the group after which it can be had
    for node in nodes:
        ready = max((places.get(value, -1) for value in walk.operands(node)), default=-1)
        if is_dequantize(node) and not node.outputs[0].is_graph_output():
            place = ready
        elif _ends_group(node) and ready >= 0 and places.get(node.inputs[0]) == ready:
            groups[place := ready].append(node)
        else:
            place = len(groups)
            groups.append([node])
        places.update(dict.fromkeys(node.outputs, place))
    return list(groups)


def _ends_group(node: ir.Node) -> bool:
    if walk.op_name(node) in _FUSED_ACTIVATIONS:
        return any(reader.op_type == "QuantizeLinear" for reader in edges.readers(node.outputs[0]))
    return node.op_type == "QuantizeLinear" and bool(node.inputs)


def reads(stage: Stage, copied: Collection[ir.Node]) -> list[ir.Value]:
    """What the nodes read, with the operands of a copied node in place of its result."""
    pending, found = [value for node in stage for value in walk.operands(node)], []
    for value in pending:
        if (source := value.producer()) is not None and source in copied:
            pending += walk.operands(source)
        else:
            found.append(value)
    return found


def stored_for(group: Stage, staged: Collection[ir.Node], node_bytes: int) -> dict[ir.Value, int]:
    """The bytes that a part needs for the group: its nodes and weights, and the unstaged nodes before it."""
    found = {node.outputs[0]: node_bytes for node in group if node.outputs}
    pending, seen = list(group), set(group)
    for node in pending:
        bodies = (body for inner in walk.subgraphs(node) for body in walk.graphs(inner))
        held = (value for body in bodies for value in walk.own_values(body))
        for value in (*walk.operands(node), *held):
            source = value.producer()
            if (tensor := value.const_value or constants.tensor_of(value)) is not None:
                found[value] = tensor.nbytes
            elif source is not None and source.graph is node.graph and source not in staged and source not in seen:
                seen.add(source)
                pending.append(source)
    return found


def crossing_costs(model: ir.Model, groups: Sequence[Stage], copied: Collection[ir.Node]) -> list[int]:
    """The cost of a cut before each group, and after the last."""
    inlined = model
    if model.functions:  # inference does not enter them
        inline_all(inlined := copy(model))
    facts, twins = Facts(inlined.graph), {value.name: value for value in walk.own_values(inlined.graph)}
    made_in = {value: index for index, group in enumerate(groups) for node in group for value in node.outputs}
    last_read = {value: index for index, group in enumerate(groups) for value in reads(group, copied)}
    changes = [0] * (len(groups) + 2)
    for value in made_in.keys() & last_read.keys():
        fact = facts[twins[value.name]] if value.name in twins else None
        if fact is None or not (fact.dtype or fact.container):
            cost = _UNKNOWN_TYPE
        else:
            cost = _UNKNOWN_RANK if fact.shape is None else 1
        changes[made_in[value] + 1] += cost
        changes[last_read[value] + 1] -= cost
    return list(accumulate(changes))


def cheapest_cuts(weights: Sequence[dict[ir.Value, int]], costs: Sequence[int], budget: int) -> list[int]:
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
