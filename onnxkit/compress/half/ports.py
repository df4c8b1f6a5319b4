"""Which of a node's float32 inputs and outputs can change type, according to its schema and the target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.graph import edges, schemas, traits, walk
from onnxkit.shapes.facts import Facts
from onnxkit.targets.target import Target

Types = Mapping[ir.Value, ir.DataType | None]
"""The element type of each value, sequences and optionals included."""

YIELDS_INDICES = "it yields shapes, indices or positions"
TAKES_ANY_TYPE = traits.SIZE_OPS | {"Cast"}
_EXACT_OPERANDS = frozenset({"scales", "roi", "indices", "depth", "split", "start", "limit", "delta"})
_RETYPED_OPS = frozenset({"Cast", "Constant", "ConstantOfShape", "SequenceEmpty", "Optional"})
"""An attribute sets their type. Other such ops generate data, which few runtimes can do in half precision."""
_GENERATORS = traits.RANDOM_OPS | {"EyeLike", "MelWeightMatrix"}
"""Their result has a type variable of its own, which may follow that of an input all the same."""
_TYPE_ATTRIBUTES = frozenset({"dtype", "output_dtype", "output_datatype", "to", "sparse_value"})
_CONTAINERS = {"sequence_type": "seq({})", "optional_type": "optional({})"}
_RUNTIME_OPS: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "SimplifiedLayerNormalization": ((), (1,)),
    "com.microsoft::SkipLayerNormalization": ((), (1, 2)),
    "com.microsoft::SkipSimplifiedLayerNormalization": ((), (1, 2)),
    "com.microsoft::GroupQueryAttention": ((12, 13), ()),
    **{
        f"com.microsoft::{op}": ((), ())
        for op in (
            *("Attention", "MultiHeadAttention", "RotaryEmbedding", "EmbedLayerNormalization", "FusedMatMul"),
            *("MatMulNBits", "GatherBlockQuantized"),
            *("Gelu", "BiasGelu", "FastGelu", "QuickGelu"),
        )
    },
}
"""onnxruntime's own ops have no schema in onnx. These take half types, but for the inputs and outputs listed."""


@dataclass(frozen=True)
class Ports:
    """The float32 inputs and outputs that change type together. The others stay."""

    inputs: Sequence[int] = ()
    outputs: Sequence[int] = ()
    obstacle: str | None = None
    """Why none of them can change."""


def schema_of(facts: Facts, node: ir.Node) -> schemas.Schema | None:
    found = schemas.schema(node.op_type, facts.opsets.get(node.domain, 0), node.domain)
    return found if found is not None and found.fits(node) else None


def output_variable(schema: schemas.Schema, index: int) -> str:
    formals = schema.raw.outputs
    return formals[min(index, len(formals) - 1)].type_str


def exact_operands(facts: Facts, node: ir.Node) -> list[int]:
    """The inputs that are positions, sizes or quantisation scales, for which a near value will not do."""
    if (schema := schema_of(facts, node)) is None or not schema.inputs:
        return []
    names = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in range(len(node.inputs))]
    return [index for index, name in enumerate(names) if name in _EXACT_OPERANDS or name.endswith("_scale")]


def ports(facts: Facts, types: Types, node: ir.Node, half: ir.DataType, target: Target) -> Ports:
    op, schema = walk.op_name(node), schema_of(facts, node)
    inputs = [index for index, value in enumerate(node.inputs) if value and types[value] == ir.DataType.FLOAT]
    outputs = [index for index, value in enumerate(node.outputs) if value.name and types[value] == ir.DataType.FLOAT]
    if op in TAKES_ANY_TYPE:
        inputs = []
    elif any(value is not None and types[value] is None for value in node.inputs):
        return Ports(obstacle="an operand's type is unknown")
    if not _target_runs(target, op, half, facts.opset):
        return Ports(obstacle=f"target {target.name} does not run it in {half.name.lower()}")
    if any(edges.is_read(value) and types[value] is None for value in node.outputs):
        return Ports(obstacle="a result's type is unknown" if schema else "the op is unknown")
    if schema is None:
        if op not in _RUNTIME_OPS:
            return Ports(obstacle="the op is unknown")
        fixed_inputs, fixed_outputs = _RUNTIME_OPS[op]
        return Ports(_without(inputs, fixed_inputs), _without(outputs, fixed_outputs))
    exact = [index for index in exact_operands(facts, node) if index in inputs]
    if obstacle := _obstacle(node, has_exact_operands=bool(exact)):
        return Ports(obstacle=obstacle)
    inputs, outputs = _allowed(facts, schema, node, _without(inputs, exact), outputs, half)
    if not inputs and not outputs:
        return Ports(obstacle=f"the op takes no {half.name.lower()} at opset {facts.opset}")
    return Ports(inputs, outputs)


def _without(positions: Sequence[int], fixed: Sequence[int]) -> list[int]:
    return [index for index in positions if index not in fixed]


def _obstacle(node: ir.Node, has_exact_operands: bool) -> str | None:
    """Why a node must stay float32 although its schema would allow a half type."""
    op = node.op_type
    if op == "BitCast" or walk.subgraphs(node):
        return "it depends on the exact type"
    if has_exact_operands and ("Quantize" in op or op == "Range"):
        return YIELDS_INDICES if op == "Range" else "quantisation needs exact scales"
    if op in _GENERATORS or _has_fixed_type(node):
        return "it generates data"
    if op.startswith("Scatter") and node.attributes.get_string("reduction", "none") != "none":
        return "onnxruntime cannot accumulate it in half precision"
    return None


def _has_fixed_type(node: ir.Node) -> bool:
    given = _TYPE_ATTRIBUTES.intersection(edges.attributes(node))
    return "sparse_value" in given or (bool(given) and node.op_type not in _RETYPED_OPS)


def takes(facts: Facts, schema: schemas.Schema, variable: str, value: ir.Value | None, half: ir.DataType) -> bool:
    """Whether a type variable allows the value in the half type. It may allow a tensor, but no sequence of them."""
    spelled, container = "{}", None if value is None else facts[value].container
    while container is not None and (kind := container.WhichOneof("value")) in _CONTAINERS:
        spelled, container = spelled.format(_CONTAINERS[kind]), getattr(container, kind).elem_type
    return spelled.format(f"tensor({half.name.lower()})") in schema.allowed_types.get(variable, ())


def _allowed(
    facts: Facts, schema: schemas.Schema, node: ir.Node, inputs: list[int], outputs: list[int], half: ir.DataType
) -> tuple[list[int], list[int]]:
    """The positions of the inputs and outputs that the schema allows in the half type."""

    def allows(variable: str, value: ir.Value | None) -> bool:
        return takes(facts, schema, variable, value, half)

    own_inputs = [index for index in inputs if allows(schema.type_variable(index), node.inputs[index])]
    own_outputs = [index for index in outputs if allows(output_variable(schema, index), node.outputs[index])]
    # A sequence and its elements have a variable each, although they share a type.
    if node.op_type in _RETYPED_OPS or "Sequence" in node.op_type or "Optional" in node.op_type:
        return (inputs, outputs) if (own_inputs, own_outputs) == (inputs, outputs) else ([], [])
    changing = {schema.type_variable(index) for index in own_inputs}
    return own_inputs, [index for index in own_outputs if output_variable(schema, index) in changing]


def _target_runs(target: Target, op: str, half: ir.DataType, opset: int) -> bool:
    """A table that names the type nowhere, as onnxruntime's names no bfloat16, leaves the choice to the schemas."""
    if target.runs(op, half, opset) or not target.runs(op, ir.DataType.FLOAT, opset):
        return True
    return not any(half in (kernel.dtypes or ()) for kernel in target.kernels.values())
