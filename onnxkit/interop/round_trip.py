"""Keeps what a trip through graphsurgeon would lose: notes, and the types and attributes that it cannot hold."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeVar

import onnx
from google.protobuf.message import Message

_Proto = TypeVar("_Proto", bound=Message)
_Kind = onnx.AttributeProto
_SUPPORTED = {_Kind.FLOAT, _Kind.INT, _Kind.STRING, _Kind.TENSOR, _Kind.GRAPH}
_NODE_FIELDS = ("name", "op_type", "domain", "input", "output", "attribute")
_GRAPH_FIELDS = ("name", "doc_string", "input", "output", "node", "initializer", "sparse_initializer", "value_info")


def copy_of(proto: _Proto, without: tuple[str, ...] = ()) -> _Proto:
    copy = type(proto)()
    copy.CopyFrom(proto)
    for field in without:
        copy.ClearField(field)
    return copy


def subgraphs(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    return {item.name: item.g for item in node.attribute if item.HasField("g")}


def hide_unsupported(graph: onnx.GraphProto) -> None:
    """Remove what graphsurgeon cannot import, and the defaults of inputs, which it would take for constants."""
    for info in _infos(graph):
        if not info.type.tensor_type.elem_type:
            info.ClearField("type")
    inputs = {info.name for info in graph.input}
    _replace(graph.initializer, [tensor for tensor in graph.initializer if tensor.name not in inputs])
    for node in graph.node:
        if not all(map(_is_supported, node.attribute)):
            _replace(node.attribute, list(filter(_is_supported, node.attribute)))
        for body in subgraphs(node).values():
            hide_unsupported(body)


class Originals:
    """Remembers, by graphsurgeon object, the proto that it was imported from."""

    def __init__(self, graph: Any, original: onnx.GraphProto, exported: onnx.GraphProto) -> None:
        """`exported` is what graphsurgeon makes of the graph before any edit."""
        self._main = original, exported
        # The objects are kept, so that no new one can take their ids.
        self._originals = {id(item): (item, proto) for item, proto in _paired(graph, original)}
        self._exported = {id(item): proto for item, proto in _paired(graph, exported)}
        self._by_name = {node.name: node for node in original.node if node.name}

    def restore(self, graph: Any, exported: onnx.GraphProto) -> None:
        _restore_graph(exported, *self._main)
        for item, proto in list(_paired(graph, exported))[1:]:
            _, original = self._originals.get(id(item), (None, None))
            if isinstance(proto, onnx.NodeProto):
                original = original or self._by_name.get(proto.name)  # it may be a copy
                if original is not None:
                    _restore_node(proto, original)
            elif original is not None:
                _restore_graph(proto, original, self._exported[id(item)])
        _drop_outer_constants(exported, {})


def _paired(graph: Any, proto: onnx.GraphProto) -> Iterator[tuple[Any, Any]]:
    """Each graphsurgeon graph and node, with the proto that stands in its place."""
    yield graph, proto
    for node, node_proto in zip(graph.nodes, proto.node, strict=True):
        yield node, node_proto
        for name, body in subgraphs(node_proto).items():
            yield from _paired(node.attrs[name], body)


def _restore_node(node: onnx.NodeProto, original: onnx.NodeProto) -> None:
    node.MergeFrom(copy_of(original, without=_NODE_FIELDS))
    if (node.domain, node.op_type) != (original.domain, original.op_type):
        node.ClearField("overload")
        return
    given = {item.name: item for item in node.attribute}
    for item in original.attribute:
        if item.name not in given and not _is_supported(item):
            node.attribute.append(item)
        elif item.name in given and item.doc_string:
            given[item.name].doc_string = item.doc_string


def _restore_graph(graph: onnx.GraphProto, original: onnx.GraphProto, unedited: onnx.GraphProto) -> None:
    graph.MergeFrom(copy_of(original, without=_GRAPH_FIELDS))
    originals = {info.name: info for info in _infos(original)}
    types = {info.name: info.type for info in _infos(unedited)}
    for info in _infos(graph):
        if (first := originals.get(info.name)) is not None:
            is_retyped = info.HasField("type") and info.type != types.get(info.name)
            kind = copy_of(info.type if is_retyped else first.type)
            info.CopyFrom(first)
            info.type.CopyFrom(kind)
    described = {info.name for info in _infos(graph)}
    graph.value_info.extend(info for info in original.value_info if info.name not in described)
    with_default = {info.name for info in graph.input} & {info.name for info in original.input}
    graph.initializer.extend(tensor for tensor in original.initializer if tensor.name in with_default)


def _drop_outer_constants(graph: onnx.GraphProto, outer: dict[str, onnx.TensorProto]) -> None:
    """The exporter copies a constant into each subgraph that reads it."""
    if outer:
        _replace(graph.initializer, [tensor for tensor in graph.initializer if outer.get(tensor.name) != tensor])
    visible = {**outer, **{tensor.name: tensor for tensor in graph.initializer}}
    for body in (body for node in graph.node for body in subgraphs(node).values()):
        _drop_outer_constants(body, visible)


def _infos(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    return [*graph.value_info, *graph.output, *graph.input]


def _is_supported(attribute: onnx.AttributeProto) -> bool:
    """Whether graphsurgeon keeps the attribute. An empty list loses its type, and a string must be UTF-8."""
    is_text = all(text.decode(errors="ignore").encode() == text for text in (attribute.s, *attribute.strings))
    return is_text and (attribute.type in _SUPPORTED or bool(attribute.ints or attribute.floats or attribute.strings))


def _replace(field: Any, items: list[Any]) -> None:
    copies = [*map(copy_of, items)]
    del field[:]
    field.extend(copies)
