"""What a target or an engine makes of a model as it is, and what would be left of that after `slim`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxkit.diagnosis.trial import Symptom
from onnxkit.errors import OptionError
from onnxkit.graph import walk
from onnxkit.io.copy import copy
from onnxkit.passes.legalize import opsets
from onnxkit.passes.legalize.adviser import Adviser
from onnxkit.passes.legalize.attempt import Attempt
from onnxkit.passes.legalize.feeds import feeds_of_model
from onnxkit.passes.legalize.leftovers import IllegalNode, name_of, predicted_partitions
from onnxkit.passes.legalize.legalization import dynamic_size_advice
from onnxkit.passes.legalize.search import LegalitySearch
from onnxkit.passes.legalize.summary import as_data, basis_of, grouped, spell_partitions, spell_symptom
from onnxkit.passes.protocol import Context
from onnxkit.passes.rewrite import Rewrite
from onnxkit.report.section import Section
from onnxkit.rewrite import Settings
from onnxkit.targets.audit import illegal_nodes
from onnxkit.targets.limits import Limit
from onnxkit.verify.reference import VerificationOptions


@dataclass(frozen=True)
class _Objections:
    nodes: dict[ir.Node, Limit]
    partitions: int | None
    symptom: Symptom | None = None


def outlook(model: ir.Model, settings: Settings, adviser: Adviser | None, conditions: VerificationOptions) -> Section:
    """The section that `inspect` shows. An engine is asked only about the model as it is."""
    target, advice = settings.target, dynamic_size_advice(model, settings.target)
    if adviser is None:
        limits = illegal_nodes(model, target)
        found = _Objections(limits, 0 if advice else predicted_partitions(model, limits))
    elif advice is None:
        found = _asked(model, adviser, conditions)
    else:
        raise OptionError(advice)

    left = _left_after_slim(model, settings, adviser, conditions) if found.nodes else []
    obstacles = {node.name: node.why_left for node in left}
    nodes = [
        IllegalNode(name_of(node), walk.op_name(node), limit, obstacles.get(name_of(node)))
        for node, limit in found.nodes.items()
    ]
    judge = target.name if adviser is None else adviser.engine.name
    lines = [f"{spell_partitions(found.partitions)}, {basis_of(target, adviser) or 'since it takes every standard op'}"]
    if found.symptom is not None and not nodes:
        lines.append(spell_symptom(judge, found.symptom))
    if nodes:
        proviso = "" if adviser is None else f", if {judge} takes the nodes that replace the others"
        lines.append(f"illegal nodes: {len(nodes)} now, and {len(left) or 'none'} after slim{proviso}")
    if advice is not None:
        lines.append(advice)

    lines += [f"  {line}; slim {_remedy(group[0])}" for line, group in grouped([*nodes, *_new_among(left, nodes)])]
    data = {
        "name": target.name,
        "engine": adviser and adviser.engine.name,
        "partitions": found.partitions,
        "illegal": [as_data(node) for node in nodes],
        "left": [as_data(node) for node in left],
    }
    return Section("target", f"Target {judge}", lines, data=data)


def _asked(model: ir.Model, adviser: Adviser, conditions: VerificationOptions) -> _Objections:
    hearing = adviser.hear(model, feeds_of_model(model, conditions), conditions.runtime)
    limits = {culprit.name: culprit.limit for culprit in adviser.culprits(hearing)}
    nodes = {node: limits[node.name] for node in walk.model_nodes(hearing.specimen.model) if node.name in limits}
    return _Objections(nodes, hearing.answer.partitions, hearing.answer.symptom)


def _left_after_slim(
    model: ir.Model, settings: Settings, adviser: Adviser | None, conditions: VerificationOptions
) -> Sequence[IllegalNode]:
    model, context = copy(model), Context(conditions)
    Rewrite(settings).run(model, context)
    first = Attempt(settings, opsets.opset_of(model), stores=None)
    if adviser is not None:
        first = adviser.informed(first)
    return LegalitySearch(model, first, context, keeps_opset=False).by_table().left


def _new_among(left: Sequence[IllegalNode], known: Sequence[IllegalNode]) -> list[IllegalNode]:
    """The nodes that are left under a name that the model does not have yet."""
    names = {node.name for node in known}
    return [replace(node, obstacle=node.why_left) for node in left if node.name not in names]


def _remedy(node: IllegalNode) -> str:
    return "lowers or removes it" if node.obstacle is None else f"leaves it: {node.obstacle}"
