"""Matches the nodes of a model with those of an export of the same module at another size."""

from __future__ import annotations

from typing import NoReturn

import onnx_ir as ir

from onnxkit.graph import edges, identity, walk
from onnxkit.graph.tensors import shape_of
from onnxkit.passes.edit.dynamic.exports import MOST_FORMULAS, OtherExport, stored_tensor
from onnxkit.shapes.facts import Facts

_SIZE_ATTRIBUTES = {
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), ("kernel_shape", "strides", "pads")),
    "Conv": ("pads",),
    "Slice": ("starts", "ends"),
    "Split": ("split",),
    "Pad": ("pads",),
}
"""By op, the attributes that may differ between exports."""


class Twins:
    """The node of an export that answers to each of the model's, found from the outputs upwards.

    What the data passes through must be alike. What is computed from constants and sizes need not be, since exporters
    fold and share that as the numbers allow.
    """

    def __init__(self, model: ir.Model, export: OtherExport, facts: Facts) -> None:
        self.export, self.facts = export, facts
        self.nodes: dict[ir.Node, ir.Node] = {}
        self._data = walk.data_values(model) | walk.data_values(export.model)
        pending = list(zip(model.graph.outputs, export.model.graph.outputs, strict=True))
        done = set()
        while pending:
            if (pair := pending.pop()) not in done:
                done.add(pair)
                pending += self._match(*map(_behind_identities, pair))

    def _match(self, ours: ir.Value, theirs: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
        """Match the producers of two values, and return the operands that then answer to each other."""
        node = ours.producer()
        twin = theirs.producer()
        is_data = ours in self._data or theirs in self._data
        own, other = stored_tensor(ours), stored_tensor(theirs)
        if own is not None and other is not None:
            is_weight = own.size > MOST_FORMULAS and shape_of(own) == shape_of(other)
            if is_weight and identity.tensor_key(own) != identity.tensor_key(other):
                self.export.refuse(f"has other weights: {ours.name!r} differs")
            return []
        if node is None and twin is None and (ours in self._data) == (theirs in self._data):
            return []
        if node is None or twin is None or _outline(node) != _outline(twin) or ours.index() != theirs.index():
            if is_data:
                one, other_one = _origin(ours), _origin(theirs)
                self._refuse(f"its {one} has other operands" if one == other_one else f"it has {other_one} for {one}")
            return []
        if node in self.nodes:
            return []
        if (name := _other_attribute(node, twin)) is not None:
            if is_data:
                self._refuse(f"the attribute {name!r} of {walk.describe(node)} differs")
            return []
        self.nodes[node] = twin
        pairs = zip(_sources(node), _sources(twin), strict=True)
        return [(one, other) for one, other in pairs if one is not None and other is not None]

    def _refuse(self, reason: str) -> NoReturn:
        self.export.refuse(f"is another model, or one whose graph changes with the size: {reason}")


def _behind_identities(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and walk.op_name(node) == "Identity" and node.inputs[0] is not None:
        value = node.inputs[0]
    return value


def _sources(node: ir.Node) -> list[ir.Value | None]:
    return [*node.inputs, *(value for body in identity.bodies_by_name(node) for value in body.outputs)]


def _outline(node: ir.Node) -> object:
    return walk.op_name(node), len(node.outputs), [value is None for value in _sources(node)]


def _origin(value: ir.Value) -> str:
    node = value.producer()
    return repr(value.name) if node is None else walk.describe(node)


def _other_attribute(node: ir.Node, twin: ir.Node) -> str | None:
    ours, theirs = edges.attributes(node), edges.attributes(twin)
    for name in sorted(ours.keys() | theirs.keys()):
        if name in _SIZE_ATTRIBUTES.get(walk.op_name(node), ()):
            continue
        if name not in ours or name not in theirs:
            return name
        is_body = ours[name].type == ir.AttributeType.GRAPH
        if not is_body and identity.attribute_key(ours[name]) != identity.attribute_key(theirs[name]):
            return name
    return None
