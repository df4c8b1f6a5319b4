"""Turns the IR back into a ModelProto, leaving the data of large tensors to the caller."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from onnxkit.graph import marks, walk
from onnxkit.graph.edges import attributes
from onnxkit.graph.tensors import Tensor, shape_of
from onnxkit.io import wire
from onnxkit.io.text import encode_metadata
from onnxkit.io.types import encode_type

NodeExtras = dict[ir.Node, tuple[bytes, list[list[str]]]]
NODE_EXTRAS = "onnxkit.node_extras"
"""In a root graph's `meta`: by node, the serialised fields that the IR drops, and the names that its ports had.

A store on each node would be slow.
"""

_Kind = ir.AttributeType
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)
_LONGEST_INDEX_LIST = 1 << 16


@dataclass
class Skeleton:
    """A ModelProto whose large tensors have no data yet, each paired with the tensor that has it."""

    proto: onnx.ModelProto = field(default_factory=onnx.ModelProto)
    hollow: list[tuple[onnx.TensorProto, Tensor]] = field(default_factory=list)

    def filled(self) -> onnx.ModelProto:
        """The whole model, in memory."""
        for proto, tensor in self.hollow:
            proto.raw_data = tensor.tobytes()
        return self.proto

    def without_data(self) -> onnx.ModelProto:
        """The model as the ONNX checker and converter take it: hollow tensor N is external, at location `#N`."""
        for index, (proto, _) in enumerate(self.take_all_but_index_lists()):
            make_external(proto, location=f"#{index}")
        return self.proto

    def take_all_but_index_lists(self) -> list[tuple[onnx.TensorProto, Tensor]]:
        """Fill in lists of integers, such as a Split's sizes, which shape inference cannot read from a data file."""
        rest = []
        for proto, tensor in self.hollow:
            if tensor.dtype in _INDEX_TYPES and len(tensor.shape) == 1 and tensor.size <= _LONGEST_INDEX_LIST:
                proto.raw_data = tensor.tobytes()
            else:
                rest.append((proto, tensor))
        self.hollow = rest
        return rest


def make_external(proto: onnx.TensorProto, **where: str | int) -> None:
    proto.data_location = onnx.TensorProto.EXTERNAL
    proto.ClearField("external_data")
    for key, value in where.items():
        proto.external_data.add(key=key, value=str(value))


def encode(model: ir.Model) -> Skeleton:
    encoder = _Encoder()
    for root in walk.roots(model):
        encoder.node_extras.update(root.meta.get(NODE_EXTRAS, {}))
    proto = encoder.skeleton.proto
    proto.MergeFromString(model.meta.get(marks.EXTRA_FIELDS, b""))
    proto.ir_version = model.ir_version
    for name in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        if value := getattr(model, name):
            setattr(proto, name, value)
    for domain, version in model.opset_imports.items():
        proto.opset_import.add(domain=domain, version=version)
    encode_metadata(proto.metadata_props, model.metadata_props)
    proto.configuration.extend(map(ir.serde.serialize_model_configuration, model.device_configurations))
    encoder.graph(proto.graph, model.graph)
    for function in model.functions.values():
        encoder.function(proto.functions.add(), function, with_types=model.ir_version >= 10)
    return encoder.skeleton


def encode_node(node: ir.Node, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.NodeProto:
    """One node on its own, with other names for its inputs and outputs."""
    encoder = _Encoder()
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=inputs, output=outputs)
    for attribute in attributes(node).values():
        encoder.attribute(proto.attribute.add(), attribute)
    encoder.skeleton.filled()
    return proto


def _encode_extras(proto: onnx.NodeProto, fields: bytes, old_ports: Sequence[Sequence[str]]) -> None:
    """A sharding spec names one of the node's inputs or outputs, and follows whatever has taken that place."""
    proto.MergeFromString(fields)
    places = zip(old_ports, (proto.input, proto.output), strict=True)
    renamed = {old: new for before, after in places for old, new in zip(before, after, strict=False)}
    for spec in (spec for configuration in proto.device_configurations for spec in configuration.sharding_spec):
        spec.tensor_name = renamed.get(spec.tensor_name, spec.tensor_name)


def _names(values: Iterable[ir.Value | None]) -> list[str]:
    return ["" if value is None else value.name or "" for value in values]


def _encode_value(proto: onnx.ValueInfoProto, value: ir.Value) -> None:
    proto.name = value.name or ""
    encode_type(proto.type, value)
    if value.doc_string:
        proto.doc_string = value.doc_string
    if metadata := value.metadata_props:
        encode_metadata(proto.metadata_props, metadata)


def _is_described(value: ir.Value) -> bool:
    return bool(value.name and (value.type is not None or value.doc_string or value.metadata_props))


class _Encoder:
    def __init__(self) -> None:
        self.skeleton = Skeleton()
        self.node_extras: NodeExtras = {}

    def graph(self, proto: onnx.GraphProto, graph: ir.Graph) -> None:
        proto.MergeFromString(graph.meta.get(marks.EXTRA_FIELDS, b""))
        proto.SetInParent()
        if graph.name:
            proto.name = graph.name
        for value in graph.inputs:
            _encode_value(proto.input.add(), value)
        for value in graph.outputs:
            _encode_value(proto.output.add(), value)
        for value in graph.initializers.values():
            if value.const_value is not None:
                self._tensor(proto.initializer.add(), value.const_value, value.name)
                if (value.doc_string or value.metadata_props) and not (
                    value.is_graph_input() or value.is_graph_output()
                ):
                    _encode_value(proto.value_info.add(), value)
        self._body(proto, graph)
        for node in graph:
            for value in node.outputs:
                if _is_described(value) and not value.is_graph_output():
                    _encode_value(proto.value_info.add(), value)

    def function(self, proto: onnx.FunctionProto, function: ir.Function, with_types: bool) -> None:
        proto.name, proto.domain = function.name, function.domain
        if function.overload:
            proto.overload = function.overload
        proto.input.extend(_names(function.inputs))
        proto.output.extend(_names(function.outputs))
        for domain, version in function.opset_imports.items():
            proto.opset_import.add(domain=domain, version=version)
        for parameter in function.attributes.values():
            if parameter.value is None:
                proto.attribute.append(parameter.name)
            else:
                self.attribute(proto.attribute_proto.add(), parameter)
        self._body(proto, function.graph)
        if with_types:
            values = [*function.inputs, *(value for node in function for value in node.outputs)]
            for value in filter(_is_described, values):
                _encode_value(proto.value_info.add(), value)

    def _body(self, proto: onnx.GraphProto | onnx.FunctionProto, graph: ir.Graph) -> None:
        if graph.doc_string:
            proto.doc_string = graph.doc_string
        encode_metadata(proto.metadata_props, graph.metadata_props)
        add = proto.node.add
        for node in graph:
            encoded = add(op_type=node.op_type, input=_names(node.inputs), output=_names(node.outputs))
            if name := node.name:
                encoded.name = name
            if domain := node.domain:
                encoded.domain = domain
            if overload := node.overload:
                encoded.overload = overload
            if node.doc_string:
                encoded.doc_string = node.doc_string
            for attribute in attributes(node).values():
                self.attribute(encoded.attribute.add(), attribute)
            if metadata := node.metadata_props:
                encode_metadata(encoded.metadata_props, metadata)
            for configuration in node.device_configurations:
                encoded.device_configurations.append(ir.serde.serialize_node_device_configuration(configuration))
            if node in self.node_extras:
                _encode_extras(encoded, *self.node_extras[node])

    def attribute(self, proto: onnx.AttributeProto, attribute: ir.Attr) -> None:
        proto.name, value = attribute.name, attribute.value
        proto.type = attribute.type.value  # type: ignore[assignment]
        if attribute.doc_string:
            proto.doc_string = attribute.doc_string
        if attribute.ref_attr_name:
            proto.ref_attr_name = attribute.ref_attr_name
            return
        match attribute.type:
            case _Kind.INT:
                proto.i = value
            case _Kind.INTS:
                proto.ints.extend(value)
            case _Kind.FLOAT:
                proto.f = value
            case _Kind.FLOATS:
                proto.floats.extend(value)
            case _Kind.STRING:
                proto.s = _bytes(value)
            case _Kind.STRINGS:
                proto.strings.extend(map(_bytes, value))
            case _Kind.TENSOR:
                self._tensor(proto.t, value, value.name)
            case _Kind.TENSORS:
                for tensor in value:
                    self._tensor(proto.tensors.add(), tensor, tensor.name)
            case _Kind.GRAPH:
                self.graph(proto.g, value)
            case _Kind.GRAPHS:
                for graph in value:
                    self.graph(proto.graphs.add(), graph)
            case _Kind.SPARSE_TENSOR:
                proto.sparse_tensor.CopyFrom(value)
            case _Kind.SPARSE_TENSORS:
                proto.sparse_tensors.extend(value)
            case _Kind.TYPE_PROTO:
                encode_type(proto.tp, value)
            case _Kind.TYPE_PROTOS:
                for item in value:
                    encode_type(proto.type_protos.add(), item)

    def _tensor(self, proto: onnx.TensorProto, tensor: Tensor, name: str | None) -> None:
        is_bulk = tensor.dtype != ir.DataType.STRING and tensor.nbytes >= wire.BULK_BYTES
        if isinstance(tensor, ir.TensorProtoTensor) and not is_bulk and len(tensor.raw.raw_data) < wire.BULK_BYTES:
            proto.CopyFrom(tensor.raw)
            proto.ClearField("metadata_props")
        else:
            proto.data_type = tensor.dtype.value
            proto.dims.extend(shape_of(tensor))
            if tensor.doc_string:
                proto.doc_string = tensor.doc_string
            if is_bulk:
                self.skeleton.hollow.append((proto, tensor))
            elif tensor.dtype == ir.DataType.STRING:
                proto.string_data.extend(map(_bytes, tensor.numpy().flat))
            else:
                proto.raw_data = tensor.tobytes()
        if name:
            proto.name = name
        encode_metadata(proto.metadata_props, tensor.metadata_props)


def _bytes(value: str | bytes) -> bytes:
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value
