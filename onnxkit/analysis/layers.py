"""The one model of layers: nodes with a constant weight, and how their channels lie in it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import inputs, permutation
from onnxkit.graph import constants, edges, tensors, walk
from onnxkit.graph.tensors import Array, Tensor
from onnxkit.rewrite import Builder

Kind: TypeAlias = Literal["matmul", "conv", "deconv", "norm", "embedding", "recurrent"]

NORMS = ("LayerNormalization", "RMSNormalization", "BatchNormalization", "InstanceNormalization")
_KINDS: dict[str, Kind] = {
    **{"MatMul": "matmul", "Gemm": "matmul", "Conv": "conv", "ConvTranspose": "deconv", "Gather": "embedding"},
    **dict.fromkeys(NORMS, "norm"),
}
_FURTHER_KINDS: dict[str, Kind] = {"FusedMatMul": "matmul", **dict.fromkeys(("LSTM", "GRU", "RNN"), "recurrent")}


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    """Its node's, or else its result's."""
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
    """Of the weight, among the node's inputs."""
    is_nested: bool = False
    """Whether it is in the body of an If, a Loop or a Scan."""

    @property
    def kind(self) -> Kind:
        return _KINDS.get(self.op) or _FURTHER_KINDS[self.op]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weight, as [output channels, input channels of a group, ...]. A table's rows count as its channels."""
        stored = tensors.shape_of(self.tensor)
        if self.kind == "deconv":
            return stored[1] * self.groups, stored[0] // self.groups, *stored[2:]
        if self.kind == "recurrent":
            return stored[0] * stored[1], stored[2]
        return stored[:: -1 if self.transposed else 1]

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """A row for each output channel, but for a transposed convolution, which has one for each input channel."""
        rows = tensors.shape_of(self.tensor)[0] if self.kind == "deconv" else self.shape[0]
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
        """Of the channels in the result."""
        return -1 if self.op in ("MatMul", "FusedMatMul", "LayerNormalization", "RMSNormalization") else 1

    def weights(self) -> Array:
        """In the layout of `shape`, for any kind but a transposed convolution."""
        array = self.tensor.numpy()
        return array.T if self.transposed else array

    def matrix(self) -> Array:
        """In float32, and of `matrix_shape`."""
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
        return self._spread(factors, is_grouped=self.kind != "deconv")

    def _spread(self, factors: Array, is_grouped: bool) -> Array:
        """One side's channels lie along the first axis. The other's lie along the second, a group at a time."""
        stored = tensors.shape_of(self.tensor)
        rows = factors.reshape(self.groups, -1) if is_grouped else factors.reshape(-1, 1)
        rows = np.repeat(rows, stored[0] // self.groups, 0) if is_grouped and self.groups > 1 else rows
        return rows.T if self.transposed else rows.reshape(rows.shape[: len(stored)] + (1,) * (len(stored) - 2))


def layer_at(b: Builder, node: ir.Node) -> Layer | None:
    """For a standard op that reads its weight as it is stored."""
    if node.op_type not in _KINDS or b.schema(node) is None:
        return None
    return _layer(b, node, int(node.op_type != "Gather"), sees_through=False)


def layers_at(b: Builder, node: ir.Node) -> list[Layer]:
    """Also for recurrent and fused ops, and for a weight that is cast, or transposed as a tied output layer's is."""
    is_fused = walk.op_name(node) == "com.microsoft::FusedMatMul"
    if is_fused and any(it.value for name, it in b.attributes(node).items() if name.startswith("transBatch")):
        return []
    if not is_fused and (node.op_type not in _KINDS | _FURTHER_KINDS or b.schema(node) is None):
        return []
    positions = (1, 2) if _FURTHER_KINDS.get(node.op_type) == "recurrent" else (int(node.op_type != "Gather"),)
    return [layer for position in positions if (layer := _layer(b, node, position, sees_through=True))]


def _layer(b: Builder, node: ir.Node, position: int, sees_through: bool) -> Layer | None:
    kind, operands = _KINDS.get(node.op_type) or _FURTHER_KINDS[node.op_type], inputs(node)
    weight, transposed = operands[position], kind == "matmul" and not b.attribute(node, "transB")
    while sees_through and (step := weight.producer()) and walk.op_name(step) in ("Cast", "Transpose"):
        if step.op_type == "Transpose" and (kind not in ("matmul", "embedding") or permutation(b, step) != [1, 0]):
            break
        if step.op_type == "Cast" and b.dtype(weight) not in (ir.DataType.FLOAT, b.dtype(operands[position])):
            break  # it rounds the weight on the way
        weight, transposed = inputs(step)[0], transposed != (step.op_type == "Transpose")
    result = next((it for it in node.outputs if it.name), node.outputs[0])
    if (tensor := b.tensor(weight)) is None or not tensor.size:
        return None
    data, bias = operands[int(position == 0)], None if kind == "recurrent" else next(iter(operands[2:]), None)
    layer = Layer(node.name or result.name or "", node.op_type, b.attributes(node), data, weight, tensor, bias, result)
    layer = replace(layer, transposed=transposed, groups=b.attribute(node, "group", 1), input_rank=b.rank(data))
    return replace(layer, dtype=b.dtype(operands[position]), position=position) if _is_regular(b, node, layer) else None


def _is_regular(b: Builder, node: ir.Node, layer: Layer) -> bool:
    stored = tensors.shape_of(layer.tensor)
    if layer.kind in ("conv", "deconv"):
        return len(stored) >= 3 and layer.groups >= 1 and not stored[0] % layer.groups
    if layer.kind == "recurrent":
        return len(stored) == 3
    if layer.kind != "norm":
        return len(stored) == 2 and not b.attribute(node, "axis")
    full, is_last = b.shape(layer.input), layer.axis == -1
    if len(stored) != 1 or len(node.outputs) > 1 or not full or len(full) < 2 - is_last:
        return False
    return full[layer.axis] == stored[0] and (not is_last or b.attribute(node, "axis") in (-1, len(full) - 1))


def overflows(weight: Tensor, scale: Array) -> bool:
    """The weight is read only if the scale could enlarge it."""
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
    return (
        slot
        if tensor is not None and tensor.size == channels and tensors.shape_of(tensor)[-1:] == (channels,)
        else None
    )
