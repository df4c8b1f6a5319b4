"""What `--keep-fp32` names."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxkit.compress.half.plan import HalfPlan
from onnxkit.graph import constants, edges, marks, walk
from onnxkit.graph.select import matching, select, split_names

_MARK = f"{marks.INHERITED}keep_fp32"
_REASON = "--keep-fp32"


def mark(model: ir.Model, given: Sequence[str]) -> None:
    """Mark the nodes, so that whatever replaces them is kept too. An input or output keeps only its own type."""
    values = [value for root in walk.roots(model) for graph in walk.graphs(root) for value in walk.own_values(graph)]
    labels = {node: (node.name, node.op_type, walk.op_name(node)) for node in walk.model_nodes(model)}
    all_names = [*(value.name for value in values), *(label for own in labels.values() for label in own)]
    names = set(select("input, output, node or op type", given, dict.fromkeys(filter(None, all_names))))
    interface = {*model.graph.inputs, *model.graph.outputs}
    nodes = [node for node in labels if names.intersection(labels[node])]
    for value in (value for value in values if value.name in names and value not in interface):
        producer = value.producer()
        nodes += edges.readers(value) if producer is None or constants.tensor_of(value) is not None else [producer]
    for node in nodes:
        is_constant = node.op_type == "Constant" and node.outputs
        for kept in edges.readers(node.outputs[0]) if is_constant else [node]:
            kept.metadata_props[_MARK] = "1"


def keep_marked(plan: HalfPlan, given: Sequence[str]) -> None:
    """Keep the marked nodes, the named inputs and outputs, and nodes of a named op that rules have made since."""
    units = plan.units
    ports = [*units.inputs.items(), *units.outputs.items()]
    known = {*(value.name or "" for value, _ in ports), *(unit.op for unit in units if unit.node)}
    names = {name for pattern in split_names(given, known) for name in matching(pattern, known)}
    plan.keep((unit for value, unit in ports if value.name in names), _REASON)
    plan.keep(
        (unit for unit in units if unit.node and (_MARK in unit.node.metadata_props or unit.op in names)), _REASON
    )
