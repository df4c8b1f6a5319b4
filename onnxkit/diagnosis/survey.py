"""Tries one node of each kind by itself, many side by side in one model, to find all the kinds that fail."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

import onnx_ir as ir

from onnxkit.diagnosis.specimen import Specimen
from onnxkit.diagnosis.trial import EngineTrials, Symptom
from onnxkit.graph import traits, walk
from onnxkit.targets.kinds import Kind, holds_sizes, kind_of
from onnxkit.targets.limits import Objection


def survey(
    specimen: Specimen, trials: EngineTrials, sought: Objection, known: Container[Kind]
) -> Iterator[tuple[ir.Node, Symptom | None]]:
    """The first node of each kind that is not `known`, with what is amiss when it stands alone."""
    firsts: dict[Kind, ir.Node] = {}
    for node in filter(lambda node: _can_stand_alone(specimen, node), specimen.model.graph):
        if (kind := kind_of(specimen.facts, node)) not in known:
            firsts.setdefault(kind, node)
    if firsts:
        yield from _halving(specimen, trials, sought, list(firsts.values()))


def _can_stand_alone(specimen: Specimen, node: ir.Node) -> bool:
    """A node on sizes or weights alone would be folded, and one of a Q/DQ pair goes with the op beside it."""
    facts = specimen.facts
    reads_data = any(value in specimen.fed and not holds_sizes(facts, value) for value in walk.operands(node))
    gives_data = bool(node.outputs) and not holds_sizes(facts, node.outputs[0]) and not facts[node.outputs[0]].container
    return reads_data and gives_data and node.op_type not in traits.PAIR_OPS


def _with_pairs(specimen: Specimen, node: ir.Node) -> list[ir.Node]:
    before = [value.producer() for value in walk.operands(node)]
    after = [reader for value in node.outputs for reader in specimen.readers.get(value, ())]
    dequantizers = [other for other in before if other is not None and other.op_type == "DequantizeLinear"]
    return [*dequantizers, node, *(other for other in after if other.op_type == "QuantizeLinear")]


def _halving(
    specimen: Specimen, trials: EngineTrials, sought: Objection, nodes: Sequence[ir.Node]
) -> Iterator[tuple[ir.Node, Symptom | None]]:
    together = specimen.side_by_side([_with_pairs(specimen, node) for node in nodes])
    symptom = trials.symptom(together, sought)
    if symptom is None or len(nodes) == 1:
        yield from ((node, symptom) for node in nodes)
        return

    suspects = _suspects(nodes, symptom)
    if 0 < len(suspects) < len(nodes):
        yield from ((node, None) for node in nodes if node not in suspects)
        halves = [[node] for node in suspects]
    else:
        halves = [list(nodes[: len(nodes) // 2]), list(nodes[len(nodes) // 2 :])]
    for half in halves:
        yield from _halving(specimen, trials, sought, half)


def _suspects(nodes: Sequence[ir.Node], symptom: Symptom) -> list[ir.Node]:
    """The nodes whose own outputs were wrong. Each name there ends in the number of its part."""
    numbers = {name.rpartition("#")[2] for name in symptom.differences}
    return [node for number, node in enumerate(nodes) if str(number) in numbers]
