"""Appends nodes to a new graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.graph import constants, edges, schemas
from onnxkit.graph.names import Names
from onnxkit.graph.tensors import from_array
from onnxkit.rewrite.arguments import arrange, literal_type
from onnxkit.shapes.facts import Facts


class Emitter:
    """`emit.Name(*inputs, **attributes)` reads as it does on a rule's builder, but each node stays."""

    def __init__(self, root: ir.Graph, names: Names) -> None:
        self.root = self.graph = root
        self.facts, self.names = Facts(root), names
        self.stem = "bound"
        """What the names of new nodes start with."""
        self._constants: dict[tuple[Any, ...], ir.Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return partial(self._make, op_type)

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self.facts[value].dtype

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> ir.Value:
        array = np.asarray(data, None if dtype is None else dtype.numpy())
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = constants.new_constant(from_array(array), self.names.fresh(f"{self.stem}/constant"))
            self.root.register_initializer(self._constants[key])
        return self._constants[key]

    def like(self, node: ir.Node, inputs: Sequence[Any], **changes: Any) -> Sequence[ir.Value]:
        """A copy of the node with other inputs and attributes. An attribute that is given as None is left out."""
        schema = schemas.schema(node.op_type, self.facts.opsets.get(node.domain, 1), node.domain)
        operands, attributes = arrange(node.op_type, schema, inputs, {**edges.attributes(node), **changes})
        outputs = [ir.Value(name=value.name and self.names.fresh(f"{value.name}/padded")) for value in node.outputs]
        copy = ir.Node(
            node.domain,
            node.op_type,
            self._operands(schema, operands),
            attributes,
            overload=node.overload,
            outputs=outputs,
            name=node.name,
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )
        self.graph.append(copy)
        return outputs

    def _make(self, op_type: str, /, *inputs: Any, **keywords: Any) -> ir.Value:
        schema = schemas.schema(op_type, self.facts.opset)
        operands, attributes = arrange(op_type, schema, inputs, keywords)
        result = ir.Value(name=self.names.fresh(f"{self.stem}/{op_type}"))
        operands = self._operands(schema, operands)
        self.graph.append(ir.Node("", op_type, operands, attributes, outputs=[result], name=result.name))
        return result

    def _operands(self, schema: schemas.Schema | None, operands: list[Any]) -> list[ir.Value | None]:
        def operand(index: int, given: Any) -> ir.Value | None:
            if given is None or isinstance(given, ir.Value):
                return given
            is_typed = isinstance(given, (np.ndarray, np.generic))
            return self.constant(given, None if is_typed else literal_type(schema, index, operands, self.dtype))

        return [operand(index, given) for index, given in enumerate(operands)]
