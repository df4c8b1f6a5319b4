"""Which values are constants, and the two ways in which a graph stores them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxkit.graph import edges, marks, walk
from onnxkit.graph.tensors import Tensor, from_array, shape_of

_ATTRIBUTE_TYPES = {
    **dict.fromkeys(("value_float", "value_floats"), np.float32),
    **dict.fromkeys(("value_int", "value_ints"), np.int64),
    **dict.fromkeys(("value_string", "value_strings"), object),
}


def tensor_of(value: ir.Value) -> Tensor | None:
    """The value's tensor, when every run sees the same one. An initializer that is also an input is a default."""
    if (producer := value.producer()) is not None:
        return _held_by(producer) if producer.op_type == "Constant" and not producer.domain else None
    if (tensor := value.const_value) is None or value.is_graph_input():
        return None
    return None if value.graph is not None and value in marks.pinned(value.graph) else tensor


def _held_by(node: ir.Node) -> Tensor | None:
    given = list(edges.attributes(node).values())
    if len(given) != 1 or given[0].is_ref() or len(node.outputs) != 1:
        return None
    name, held = given[0].name, given[0].value
    if name == "value" and given[0].type == ir.AttributeType.TENSOR:
        return held  # type: ignore[no-any-return]
    if name.startswith("value_string"):
        held = np.vectorize(lambda text: text.encode(errors="surrogateescape"), [object])(np.array(held, object))
    return from_array(np.array(held, _ATTRIBUTE_TYPES[name])) if name in _ATTRIBUTE_TYPES else None


def new_constant(tensor: Tensor, name: str | None = None) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(shape_of(tensor)), const_value=tensor)


def constant_node(value: ir.Value, tensor: Tensor) -> ir.Node:
    return ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)], outputs=[value], name="")


def lift_constant_nodes(root: ir.Graph) -> None:
    """Turn Constant nodes into initializers, except where a graph returns them."""
    pinned = marks.pinned(root)
    for graph in list(walk.graphs(root)):
        for node in [node for node in graph if node.op_type == "Constant" and not node.domain and node.outputs]:
            old = node.outputs[0]
            is_fixed = old.is_graph_output() or old in pinned or old.name in graph.initializers
            if old.name and not is_fixed and (tensor := _held_by(node)) is not None:
                edges.unlink(node)
                graph.initializers[old.name] = new = new_constant(tensor, old.name)
                edges.redirect(old, new)


def lower_initializers(body: ir.Graph) -> None:
    """Turn a function body's initializers into Constant nodes, which is all that a function can hold."""
    nodes = []
    for name, old in list(body.initializers.items()):
        assert old.const_value is not None
        del body.initializers[name]
        nodes.append(constant_node(ir.Value(name=name), old.const_value))
        edges.redirect(old, nodes[-1].outputs[0])
    if nodes and len(body):
        body.insert_before(body[0], nodes)


def freeze_initializers(model: ir.Model) -> None:
    """Make constants of the inputs that have a default."""
    for graph in walk.graphs(model.graph):
        graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    model.ir_version = max(model.ir_version, 4)
