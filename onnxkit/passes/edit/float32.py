"""`--fp32`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph import edges, tensors, traits, walk
from onnxkit.graph.retype import retype_attributes, with_element
from onnxkit.graph.tensors import Array, Tensor
from onnxkit.passes.edit.protocol import ModelEdit
from onnxkit.shapes.facts import Facts
from onnxkit.verify.claims import Retyped

_FLOAT = ir.DataType.FLOAT
_OTHER_FLOATS = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
"""The coarsest comes first."""
_AT_A_PORT = traits.SIZE_OPS | {"Cast"}


@dataclass(frozen=True)
class ToFloat32(ModelEdit):
    """Makes every float16, bfloat16 and double tensor float32."""

    keeps_io_types: bool = False
    name = "--fp32"

    def apply(self, model: ir.Model) -> Retyped | None:
        ports = [*walk.required_inputs(model), *model.graph.outputs] if self.keeps_io_types else []
        kept = {port: port.dtype for port in ports if port.dtype in _OTHER_FLOATS and _is_tensor(port)}
        found = _other_types(model, kept)
        if not found:
            return None
        for node in walk.model_nodes(model):
            for old in _OTHER_FLOATS:
                retype_attributes(node, old, _FLOAT, _in_float32)
        for graph in walk.model_graphs(model):
            for value in walk.own_values(graph):
                if value.const_value is not None and value.const_value.dtype in _OTHER_FLOATS:
                    value.const_value = _in_float32(value.const_value)
                if value.dtype in _OTHER_FLOATS:
                    value.type = with_element(value.type, _FLOAT)
        for port, dtype in kept.items():
            self._cast_at(model, port, dtype)
        return Retyped(next(dtype for dtype in _OTHER_FLOATS if dtype in found))

    def _cast_at(self, model: ir.Model, port: ir.Value, dtype: ir.DataType) -> None:
        if port.is_graph_input():
            port.type = ir.TensorType(dtype)
        with self.rewriting(model) as rewriter:
            if not port.is_graph_input():
                rewriter.wrap(port, lambda b, value: b.Cast(value, to=dtype))
                return
            uses, wide = list(port.uses()), rewriter.after(port).Cast(port, to=_FLOAT)
            for reader, position in uses:
                rewriter.rewire(reader, position, wide)


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def _other_types(model: ir.Model, kept: Collection[ir.Value]) -> set[ir.DataType]:
    """The types that are to go. A port that keeps its type does not count if only a Cast joins it to the graph."""
    found = set()
    for root in walk.roots(model):
        facts = Facts(root, is_function=root is not model.graph)
        for value in (value for graph in walk.graphs(root) for value in walk.own_values(graph)):
            if (dtype := facts[value].dtype or value.dtype) not in _OTHER_FLOATS:
                continue
            neighbours = [node for node in (value.producer(), *edges.readers(value)) if node is not None]
            if bit_cast := next((node for node in neighbours if node.op_type == "BitCast"), None):
                raise OptionError(f"--fp32 would change the bits that {walk.describe(bit_cast)} works on")
            if value not in kept or any(node.op_type not in _AT_A_PORT for node in neighbours):
                found.add(dtype)
    return found


def _in_float32(tensor: Tensor) -> Tensor:
    return tensors.derived(_within_range, [tensor], _FLOAT, tensors.shape_of(tensor))


def _within_range(array: Array) -> Array:
    """The lowest double masks a score. As an infinity it would make NaN of a row that is wholly masked.

    So would an epsilon that became 0, of a quotient.
    """
    if array.dtype != np.float64:
        return array
    is_ordinary = np.isfinite(array) & (array != 0)
    return np.where(is_ordinary, np.copysign(np.abs(array).clip(_FLOAT.tiny, _FLOAT.max), array), array)
