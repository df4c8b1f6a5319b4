"""The layers that can be quantised. They name their values, so they hold for any copy of the model."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, edges, walk
from onnxkit.graph.tensors import Array, Tensor, row_blocks, shape_of
from onnxkit.shapes.facts import Facts

Kind: TypeAlias = Literal["matmul", "conv", "embedding"]

FEWEST_WEIGHTS = 256
"""Below this, the added nodes outweigh what is saved."""
_KINDS: dict[str, Kind] = {"MatMul": "matmul", "Gemm": "matmul", "Conv": "conv", "Gather": "embedding"}


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    op: str
    input: str
    product: str
    """What the layer's own node computes."""
    output: str
    """The product, or a Relu of it where that is all a Conv feeds: integer kernels do both at once."""
    weight: Tensor
    weight_name: str
    transposed: bool = False
    """Whether the weight is stored with its output channels last."""
    bias: Tensor | None = None
    """A Conv's."""
    addend: str | None = None
    """A Gemm's third input."""
    attributes: tuple[ir.Attr, ...] = ()
    input_rank: int | None = None

    @property
    def kind(self) -> Kind:
        return _KINDS[self.op]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weight, with its output channels first. A table's rows count as its channels."""
        return shape_of(self.weight)[:: -1 if self.transposed else 1]

    @property
    def depth(self) -> int:
        """How many weights each output channel has."""
        return math.prod(self.shape[1:])

    @property
    def groups(self) -> int:
        return next((item.as_int() for item in self.attributes if item.name == "group"), 1)

    @property
    def input_channels(self) -> int:
        return self.shape[1] * self.groups

    @property
    def sharing(self) -> tuple[str, Kind, bool]:
        """Layers that agree in this can read one quantised weight."""
        return self.weight_name, self.kind, self.transposed

    def weights(self) -> Array:
        """In the layout of `shape`."""
        array = self.weight.numpy()
        return array.T if self.transposed else array

    def has_finite_weights(self) -> bool:
        return all(np.isfinite(rows).all() for _, rows in row_blocks(self.weight))

    def narrowed(self, most: int) -> Layer:
        """With evenly spaced output channels alone, which round as they do in the whole layer."""
        if self.kind == "embedding" or self.groups > 1 or self.shape[0] <= most:
            return self
        kept = np.linspace(0, self.shape[0] - 1, most).astype(int)
        bias = None if self.bias is None else ir.Tensor(self.bias.numpy()[kept])
        return replace(self, weight=ir.Tensor(self.weights()[kept]), transposed=False, bias=bias)


def find_layers(model: ir.Model) -> list[Layer]:
    """In the order in which they run. Each has its node's name, or its output's where that is not unique."""
    facts, names = Facts(model.graph), Counter(node.name for node in model.graph)
    found = (
        _layer(facts, node, node.name if node.name and names[node.name] == 1 else node.outputs[0].name or "")
        for node in model.graph
        if node.op_type in _KINDS and facts.schema(node) is not None
    )
    return [layer for layer in found if layer is not None and layer.has_finite_weights()]


def count_nested_layers(model: ir.Model) -> int:
    """Products with a weight inside If, Loop or Scan, where their inputs cannot be watched."""
    nested = (node for node in walk.nodes(model.graph) if node.graph is not model.graph)
    operands = (node.inputs[1] for node in nested if _KINDS.get(node.op_type) in ("matmul", "conv"))
    return sum(value is not None and constants.tensor_of(value) is not None for value in operands)


def by_shared_weight(layers: Iterable[Layer]) -> list[list[Layer]]:
    groups: dict[object, list[Layer]] = {}
    for layer in layers:
        groups.setdefault(layer.sharing, []).append(layer)
    return list(groups.values())


def values_by_name(model: ir.Model) -> dict[str, ir.Value]:
    return {value.name or "": value for value in walk.own_values(model.graph)}


def _layer(facts: Facts, node: ir.Node, name: str) -> Layer | None:
    kind, given = _KINDS[node.op_type], node.attributes
    data, stored, third = (*node.inputs, None)[:3]
    if kind == "embedding":
        data, stored = stored, data
    assert data is not None and stored is not None
    transposed = kind == "matmul" and not _is_set(node, "transB")
    if (flipped := _transposed_matrix(stored)) is not None:  # how exporters tie a head to its embedding table
        stored, transposed = flipped, not transposed
    weight = constants.tensor_of(stored)
    if weight is None or weight.dtype != ir.DataType.FLOAT or weight.size < FEWEST_WEIGHTS:
        return None
    product, shape = node.outputs[0].name or "", facts[data].shape
    layer = Layer(name, node.op_type, data.name or "", product, product, weight, stored.name or "", transposed)
    layer = replace(layer, input_rank=None if shape is None else len(shape))
    if kind == "conv":
        return _conv(layer, node, third)
    is_scaled = given.get_float("alpha", 1.0) != 1 or (third is not None and given.get_float("beta", 1.0) != 1)
    if len(weight.shape) != 2 or is_scaled or _is_set(node, "transA") or _is_set(node, "axis"):
        return None
    return replace(layer, addend=None if third is None else third.name)


def _is_set(node: ir.Node, attribute: str) -> bool:
    return attribute in node.attributes and node.attributes[attribute].value != 0


def _conv(layer: Layer, node: ir.Node, given_bias: ir.Value | None) -> Layer | None:
    bias = None if given_bias is None else constants.tensor_of(given_bias)
    if given_bias is not None and bias is None:
        return None
    result = node.outputs[0]
    if edges.use_count(result) == 1 and not result.is_graph_output():
        reader = next(edges.readers(result))
        if walk.op_name(reader) == "Relu" and reader.graph is node.graph:
            result = reader.outputs[0]
    return replace(layer, output=result.name or "", bias=bias, attributes=tuple(node.attributes.values()))


def _transposed_matrix(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    if node is None or walk.op_name(node) != "Transpose" or (source := node.inputs[0]) is None:
        return None
    tensor = constants.tensor_of(source)
    is_matrix = tensor is not None and len(tensor.shape) == 2
    return source if is_matrix and list(node.attributes.get_ints("perm", (1, 0))) == [1, 0] else None
