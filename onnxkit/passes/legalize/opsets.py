"""Chooses the opsets at which to lower a model. Many engines lack only the newest version of an op."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnxkit.graph import schemas, walk
from onnxkit.targets.target import Target

_WIDELY_READ = (20, 18, 17, 13, 11)
_OLDEST_CHOSEN = 11
_FOR_MODELS_WITHOUT = 17
_BUILDING_BLOCKS = (
    "Cast",
    "Concat",
    "Conv",
    "Gather",
    "Reshape",
    "Shape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
"""Ops that most lowerings need."""


def opset_of(model: ir.Model) -> int:
    """A model of other domains' ops alone may import none, and is lowered at one that most engines read."""
    return model.opset_imports.get("", _FOR_MODELS_WITHOUT)


def first_choice(model: ir.Model, illegal: Collection[ir.Node], target: Target) -> int:
    """The opset nearest to the model's own at which the target has the most of its ops."""
    own = opset_of(model)
    if not illegal:
        return own
    ops = {node.op_type for node in walk.model_nodes(model) if not node.domain}

    def lacking(ops: Collection[str], opset: int) -> int:
        return sum(target.lacks_version(op, opset) for op in ops)

    if not lacking({*(node.op_type for node in illegal), *_BUILDING_BLOCKS}, own):
        return own
    opsets = {own, *range(_OLDEST_CHOSEN, max(own, _WIDELY_READ[0]) + 1)}
    return min(opsets, key=lambda opset: (lacking(ops, opset), lacking(_BUILDING_BLOCKS, opset), abs(opset - own)))


def further_choices(own: int) -> list[int]:
    """What to try if nodes are left: the model's own, and then the ones that most engines read."""
    return [own, *sorted(_WIDELY_READ, key=lambda opset: (opset > own, abs(opset - own)))]


def changes_any(ops: Collection[str], tried: Collection[int], opset: int) -> bool:
    """Whether one of these ops has a version at this opset that it had at none of the others."""

    def version(op: str, opset: int) -> int | None:
        schema = schemas.schema(op, opset)
        return None if schema is None else schema.since

    return any(version(op, opset) not in {version(op, other) for other in tried} for op in ops)


def missing_at(model: ir.Model, opset: int) -> tuple[str, ...]:
    """The model's standard ops that this opset does not have."""
    ops = dict.fromkeys(node.op_type for node in walk.model_nodes(model) if not node.domain)
    return tuple(op for op in ops if schemas.schema(op, opset_of(model)) and not schemas.schema(op, opset))
