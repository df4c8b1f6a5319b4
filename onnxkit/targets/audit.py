"""Finds the nodes of a model that a target does not run."""

from __future__ import annotations

from onnxkit.graph import walk
from onnxkit.shapes.facts import Facts
from onnxkit.targets.target import Target, data_input


def rejections(facts: Facts, target: Target) -> list[str]:
    if target.runs_other_standard_ops:
        return []
    typed = ((node, (data := data_input(node)) and facts[data].dtype) for node in walk.nodes(facts.root))
    return [walk.describe(node) for node, dtype in typed if not target.runs(walk.op_name(node), dtype, facts.opset)]
