"""Spells an op out in simpler ones, for an opset that lacks it."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from onnxkit.graph import edges, schemas, walk
from onnxkit.graph.clone import Cloner
from onnxkit.io.encode import encode_node
from onnxkit.io.load import load
from onnxkit.io.types import decode_type, encode_type
from onnxkit.passes.opset.adapter import NodeAdapter, require
from onnxkit.passes.opset.registry import at


@at(17, "LayerNormalization", "down")
def _layer_normalization(call: NodeAdapter) -> ir.Value:
    """As exporters write it. The standard's body takes the variance as E[x²] - E[x]², which cancels badly."""
    require(not call.uses_output(1), "its statistics are read")
    axis, stash = call.constant("axis"), ir.DataType(call.constant("stash_type"))
    require(stash == ir.DataType.FLOAT, "its stash_type is not float")
    axes = range(axis, 0) if axis < 0 and call.opset >= 11 else range(axis % len(call.shape()), len(call.shape()))
    narrow = call.facts[call.data].dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    data = call.emit("Cast", call.data, to=stash) if narrow else call.data
    epsilon = call.constant("epsilon") if narrow else call.like_data(call.constant("epsilon"))
    centred = call.emit("Sub", data, call.emit("ReduceMean", data, axes=axes))
    variance = call.emit("ReduceMean", call.emit("Mul", centred, centred), axes=axes)
    result = call.emit("Div", centred, call.emit("Sqrt", call.emit("Add", variance, epsilon)))
    result = call.emit("Mul", call.emit("Cast", result, to=call.dtype()) if narrow else result, call.arguments["Scale"])
    return call.emit("Add", result, call.arguments["B"]) if "B" in call.arguments else result


@at(14, "Trilu", "down")
def _triangle(call: NodeAdapter) -> ir.Value:
    rows, columns = (call.emit("Range", 0, call.emit("Squeeze", call.size(axis), axes=[0]), 1) for axis in (-2, -1))
    diagonals = call.emit("Sub", columns, call.emit("Unsqueeze", rows, axes=[1]))
    is_cut = call.emit("Less" if call.constant("upper") else "Greater", diagonals, call.arguments.get("k", 0))
    if call.dtype() == ir.DataType.BOOL:
        return call.emit("And", call.emit("Not", is_cut), call.data)
    return call.emit("Where", is_cut, call.like_data(0), call.data)


def standard_body(call: NodeAdapter) -> ir.Graph | None:
    """The function that defines the op, for this node's attributes, types and outputs, at the body's own opset."""
    node, facts = call.node, call.facts
    if any(item.is_ref() for item in edges.attributes(node).values()):
        return None
    described = [_described(call, value) for value in node.inputs]
    if (function := _function(call, described)) is None or not function.node:
        return None
    function.output[:] = [name for name, value in zip(function.output, node.outputs, strict=False) if value.name]
    holder = onnx.helper.make_model(onnx.GraphProto(name="holder"), functions=[function])
    (template,) = load(holder).functions.values()
    if any(inner.op_type == "Scan" for inner in walk.nodes(template.graph)):  # onnxruntime needs its outputs' shapes
        return None
    defaults = {name: ir.convenience.convert_attribute(name, it) for name, it in call.schema.defaults.items()}
    padded = [*described, *[None] * len(template.inputs)]
    cloner = Cloner(dict(zip(template.inputs, padded, strict=False)), call.names.fresh, {**defaults, **node.attributes})
    nodes, _ = cloner.body(template.graph)
    inputs = [value or ir.Value() for value in described]
    outputs = [cloner.values[value] or value for value in template.outputs]
    return ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": template.opset_imports.get("", facts.opset)})


def _described(call: NodeAdapter, value: ir.Value | None) -> ir.Value | None:
    if value is None:
        return None
    if (fact := call.facts[value]).container is not None:
        return ir.Value(name=value.name, type=decode_type(fact.container).type)
    sizes = None if fact.shape is None else ir.Shape([size if isinstance(size, int) else None for size in fact.shape])
    return ir.Value(name=value.name, type=ir.TensorType(fact.dtype) if fact.dtype else None, shape=sizes)


def _function(call: NodeAdapter, inputs: list[ir.Value | None]) -> onnx.FunctionProto | None:
    raw: Any = onnx.defs.get_schema(call.node.op_type, min(call.facts.opset, schemas.NEWEST_OPSET))
    if versions := raw.function_opset_versions:
        return onnx.FunctionProto.FromString(raw.get_function_with_opset_version(min(versions)))
    if not (versions := raw.context_dependent_function_opset_versions):
        return None
    types = [onnx.TypeProto() for _ in inputs]
    for proto, value in zip(types, inputs, strict=True):
        if value is not None:
            encode_type(proto, value)
    names = ["" if value is None else value.name or "" for value in inputs]
    node = encode_node(call.node, names, [value.name or "" for value in call.node.outputs])
    serialized = node.SerializeToString(), [proto.SerializeToString() for proto in types]
    try:
        body = raw.get_context_dependent_function_with_opset_version(min(versions), *serialized)
    except (ValueError, RuntimeError):  # it needs a type or a shape that is not known
        return None
    return onnx.FunctionProto.FromString(body)
