"""What the ONNX specification says about an op at an opset."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from onnxkit.graph import traits, walk
from onnxkit.graph.edges import attributes

OLDEST_OPSET = 7
"""Before this, arithmetic broadcast by attributes and not by numpy's rules."""
NEWEST_OPSET = min(29, onnx.defs.onnx_opset_version())
"""The newest opset that the rules were written against. An op that changed later is left alone."""
RECENT_OPS = frozenset(
    "BitCast CausalConvWithState CumProd DequantizePacked Expm1 GeGLU GroupedMatMul LinearAttention Log1p "  # noqa: SIM905
    "LogCumSumExp Pack SwiGLU Swish TensorScatter Unpack".split()
)
"""From opset 24 on. Rules may name them even if the installed onnx is too old to know them."""


@dataclass(frozen=True)
class Schema:
    """An `OpSchema` as plain Python values, which are much faster to read."""

    raw: onnx.defs.OpSchema
    since: int
    inputs: tuple[str, ...]
    input_types: tuple[str, ...]
    """The type variable of each input, such as T."""
    required_inputs: int
    optional_inputs: frozenset[int]
    max_inputs: int
    min_outputs: int
    max_outputs: int
    attribute_types: dict[str, int]
    required_attributes: frozenset[str]
    defaults: dict[str, Any]
    allowed_types: dict[str, frozenset[str]]
    has_subgraphs: bool

    def type_variable(self, index: int) -> str:
        return self.input_types[min(index, len(self.input_types) - 1)]

    def accepts(self, index: int, dtype: ir.DataType) -> bool:
        """Whether the input at this position may be a tensor of this type."""
        variable = self.type_variable(index)
        return f"tensor({dtype.name.lower()})" in self.allowed_types.get(variable, (variable,))

    def fits(self, node: ir.Node) -> bool:
        """Whether the node has only the inputs, outputs and attributes that the schema describes."""
        inputs = node.inputs
        given = attributes(node)
        return (
            self.required_inputs <= len(inputs) <= self.max_inputs
            and self.min_outputs <= len(node.outputs) <= self.max_outputs
            and (
                None not in inputs
                or self.optional_inputs >= {position for position, value in enumerate(inputs) if value is None}
            )
            and self.required_attributes <= given.keys()
            and (not given or all(map(self._takes, given.values())))
        )

    def _takes(self, attribute: ir.Attr) -> bool:
        return self.attribute_types.get(attribute.name) == attribute.type and not attribute.is_ref()


@cache
def schema(op_type: str, opset: int, domain: str = "") -> Schema | None:
    """The op's schema, or None when the installed onnx does not define it at this opset."""
    if not 0 < opset <= (1 << 20 if domain else onnx.defs.onnx_opset_version()):
        return None
    if not onnx.defs.has(op_type, opset, domain):
        return None
    raw = onnx.defs.get_schema(op_type, opset, domain)
    if raw.deprecated:
        return None
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    return Schema(
        raw=raw,
        since=raw.since_version,
        inputs=tuple(formal.name for formal in raw.inputs),
        input_types=tuple(formal.type_str for formal in raw.inputs),
        required_inputs=raw.min_input,
        optional_inputs=frozenset(index for index, formal in enumerate(raw.inputs) if formal.option == optional),
        max_inputs=raw.max_input,
        min_outputs=raw.min_output,
        max_outputs=raw.max_output,
        attribute_types={name: _number(item.type) for name, item in raw.attributes.items()},
        required_attributes=frozenset(name for name, item in raw.attributes.items() if item.required),
        defaults={
            name: ir.serde.deserialize_attribute(item.default_value).value
            for name, item in raw.attributes.items()
            if item.default_value.type
        },
        allowed_types={item.type_param_str: frozenset(item.allowed_type_strs) for item in raw.type_constraints},
        has_subgraphs=any(_number(item.type) == onnx.AttributeProto.GRAPH for item in raw.attributes.values()),
    )


def _number(kind: Any) -> int:
    return int(kind)


def understood(node: ir.Node, opset: int) -> Schema | None:
    """The schema of a standard node whose meaning is certain, which is what built-in rules need."""
    if node.domain or node.overload:
        return None
    found = schema(node.op_type, opset)
    if found is None or found.since > NEWEST_OPSET or not found.fits(node):
        return None
    return found if opset >= OLDEST_OPSET or node.op_type in ("Constant", "Identity") else None


def draws_random_numbers(node: ir.Node) -> bool:
    """Whether this node itself may, leaving its subgraphs aside."""
    op_type = node.op_type
    training_dropout = op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None
    return (op_type in traits.RANDOM_OPS or training_dropout) and not node.domain


def is_deterministic(node: ir.Node, opset: int) -> bool:
    """Whether equal inputs are known to give equal outputs. An unknown op might be random."""
    if draws_random_numbers(node) or understood(node, opset) is None:
        return False
    return all(is_deterministic(inner, opset) for body in walk.subgraphs(node) for inner in body)
