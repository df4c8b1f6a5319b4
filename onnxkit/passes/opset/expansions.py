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
def _layer_normalization(adapter: NodeAdapter) -> list[ir.Value]:
    """Spell it out as exporters do. The standard's body takes the variance as E[x²] - E[x]², which cancels badly."""
    emit = adapter.emit
    axis = adapter.constant("axis")
    stash = ir.DataType(adapter.constant("stash_type"))
    require(stash == ir.DataType.FLOAT, "its stash_type is not float")
    if axis < 0 and adapter.opset >= 11:
        axes = range(axis, 0)
    else:
        rank = len(adapter.shape())
        axes = range(axis % rank, rank)
    is_half = adapter.facts[adapter.data].dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    data = emit("Cast", adapter.data, to=stash) if is_half else adapter.data
    epsilon = adapter.constant("epsilon") if is_half else adapter.like_data(adapter.constant("epsilon"))
    mean = emit("ReduceMean", data, axes=axes)
    centred = emit("Sub", data, mean)
    variance = emit("ReduceMean", emit("Mul", centred, centred), axes=axes)
    deviation = emit("Sqrt", emit("Add", variance, epsilon))
    result = emit("Div", centred, deviation)
    if is_half:
        result = emit("Cast", result, to=adapter.dtype())
    result = emit("Mul", result, adapter.arguments["Scale"])
    if "B" in adapter.arguments:
        result = emit("Add", result, adapter.arguments["B"])
    statistics = (mean, emit("Reciprocal", deviation)) if adapter.uses_output(1) else ()
    return [result, *(emit("Cast", value, to=stash) for value in statistics)]


@at(14, "Trilu", "down")
def _triangle(adapter: NodeAdapter) -> ir.Value:
    rows, columns = (
        adapter.emit("Range", 0, adapter.emit("Squeeze", adapter.size(axis), axes=[0]), 1) for axis in (-2, -1)
    )
    diagonals = adapter.emit("Sub", columns, adapter.emit("Unsqueeze", rows, axes=[1]))
    is_cut = adapter.emit("Less" if adapter.constant("upper") else "Greater", diagonals, adapter.arguments.get("k", 0))
    if adapter.dtype() == ir.DataType.BOOL:
        return adapter.emit("And", adapter.emit("Not", is_cut), adapter.data)
    return adapter.emit("Where", is_cut, adapter.like_data(0), adapter.data)


def standard_body(adapter: NodeAdapter) -> ir.Graph | None:
    """The function that defines the op, for this node's attributes, types and outputs, at the body's own opset."""
    node, facts = adapter.node, adapter.facts
    if any(item.is_ref() for item in edges.attributes(node).values()):
        return None
    described = [_described(adapter, value) for value in node.inputs]
    if (function := _function(adapter, described)) is None or not function.node:
        return None
    function.output[:] = [name for name, value in zip(function.output, node.outputs, strict=False) if value.name]
    holder = onnx.helper.make_model(onnx.GraphProto(name="holder"), functions=[function])
    (template,) = load(holder).functions.values()
    if any(inner.op_type == "Scan" for inner in walk.nodes(template.graph)):  # onnxruntime needs its outputs' shapes
        return None
    defaults = {name: ir.convenience.convert_attribute(name, value) for name, value in adapter.schema.defaults.items()}
    padded = [*described, *[None] * len(template.inputs)]
    cloner = Cloner(
        dict(zip(template.inputs, padded, strict=False)), adapter.names.fresh, {**defaults, **node.attributes}
    )
    nodes, _ = cloner.body(template.graph)
    inputs = [value or ir.Value() for value in described]
    outputs = [cloner.values[value] or value for value in template.outputs]
    return ir.Graph(inputs, outputs, nodes=nodes, opset_imports={"": template.opset_imports.get("", facts.opset)})


def _described(adapter: NodeAdapter, value: ir.Value | None) -> ir.Value | None:
    if value is None:
        return None
    if (fact := adapter.facts[value]).container is not None:
        return ir.Value(name=value.name, type=decode_type(fact.container).type)
    sizes = None if fact.shape is None else ir.Shape([size if isinstance(size, int) else None for size in fact.shape])
    return ir.Value(name=value.name, type=ir.TensorType(fact.dtype) if fact.dtype else None, shape=sizes)


def _function(adapter: NodeAdapter, inputs: list[ir.Value | None]) -> onnx.FunctionProto | None:
    raw: Any = onnx.defs.get_schema(adapter.node.op_type, min(adapter.facts.opset, schemas.NEWEST_OPSET))
    if versions := raw.function_opset_versions:
        return onnx.FunctionProto.FromString(raw.get_function_with_opset_version(min(versions)))
    if not (versions := raw.context_dependent_function_opset_versions):
        return None
    types = [onnx.TypeProto() for _ in inputs]
    for proto, value in zip(types, inputs, strict=True):
        if value is not None:
            encode_type(proto, value)
    names = ["" if value is None else value.name or "" for value in inputs]
    node = encode_node(adapter.node, names, [value.name or "" for value in adapter.node.outputs])
    serialized = node.SerializeToString(), [proto.SerializeToString() for proto in types]
    try:
        body = raw.get_context_dependent_function_with_opset_version(min(versions), *serialized)
    except (ValueError, RuntimeError):  # it needs a type or a shape that is not known
        return None
    return onnx.FunctionProto.FromString(body)
