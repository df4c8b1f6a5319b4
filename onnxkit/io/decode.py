"""Builds the IR from a ModelProto.

onnx-ir's own deserialiser raises on maps and sparse attributes, drops sparse initializers and training
information, and invents a value for an undefined name. This one keeps all of them, and refuses the last.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from onnxkit.errors import MalformedGraphError, ModelError
from onnxkit.graph import marks, walk
from onnxkit.graph.functions import CallGraph
from onnxkit.io.encode import NODE_EXTRAS, NodeExtras
from onnxkit.io.text import decode_metadata, identifier, text
from onnxkit.io.types import decode_type
from onnxkit.io.weights import WeightReader

_Kind = ir.AttributeType
_PLAIN_FIELDS = {_Kind.INT: "i", _Kind.FLOAT: "f", _Kind.INTS: "ints", _Kind.FLOATS: "floats"}
_UNTYPED_FIELDS = {"f": 1, "i": 2, "s": 3, "t": 4, "g": 5, "floats": 6, "ints": 7, "strings": 8}
_SHARED_FIELDS = ("name", "doc_string", "metadata_props", "input", "output")
_NODE_FIELDS = (*_SHARED_FIELDS, "op_type", "domain", "overload", "attribute")
_GRAPH_FIELDS = (*_SHARED_FIELDS, "node", "initializer", "value_info")
_MODEL_FIELDS = (
    *("ir_version", "opset_import", "producer_name", "producer_version", "domain", "model_version"),
    *("doc_string", "graph", "metadata_props", "functions"),
)


def decode(proto: onnx.ModelProto, weights: WeightReader) -> ir.Model:
    """The model that `proto` describes. `proto` is used up."""
    if not proto.HasField("graph"):
        raise ModelError("it is not an ONNX model: it holds no graph")
    training_names = _training_names(proto, weights)
    graph = _RootDecoder(weights, proto.ir_version).main_graph(proto.graph, training_names)
    graph.opset_imports.update(_opsets(proto.opset_import))
    model = ir.Model(
        graph,
        ir_version=proto.ir_version,
        producer_name=text(proto.producer_name) or None,
        producer_version=text(proto.producer_version) or None,
        domain=text(proto.domain) or None,
        model_version=proto.model_version or None,
        doc_string=text(proto.doc_string) or None,
        functions=[_RootDecoder(weights, proto.ir_version).function(item) for item in proto.functions],
        metadata_props=decode_metadata(proto.metadata_props),
    )
    if extra := _extra_fields(proto, _MODEL_FIELDS):
        model.meta[marks.EXTRA_FIELDS] = extra
    model.meta[marks.EXTERNAL_DATA] = weights.data_files
    graph.meta[marks.FUNCTIONS] = model.functions.keys()
    CallGraph(model).require_bounded()
    return model


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if item.domain == "ai.onnx" else identifier(item.domain): item.version for item in imports}


def _extra_fields(proto: Message, decoded: Sequence[str]) -> bytes:
    for field in decoded:
        proto.ClearField(field)
    return proto.SerializeToString()


def _training_names(proto: onnx.ModelProto, weights: WeightReader) -> set[str]:
    """The names in the main graph that training steps may read or assign."""
    names: set[str] = set()
    pending = [graph for info in proto.training_info for graph in (info.initialization, info.algorithm)]
    while pending:
        graph = pending.pop()
        names.update(name for node in graph.node for name in node.input)
        names.update(output.name for output in graph.output)
        pending += [item.g for node in graph.node for item in node.attribute if item.HasField("g")]
        for tensor in graph.initializer:
            weights.embed(tensor)
    for info in proto.training_info:
        names.update(entry.key for entry in (*info.initialization_binding, *info.update_binding))
    return names


class _RootDecoder:
    """Decodes the main graph or one function, with their subgraphs."""

    def __init__(self, weights: WeightReader, ir_version: int) -> None:
        self._weights = weights
        self._nodes_may_be_newer = ir_version > onnx.IR_VERSION
        self._scopes: list[dict[str, ir.Value]] = []
        self._pinned: set[ir.Value] = set()
        self._not_yet_produced: set[ir.Value] = set()
        self._node_extras: NodeExtras = {}
        self._sorted = True

    def main_graph(self, proto: onnx.GraphProto, training_names: set[str]) -> ir.Graph:
        return self._finish(self._graph(proto, training_names))

    def function(self, proto: onnx.FunctionProto) -> ir.Function:
        scope: dict[str, ir.Value] = {}
        self._scopes.append(scope)
        inputs = [self._define(name) for name in proto.input]
        nodes = self._nodes(proto.node)
        outputs = [self._output(name, nodes) for name in proto.output]
        self._annotate(info for info in proto.value_info if info.name in scope)
        body = ir.Graph(
            inputs,
            outputs,
            nodes=nodes,
            doc_string=text(proto.doc_string) or None,
            opset_imports=_opsets(proto.opset_import),
            metadata_props=decode_metadata(proto.metadata_props),
        )
        parameters = [ir.Attr(identifier(name), _Kind.UNDEFINED, None) for name in proto.attribute]
        parameters += map(self._attribute, proto.attribute_proto)
        names = map(identifier, (proto.domain, proto.name, proto.overload))
        return ir.Function(*names, graph=self._finish(body), attributes=parameters)

    def _finish(self, root: ir.Graph) -> ir.Graph:
        root.meta[marks.PINNED], root.meta[NODE_EXTRAS] = self._pinned, self._node_extras
        if not self._sorted:
            try:
                root.sort()
            except ValueError:
                node = walk.describe(_node_on_cycle(root))
                raise MalformedGraphError(f"the graph has a cycle through {node}") from None
        return root

    def _graph(self, proto: onnx.GraphProto, named_elsewhere: Iterable[str] = ()) -> ir.Graph:
        scope: dict[str, ir.Value] = {}
        self._scopes.append(scope)
        inputs = [self._define(info.name) for info in proto.input]
        self._annotate(proto.input)
        initializers = [self._initializer(tensor) for tensor in proto.initializer]
        for sparse in proto.sparse_initializer:
            self._pinned.add(scope.get(self._sparse(sparse).values.name) or self._define(sparse.values.name))
        nodes = self._nodes(proto.node)
        outputs = [self._output(info.name, nodes) for info in proto.output]
        fed = set(inputs)
        self._annotate(
            info
            for info in proto.value_info
            if (value := scope.get(info.name)) is not None and (value.type is None or value not in fed)
            if value.const_value is None or info.doc_string or info.metadata_props
        )
        self._annotate(
            (info for info, value in zip(proto.output, outputs, strict=True) if value not in fed),
            {info.name: value for info, value in zip(proto.output, outputs, strict=True)},
        )
        annotated = [
            name
            for annotation in proto.quantization_annotation
            for name in (annotation.tensor_name, *(entry.value for entry in annotation.quant_parameter_tensor_names))
        ]
        self._pinned.update(scope[name] for name in (*annotated, *named_elsewhere) if name in scope)
        self._scopes.pop()
        graph = ir.Graph(
            inputs,
            outputs,
            nodes=nodes,
            initializers=initializers,
            name=text(proto.name) or None,
            doc_string=text(proto.doc_string) or None,
            metadata_props=decode_metadata(proto.metadata_props),
        )
        if extra := _extra_fields(proto, _GRAPH_FIELDS):
            graph.meta[marks.EXTRA_FIELDS] = extra
        return graph

    def _define(self, name: str) -> ir.Value:
        scope = self._scopes[-1]
        if name in scope or not name:
            raise MalformedGraphError(
                f"tensor {name!r} is defined twice" if name else "an input or a weight has no name"
            )
        value = scope[name] = ir.Value(name=identifier(name))
        return value

    def _annotate(self, infos: Iterable[onnx.ValueInfoProto], values: dict[str, ir.Value] | None = None) -> None:
        for info in infos:
            value = (values or self._scopes[-1])[info.name]
            declared = decode_type(info.type)
            if declared.type is not None:
                value.type, value.shape = declared.type, declared.shape
            value.doc_string = text(info.doc_string) or None
            if info.metadata_props:
                value.metadata_props.update(decode_metadata(info.metadata_props) or {})

    def _initializer(self, proto: onnx.TensorProto) -> ir.Value:
        value = self._scopes[-1].get(proto.name) or self._define(proto.name)
        value.const_value = tensor = self._weights.read(proto)
        if value.type is None:
            value.type = ir.TensorType(tensor.dtype)
            value.shape = ir.Shape(proto.dims)
        return value

    def _output(self, name: str, nodes: list[ir.Node]) -> ir.Value:
        if name in self._scopes[-1]:
            return self._scopes[-1][name]
        # A value belongs to one graph, so a branch that returns an outer value needs a copy of its own.
        nodes.append(ir.Node("", "Identity", [self._lookup(name, "a graph output")], name=""))
        nodes[-1].outputs[0].name = f"{name}/returned"
        return nodes[-1].outputs[0]

    def _lookup(self, name: str, reader: str) -> ir.Value:
        if (value := self._scopes[-1].get(name)) is not None and value not in self._not_yet_produced:
            return value
        for scope in reversed(self._scopes):
            # Until a subgraph assigns a name that it shares with an outer value, the name means the outer one.
            if (value := scope.get(name)) is not None and value not in self._not_yet_produced:
                return value
        for scope in reversed(self._scopes):
            if name in scope:
                self._sorted = False
                return scope[name]
        raise MalformedGraphError(f"tensor {name!r}, read by {reader}, is not defined")

    def _nodes(self, protos: Sequence[onnx.NodeProto]) -> list[ir.Node]:
        protos = protos[:]  # here and below, because slicing a repeated field is several times faster than iterating
        outputs = [[self._define(name) if name else ir.Value(name="") for name in node.output[:]] for node in protos]
        self._not_yet_produced.update(value for values in outputs for value in values)
        return [self._node(proto, values) for proto, values in zip(protos, outputs, strict=True)]

    def _node(self, proto: onnx.NodeProto, outputs: list[ir.Value]) -> ir.Node:
        op_type = identifier(proto.op_type)
        attributes = proto.attribute
        node = ir.Node(
            identifier(proto.domain),
            op_type,
            [self._lookup(name, op_type) if name else None for name in proto.input[:]],
            [self._attribute(attribute) for attribute in attributes[:]] if attributes else (),
            overload=identifier(proto.overload),
            outputs=outputs,
            name=text(proto.name),
            doc_string=text(proto.doc_string) or None,
            metadata_props=decode_metadata(proto.metadata_props),
        )
        self._not_yet_produced.difference_update(outputs)
        if is_sharded := bool(proto.device_configurations):
            self._pinned.update(
                [*outputs, *(operand for operand in node.inputs if operand is not None and operand.is_initializer())]
            )
        if (is_sharded or self._nodes_may_be_newer) and (extra := _extra_fields(proto, _NODE_FIELDS)):
            ports = [["" if value is None else value.name or "" for value in side] for side in (node.inputs, outputs)]
            self._node_extras[node] = extra, ports
        return node

    def _attribute(self, proto: onnx.AttributeProto) -> ir.Attr:
        # The first IR versions had no type field.
        kind = _Kind(
            proto.type or max((_UNTYPED_FIELDS.get(field.name, 0) for field, _ in proto.ListFields()), default=0)
        )
        reference = identifier(proto.ref_attr_name) or None
        value = None if reference else self._attribute_value(proto, kind)
        return ir.Attr(identifier(proto.name), kind, value, reference, doc_string=text(proto.doc_string) or None)

    def _attribute_value(self, proto: onnx.AttributeProto, kind: ir.AttributeType) -> Any:
        if kind in _PLAIN_FIELDS:
            return getattr(proto, _PLAIN_FIELDS[kind])
        match kind:
            case _Kind.TENSOR:
                return self._weights.read(proto.t)
            case _Kind.TENSORS:
                return [self._weights.read(tensor) for tensor in proto.tensors]
            case _Kind.STRING:
                return _string(proto.s)
            case _Kind.STRINGS:
                return [_string(item) for item in proto.strings]
            case _Kind.GRAPH:
                return self._graph(proto.g)
            case _Kind.GRAPHS:
                return [self._graph(graph) for graph in proto.graphs]
            case _Kind.SPARSE_TENSOR:
                return self._sparse(proto.sparse_tensor)
            case _Kind.SPARSE_TENSORS:
                return tuple(self._sparse(sparse) for sparse in proto.sparse_tensors)
            case _Kind.TYPE_PROTO:
                return decode_type(proto.tp)
            case _Kind.TYPE_PROTOS:
                return [decode_type(item) for item in proto.type_protos]
        return None

    def _sparse(self, proto: onnx.SparseTensorProto) -> onnx.SparseTensorProto:
        self._weights.embed(proto.values)
        self._weights.embed(proto.indices)
        return proto


def _string(data: bytes) -> str:
    """Some runtimes keep binary blobs in string attributes; the encoder turns the surrogates back into bytes."""
    return data.decode(errors="surrogateescape")


def _node_on_cycle(root: ir.Graph) -> ir.Node:
    def sources(node: ir.Node) -> set[ir.Node]:
        return {producer for value in walk.operands(node) if (producer := value.producer()) is not None}

    waiting = {node: sources(node) for node in walk.nodes(root)}
    dependents: dict[ir.Node, list[ir.Node]] = {node: [] for node in waiting}
    for node, producers in waiting.items():
        for producer in producers:
            dependents[producer].append(node)
    ready = [node for node, producers in waiting.items() if not producers]
    for done in ready:
        for node in dependents[done]:
            waiting[node].discard(done)
            if not waiting[node]:
                ready.append(node)
    node = next(node for node, producers in waiting.items() if producers)
    seen = set()
    while node not in seen:
        seen.add(node)
        node = min(waiting[node], key=walk.describe)
    return node
