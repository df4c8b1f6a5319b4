"""Finds the nodes of a model that are illegal for a target."""

from __future__ import annotations

import onnx_ir as ir

from onnxkit.graph import walk
from onnxkit.shapes.facts import Facts
from onnxkit.targets.limits import Limit
from onnxkit.targets.target import Target


def illegal_nodes(model: ir.Model, target: Target) -> dict[ir.Node, Limit]:
    """Each with the limit that it breaks. The bodies of subgraphs and functions count too."""
    found = {}
    for root in walk.roots(model) if target.limits else ():
        facts = Facts(root, is_function=root is not model.graph)
        for node in walk.nodes(root):
            if (limit := target.limit_on(facts, node)) is not None:
                found[node] = limit
    return found
