"""What `--keep-fp32` names."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxkit.compress.half.plan import Plan
from onnxkit.graph import constants, edges, marks, walk
from onnxkit.graph.select import matching, select, split_names

_MARK = f"{marks.INHERITED}keep_fp32"
_REASON = "--keep-fp32"


def mark(model: ir.Model, given: Sequence[str]) -> None:
    """Mark the nodes, so that whatever replaces them is kept too. An input or output keeps only its own type."""
    values = [it for root in walk.roots(model) for graph in walk.graphs(root) for it in walk.own_values(graph)]
    labels = {node: (node.name, node.op_type, walk.op_name(node)) for node in walk.model_nodes(model)}
    known = dict.fromkeys(
        filter(None, [*(value.name for value in values), *(it for each in labels.values() for it in each)])
    )
    names, interface = (
        set(select("input, output, node or op type", given, known)),
        {*model.graph.inputs, *model.graph.outputs},
    )
    nodes = [node for node in labels if names.intersection(labels[node])]
    for value in (value for value in values if value.name in names and value not in interface):
        producer = value.producer()
        nodes += edges.readers(value) if producer is None or constants.tensor_of(value) is not None else [producer]
    for node in nodes:
        for kept in edges.readers(node.outputs[0]) if node.op_type == "Constant" and node.outputs else [node]:
            kept.metadata_props[_MARK] = "1"


def keep_marked(plan: Plan, given: Sequence[str]) -> None:
    """With the inputs and outputs that are named, and the nodes of a named op that the rules have made since."""
    units = plan.units
    ports = [*units.inputs.items(), *units.outputs.items()]
    known = {*(value.name or "" for value, _ in ports), *(unit.op for unit in units if unit.node)}
    names = {name for pattern in split_names(given, known) for name in matching(pattern, known)}
    plan.keep((unit for value, unit in ports if value.name in names), _REASON)
    plan.keep((it for it in units if it.node and (_MARK in it.node.metadata_props or it.op in names)), _REASON)
