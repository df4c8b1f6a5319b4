"""The one model of layers: nodes with a constant weight, and how their channels lie in it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import inputs, permutation
from onnxkit.graph import constants, edges, tensors, traits, walk
from onnxkit.graph.tensors import Array, Tensor
from onnxkit.rewrite import Builder

Kind: TypeAlias = Literal["matmul", "conv", "deconv", "norm", "embedding", "recurrent", "stack"]
"""A stack is a product with several matrices at once, such as one for each head."""

NORMS = ("LayerNormalization", "RMSNormalization", "BatchNormalization", "InstanceNormalization")
"""The norms that have one scale for each channel at every opset."""
_PLAIN_KINDS: dict[str, Kind] = {
    "MatMul": "matmul",
    "Gemm": "matmul",
    "Conv": "conv",
    "ConvTranspose": "deconv",
    "Gather": "embedding",
    **dict.fromkeys(NORMS, "norm"),
}
_KINDS: dict[str, Kind] = {**_PLAIN_KINDS, "FusedMatMul": "matmul", **dict.fromkeys(traits.RECURRENT_OPS, "recurrent")}
_WEIGHT_POSITIONS = {"embedding": (0,), "recurrent": (1, 2)}
"""All other kinds have their weight second."""


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    """The name of its node, or else of its result."""
    op: str
    attributes: Mapping[str, ir.Attr]
    input: ir.Value
    weight: ir.Value
    tensor: Tensor
    bias: ir.Value | None
    result: ir.Value
    transposed: bool = False
    """Whether the weight is a matrix that is stored with its output channels last."""
    groups: int = 1
    input_rank: int | None = None
    dtype: ir.DataType | None = None
    """The type that it computes in, which is not the weight's if that is cast."""
    position: int = 1
    """The weight's position among the node's inputs."""
    is_nested: bool = False
    """Whether it is in the body of an If, a Loop or a Scan."""

    @property
    def kind(self) -> Kind:
        return "stack" if self.op == "MatMul" and len(self.tensor.shape) > 2 else _KINDS[self.op]

    @property
    def result_name(self) -> str:
        """The name that finds the layer's node in any copy of the model."""
        return self.result.name or ""

    @property
    def shape(self) -> tuple[int, ...]:
        """The weight's shape, as [output channels, input channels of a group, ...]. A table's rows are channels."""
        stored = tensors.shape_of(self.tensor)
        if self.kind == "deconv":
            return stored[1] * self.groups, stored[0] // self.groups, *stored[2:]
        if self.kind == "recurrent":
            return stored[0] * stored[1], stored[2]
        if self.kind == "stack":
            return self.tensor.size // stored[-2], stored[-2]
        return stored[::-1] if self.transposed else stored

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The weight has a row for each output channel, or for each input channel if that is how it is stored."""
        stored = tensors.shape_of(self.tensor)
        rows = {"deconv": stored[0], "stack": math.prod(stored[:-1])}.get(self.kind, self.shape[0])
        return rows, self.tensor.size // rows

    @property
    def node(self) -> ir.Node:
        node = self.result.producer()
        assert node is not None
        return node

    def setting(self, name: str, default: Any) -> Any:
        return self.attributes[name].value if name in self.attributes else default

    @property
    def depth(self) -> int:
        """How many weights each output channel has."""
        return math.prod(self.shape[1:])

    @property
    def input_channels(self) -> int:
        return self.shape[1] * self.groups

    @property
    def axis(self) -> int:
        """The axis of the channels in the result."""
        return -1 if self.op in ("MatMul", "FusedMatMul", "LayerNormalization", "RMSNormalization") else 1

    def weights(self) -> Array:
        """The weights in the layout of `shape`, for any kind but a transposed convolution or a stack."""
        array = self.tensor.numpy()
        return array.T if self.transposed else array

    def matrix(self) -> Array:
        """The weights in float32, and of `matrix_shape`."""
        return self.weights().reshape(self.matrix_shape).astype(np.float32, copy=False)

    def operand(self, matrix: Array) -> Array:
        """Such a matrix in the layout and the type that the node reads."""
        if self.kind == "matmul":
            matrix = matrix if self.setting("transB", 0) else matrix.T
        shape = matrix.shape if self.kind in ("matmul", "embedding") else tensors.shape_of(self.tensor)
        return np.ascontiguousarray(matrix.reshape(shape), (self.dtype or self.tensor.dtype).numpy())

    def along_outputs(self, factors: Array) -> Array:
        """One factor for each output channel, arranged to broadcast against the stored weight."""
        return self._spread(factors, is_grouped=self.kind == "deconv")

    def along_inputs(self, factors: Array) -> Array:
        """One factor for each input channel, arranged to broadcast against the stored weight."""
        return self._spread(factors, is_grouped=self.kind != "deconv")

    def _spread(self, factors: Array, is_grouped: bool) -> Array:
        """One side's channels lie along the first axis. The other's lie along the second, a group at a time."""
        stored = tensors.shape_of(self.tensor)
        rows = factors.reshape(self.groups, -1) if is_grouped else factors.reshape(-1, 1)
        if is_grouped and self.groups > 1:
            rows = np.repeat(rows, stored[0] // self.groups, 0)
        return rows.T if self.transposed else rows.reshape(rows.shape[: len(stored)] + (1,) * (len(stored) - 2))


def layer_at(b: Builder, node: ir.Node) -> Layer | None:
    """The layer of a standard op that reads its weight as it is stored."""
    if node.op_type not in _PLAIN_KINDS or b.schema(node) is None:
        return None
    (position,) = _weight_positions(node)
    layer = _layer(b, node, position, sees_through=False)
    return None if layer is None or layer.kind == "stack" else layer


def layers_at(b: Builder, node: ir.Node) -> list[Layer]:
    """The node's layers, also for stacks, recurrent and fused ops, and a weight that is cast or transposed first."""
    if walk.op_name(node) == "com.microsoft::FusedMatMul":
        if any(attribute.value for name, attribute in b.attributes(node).items() if name.startswith("transBatch")):
            return []
    elif node.op_type not in _KINDS or b.schema(node) is None:
        return []
    found = (_layer(b, node, position, sees_through=True) for position in _weight_positions(node))
    return [layer for layer in found if layer is not None]


def _weight_positions(node: ir.Node) -> tuple[int, ...]:
    return _WEIGHT_POSITIONS.get(_KINDS[node.op_type], (1,))


def _layer(b: Builder, node: ir.Node, position: int, sees_through: bool) -> Layer | None:
    kind, operands = _KINDS[node.op_type], inputs(node)
    weight, is_flipped = _stored_weight(b, operands[position], kind) if sees_through else (operands[position], False)
    tensor = b.tensor(weight)
    if tensor is None or not tensor.size:
        return None
    reads_outputs_last = kind == "matmul" and len(tensor.shape) == 2 and not b.attribute(node, "transB")
    data = operands[1 if kind == "embedding" else 0]
    result = next((value for value in node.outputs if value.name), node.outputs[0])
    layer = Layer(
        name=node.name or result.name or "",
        op=node.op_type,
        attributes=b.attributes(node),
        input=data,
        weight=weight,
        tensor=tensor,
        bias=None if kind == "recurrent" else next(iter(operands[2:]), None),
        result=result,
        transposed=reads_outputs_last != is_flipped,
        groups=b.attribute(node, "group", 1),
        input_rank=b.rank(data),
        dtype=b.dtype(operands[position]),
        position=position,
    )
    return layer if _is_regular(b, node, layer) else None


def _stored_weight(b: Builder, operand: ir.Value, kind: Kind) -> tuple[ir.Value, bool]:
    """The value before the Casts and Transposes that lead to the operand, and whether those transpose it."""
    weight, is_flipped = operand, False
    while (step := weight.producer()) is not None and walk.op_name(step) in ("Cast", "Transpose"):
        if step.op_type == "Transpose":
            if kind not in ("matmul", "embedding") or permutation(b, step) != [1, 0]:
                break
            is_flipped = not is_flipped
        elif b.dtype(weight) not in (ir.DataType.FLOAT, b.dtype(operand)):
            break  # the Cast rounds the weight on the way
        weight = inputs(step)[0]
    return weight, is_flipped


def _is_regular(b: Builder, node: ir.Node, layer: Layer) -> bool:
    stored = tensors.shape_of(layer.tensor)
    if layer.kind in ("conv", "deconv"):
        return len(stored) >= 3 and layer.groups >= 1 and not stored[0] % layer.groups
    if layer.kind in ("recurrent", "stack"):
        return len(stored) == 3 or layer.kind == "stack"
    if layer.kind != "norm":
        return len(stored) == 2 and not b.attribute(node, "axis")
    shape = b.shape(layer.input)
    if len(stored) != 1 or len(node.outputs) > 1 or not shape or len(shape) <= layer.axis:
        return False
    is_one_axis = layer.axis != -1 or b.attribute(node, "axis") in (-1, len(shape) - 1)
    return is_one_axis and shape[layer.axis] == stored[0]


def overflows(weight: Tensor, scale: Array) -> bool:
    """Whether the scaled weight may exceed its type. The weight is read only if the scale could enlarge it."""
    if (largest := float(np.abs(scale).max())) <= 1:
        return False
    array = weight.numpy()
    return not max(float(array.max()), -float(array.min())) * largest < float(weight.dtype.max)


def bias_slot(node: ir.Node, channels: int) -> tuple[ir.Node, int] | None:
    """Where a constant is added to each of the result's channels: in the node, or in the Add that alone reads it.

    A Conv has a slot even if it has no bias yet.
    """
    result = node.outputs[0]
    if len(inputs(node)) > 2 or node.op_type == "Conv":
        slot = node, 2
    elif edges.use_count(result) == 1 and not result.is_graph_output():
        reader = next(edges.readers(result))
        if walk.op_name(reader) != "Add" or reader.graph is not node.graph:
            return None
        slot = reader, 1 - reader.inputs.index(result)
    else:
        return None
    if (bias := next(iter(slot[0].inputs[slot[1] :]), None)) is None:
        return slot
    tensor = constants.tensor_of(bias)
    is_per_channel = tensor is not None and tensor.size == channels and tensors.shape_of(tensor)[-1:] == (channels,)
    return slot if is_per_channel else None
