"""The tensors that a model stores. Nothing here reads their data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxkit.graph import constants, walk
from onnxkit.graph.tensors import Tensor, shape_of


@dataclass(frozen=True)
class WeightSummary:
    name: str
    type: str
    shape: list[int]
    size_bytes: int

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> WeightSummary:
        return cls(name, type_name(tensor.dtype), list(shape_of(tensor)), tensor.nbytes)


def stored_tensors(model: ir.Model) -> Iterator[tuple[str, Tensor]]:
    """Initializers and the values of Constant nodes, in all graphs and functions."""
    for graph in walk.model_graphs(model):
        for name, value in graph.initializers.items():
            if value.const_value is not None:
                yield name, value.const_value
        for value in (node.outputs[0] for node in graph if node.op_type == "Constant" and node.outputs):
            if (tensor := constants.tensor_of(value)) is not None:
                yield value.name or "", tensor


def bytes_by_type(model: ir.Model) -> dict[str, int]:
    totals: Counter[ir.DataType] = Counter()
    for _, tensor in stored_tensors(model):
        totals[tensor.dtype] += tensor.nbytes
    return {type_name(dtype): size for dtype, size in totals.most_common()}


def type_name(dtype: ir.DataType | int) -> str:
    known = ir.DataType._value2member_map_.get(dtype)
    return "unknown" if known is None else {"FLOAT": "float32", "DOUBLE": "float64"}.get(known.name, known.name.lower())


def spell_type(tensor: Tensor) -> str:
    return f"{type_name(tensor.dtype)}{list(shape_of(tensor))}"
