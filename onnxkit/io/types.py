"""Value types, to and from protobuf. onnx-ir has no class for maps."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from onnxkit.io.text import text


class VerbatimType:
    """A type that onnx-ir cannot express, carried along as protobuf."""

    def __init__(self, proto: onnx.TypeProto) -> None:
        self.proto = onnx.TypeProto.FromString(proto.SerializeToString())
        self.denotation: str | None = None
        self.dtype: Any = None
        self.elem_type: Any = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VerbatimType) and self.proto == other.proto

    def __hash__(self) -> int:
        return hash(self.proto.SerializeToString())


def decode_type(proto: onnx.TypeProto) -> ir.TypeAndShape:
    kind = proto.WhichOneof("value")
    denotation = text(proto.denotation) or None
    if kind is None:
        return ir.TypeAndShape(None, None)
    if kind == "tensor_type" and proto.tensor_type.elem_type in ir.DataType._value2member_map_:
        tensor = proto.tensor_type
        shape = _decode_shape(tensor.shape) if tensor.HasField("shape") else None
        return ir.TypeAndShape(ir.TensorType(ir.DataType(tensor.elem_type), denotation=denotation), shape)
    if kind in ("sequence_type", "optional_type"):
        inner = decode_type(getattr(proto, kind).elem_type)
        if inner.type is not None and not isinstance(inner.type, VerbatimType):
            wrapper = ir.SequenceType if kind == "sequence_type" else ir.OptionalType
            return ir.TypeAndShape(wrapper(inner.type, denotation=denotation), inner.shape)
    return ir.TypeAndShape(VerbatimType(proto), None)


def _decode_shape(proto: onnx.TensorShapeProto) -> ir.Shape:
    given = proto.dim[:]
    dims = [dim.dim_value if dim.HasField("dim_value") else text(dim.dim_param) or None for dim in given]
    return ir.Shape(dims, [text(dim.denotation) or None for dim in given])


def encode_type(proto: onnx.TypeProto, value: ir.Value | ir.TypeAndShape) -> None:
    kind, shape = value.type, value.shape
    if isinstance(kind, VerbatimType):
        proto.CopyFrom(kind.proto)
    elif type(kind) is ir.TensorType and not kind.denotation:  # the common case, twice as fast
        tensor = proto.tensor_type
        tensor.elem_type = kind.dtype.value
        if shape is not None:
            _encode_shape(tensor.shape, shape)
    elif kind is not None:
        ir.serde.serialize_type_into(proto, kind)
        if shape is not None:
            ir.serde.serialize_shape_into(proto, shape)


def _encode_shape(proto: onnx.TensorShapeProto, shape: ir.Shape) -> None:
    proto.SetInParent()
    add = proto.dim.add
    for axis, dim in enumerate(shape):
        if isinstance(dim, int):
            add(dim_value=dim, denotation=shape.get_denotation(axis))
        else:
            add(dim_param=dim.value, denotation=shape.get_denotation(axis))
