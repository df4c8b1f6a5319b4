"""The one model of layers: nodes with a constant weight, and how their channels lie in it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.analysis.operands import inputs, permutation
from onnxkit.graph import tensors
from onnxkit.graph.tensors import Array, Tensor
from onnxkit.rewrite import Builder

Kind: TypeAlias = Literal["matmul", "conv", "deconv", "norm", "embedding"]

NORMS = ("LayerNormalization", "RMSNormalization", "BatchNormalization", "InstanceNormalization")
_KINDS: dict[str, Kind] = {
    **{"MatMul": "matmul", "Gemm": "matmul", "Conv": "conv", "ConvTranspose": "deconv", "Gather": "embedding"},
    **dict.fromkeys(NORMS, "norm"),
}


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

    @property
    def kind(self) -> Kind:
        return _KINDS[self.op]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weight, as [output channels, input channels of a group, ...]. A table's rows count as its channels."""
        stored = tensors.shape_of(self.tensor)
        if self.kind == "deconv":
            return stored[1] * self.groups, stored[0] // self.groups, *stored[2:]
        return stored[:: -1 if self.transposed else 1]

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
        return -1 if self.op in ("MatMul", "LayerNormalization", "RMSNormalization") else 1

    def weights(self) -> Array:
        """In the layout of `shape`, for any kind but a transposed convolution."""
        array = self.tensor.numpy()
        return array.T if self.transposed else array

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


def layer_at(b: Builder, node: ir.Node, through_transpose: bool = False) -> Layer | None:
    """`through_transpose` takes the Transpose of a constant for a weight: exporters tie a head to its table so."""
    if (kind := _KINDS.get(node.op_type)) is None or b.schema(node) is None:
        return None
    data, weight, *rest = inputs(node)[:: -1 if kind == "embedding" else 1]
    transposed = kind == "matmul" and not b.attribute(node, "transB")
    if through_transpose and kind in ("matmul", "embedding") and (flip := b.producer(weight, "Transpose")):
        weight, transposed = (
            (inputs(flip)[0], not transposed) if permutation(b, flip) == [1, 0] else (weight, transposed)
        )
    if (tensor := b.tensor(weight)) is None or not tensor.size:
        return None
    name, result = node.name or node.outputs[0].name or "", node.outputs[0]
    layer = Layer(
        name, node.op_type, b.attributes(node), data, weight, tensor, next(iter(rest), None), result, transposed
    )
    layer = replace(layer, groups=b.attribute(node, "group", 1), input_rank=b.rank(data))
    return layer if _is_regular(b, node, layer) else None


def _is_regular(b: Builder, node: ir.Node, layer: Layer) -> bool:
    stored = tensors.shape_of(layer.tensor)
    if layer.kind in ("conv", "deconv"):
        return len(stored) >= 3 and layer.groups >= 1 and not stored[0] % layer.groups
    if layer.kind != "norm":
        return len(stored) == 2 and not b.attribute(node, "axis")
    full, is_last = b.shape(layer.input), layer.axis == -1
    if len(stored) != 1 or len(node.outputs) > 1 or not full or len(full) < 2 - is_last:
        return False
    return full[layer.axis] == stored[0] and (not is_last or b.attribute(node, "axis") in (-1, len(full) - 1))


def scaled(weight: Tensor, factors: Array) -> Tensor:
    """Computed only when it is read."""
    factors = factors.astype(weight.dtype.numpy())
    shape = np.broadcast_shapes(tensors.shape_of(weight), factors.shape)
    return tensors.derived(lambda array: array * factors, [weight], weight.dtype, shape)


def overflows(weight: Tensor, scale: Array) -> bool:
    """The weight is read only if the scale could enlarge it."""
    if (largest := float(np.abs(scale).max())) <= 1:
        return False
    array = weight.numpy()
    return not max(float(array.max()), -float(array.min())) * largest < float(weight.dtype.max)
