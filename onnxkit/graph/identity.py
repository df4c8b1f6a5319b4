"""Keys that are equal exactly when two nodes or two tensors are interchangeable."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import onnx_ir as ir

from onnxkit.graph import constants, edges, grids, schemas, tensors, traits
from onnxkit.graph.tensors import Tensor

_Kind = ir.AttributeType
_DEFAULTED_KINDS = _Kind.INT, _Kind.STRING
_PLAIN_KINDS = *_DEFAULTED_KINDS, _Kind.INTS, _Kind.FLOAT, _Kind.FLOATS, _Kind.STRINGS
_LARGEST_READ_AT_ONCE, _LARGEST_SETTING = 64, 1024
_Numbering = dict[ir.Value | None, Hashable]


def tensor_key(tensor: Tensor) -> Hashable:
    return tensor.dtype, tensors.shape_of(tensor), tensors.digest(tensor)


def stored_key(tensor: Tensor) -> Hashable:
    """A key that tells apart the tensors of two copies of one model, without reading the weights."""
    if isinstance(tensor, tensors.FileTensor) and tensor.size > _LARGEST_SETTING:
        return tensor.dtype, tensors.shape_of(tensor), tensor.file, tensor.offset
    return tensor_key(tensor)


def node_key(node: ir.Node, schema: schemas.Schema) -> Hashable:
    """Commutative operands are unordered, and an attribute that has its default counts as left out."""
    op_type, inputs = node.op_type, node.inputs
    operands = frozenset(inputs) if op_type in traits.COMMUTATIVE_OPS else inputs
    return op_type, operands, _attributes_key(node, schema.defaults, {}), _outputs_key(node)


def op_key(node: ir.Node) -> Hashable:
    """What the node does, apart from its operands and its bodies."""
    given = sorted(edges.attributes(node).items())
    attributes = (
        (name, attribute.ref_attr_name or attribute.type == _Kind.GRAPH or _attribute_key(attribute, {}))
        for name, attribute in given
    )
    return node.domain, node.op_type, node.overload, len(node.outputs), *attributes


def attribute_key(attribute: ir.Attr) -> Hashable:
    return _attribute_key(attribute, {})


def bodies_by_name(node: ir.Node) -> list[ir.Graph]:
    return [
        attribute.value
        for _, attribute in sorted(edges.attributes(node).items())
        if attribute.type == _Kind.GRAPH and attribute.value is not None
    ]


def _outputs_key(node: ir.Node) -> Hashable:
    outputs = node.outputs
    return len(outputs) == 1 or tuple(value.name == "" for value in outputs)


def _attributes_key(node: ir.Node, defaults: dict[str, object], numbering: _Numbering) -> Hashable:
    if not (given := edges.attributes(node)):
        return ()
    return tuple(
        [
            (name, _attribute_key(item, numbering))
            for name, item in sorted(given.items())
            if item.type not in _DEFAULTED_KINDS or item.value != defaults.get(name)
        ]
    )


def _attribute_key(attribute: ir.Attr, numbering: _Numbering) -> Hashable:
    if attribute.type in _PLAIN_KINDS:
        return repr(attribute.value)  # which tells -0.0 from 0.0
    match attribute.type:
        case _Kind.TENSOR:
            return tensor_key(attribute.value)
        case _Kind.GRAPH:
            return _graph_key(attribute.value, numbering)
        case _Kind.TENSORS:
            return tuple(map(tensor_key, attribute.value))
        case _Kind.TYPE_PROTO | _Kind.TYPE_PROTOS:
            return repr(attribute.value)
        case _Kind.SPARSE_TENSOR:
            return attribute.value.SerializeToString(deterministic=True)  # type: ignore[no-any-return]
    return id(attribute)


def _graph_key(graph: ir.Graph, numbering: _Numbering) -> Hashable:
    """Local values go by their number, constants by their bytes, and outer values by identity."""
    for value in graph.inputs:
        numbering[value] = len(numbering)
    for value in graph.initializers.values():
        if (tensor := constants.tensor_of(value)) is not None:
            numbering[value] = tensor_key(tensor)
    steps: list[Hashable] = [len(graph.inputs)]
    for node in graph:
        inputs = tuple(numbering.get(value, value) for value in node.inputs)
        steps.append((node.domain, node.op_type, inputs, _attributes_key(node, {}, numbering), _outputs_key(node)))
        for value in node.outputs:
            numbering[value] = len(numbering)
    return *steps, tuple(numbering.get(value, value) for value in graph.outputs)


class EqualTensors:
    """Finds the first constant with the same bytes, reading no more of each than it takes to tell them apart.

    Quantised constants must also be read on the same grid.
    """

    def __init__(self) -> None:
        self._first: dict[Hashable, ir.Value | None] = {}
        self._keys: dict[ir.Value, list[Hashable]] = {}
        self._firsts: set[ir.Value] = set()

    def first_like(self, value: ir.Value) -> ir.Value:
        """The earliest constant that was shown here and equals this one, which may be itself."""
        depth = 0
        while value not in self._firsts:
            key = self._key(value, depth)
            found = self._first.setdefault(key, value)
            if found is value:
                self._firsts.add(value)
            elif found is not None:
                if isinstance(key, _ExactKey):
                    return found
                # The two look alike so far, so both need a closer look.
                self._first[key], self._first[self._key(found, depth + 1)] = None, found
            depth += 1
        return value

    def forget(self, value: ir.Value) -> None:
        self._firsts.discard(value)
        for key in self._keys.pop(value, ()):
            if self._first.get(key) is value:
                del self._first[key]

    def _key(self, value: ir.Value, depth: int) -> Hashable:
        """A key that grows with the depth: the type and shape, then a sample, and at last all the bytes."""
        tensor = value.const_value
        keys = self._keys.setdefault(value, [])
        assert tensor is not None
        if not keys:
            kind = tensor.dtype, tensors.shape_of(tensor)
            is_small = math.prod(kind[1]) <= _LARGEST_READ_AT_ONCE
            keys.append(_ExactKey(kind, _contents(tensor), grids.grid_of(value)) if is_small else kind)
        while len(keys) <= depth:
            keys.append(
                ("sample", keys[0], tensors.sample(tensor))
                if len(keys) == 1
                else _ExactKey(keys[0], tensors.digest(tensor), grids.grid_of(value))
            )
        return keys[depth]


def _contents(small: Tensor) -> bytes:
    return tensors.digest(small) if small.dtype == ir.DataType.STRING else small.tobytes()


class _ExactKey(NamedTuple):
    kind: Hashable
    contents: bytes
    """The tensor's bytes, or their digest."""
    grid: Hashable
