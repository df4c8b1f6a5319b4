"""Recognises a weight that the branches of an If use alike, as those of a merged decoder do.

A rule that rewrites it in one branch will do so in the other. The two results are then equal, and are merged again.
"""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from onnxkit.graph import constants, edges, identity, traits
from onnxkit.shapes.facts import Facts

_MAY_FOLD = ("Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization")
_LONGEST_PATH = 8


def is_mirrored(facts: Facts, weight: ir.Value) -> bool:
    readers = [node for node in dict.fromkeys(edges.readers(weight)) if node.graph is not None]
    if len(readers) != 2 or readers[0].graph is readers[1].graph:
        return False
    one, other = (facts.owners.get(node.graph) if node.graph is not None else None for node in readers)
    return one is not None and one is other and _surroundings(readers[0]) == _surroundings(readers[1])


def _surroundings(reader: ir.Node) -> list[Hashable]:
    """The node, and the arithmetic with constants that comes just before and after it."""
    sources = (value.producer() for value in reader.inputs if value is not None)
    nodes = [source for source in sources if source is not None and _may_fold(source)]
    nodes.append(reader)
    node = reader
    for _ in range(_LONGEST_PATH):
        if not node.outputs or edges.use_count(node.outputs[0]) != 1:
            break
        if _may_fold(node := next(edges.readers(node.outputs[0]))):
            nodes.append(node)
        elif node.op_type not in traits.VIEW_OPS:
            break
    held = ([constants.tensor_of(value) for value in node.inputs if value is not None] for node in nodes)
    return [
        (identity.op_key(node), *map(identity.stored_key, filter(None, each)))
        for node, each in zip(nodes, held, strict=True)
    ]


def _may_fold(node: ir.Node) -> bool:
    return node.op_type in _MAY_FOLD and any(
        value is not None and constants.tensor_of(value) is not None for value in node.inputs
    )
