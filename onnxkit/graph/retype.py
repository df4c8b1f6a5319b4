"""Changes the element type that values and attributes name."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnxkit.graph import edges
from onnxkit.graph.tensors import Tensor

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def with_element(kind: ir.TypeProtocol | None, dtype: ir.DataType) -> ir.TypeProtocol:
    """A new type, since values may share theirs. A sequence or an optional stays one."""
    if isinstance(kind, (ir.SequenceType, ir.OptionalType)):
        return type(kind)(with_element(kind.elem_type, dtype), denotation=kind.denotation)
    return ir.TensorType(dtype, denotation=None if kind is None else kind.denotation)


def retype_attributes(node: ir.Node, old: ir.DataType, new: ir.DataType, convert: Callable[[Tensor], Tensor]) -> None:
    for name, item in list(edges.attributes(node).items()):
        if name in _TYPE_ATTRIBUTES and item.type == ir.AttributeType.INT and item.value == old:
            node.attributes.add(ir.AttrInt64(name, new.value))
        elif item.type == ir.AttributeType.TENSOR and item.value is not None and item.value.dtype == old:
            node.attributes.add(ir.AttrTensor(name, convert(item.value)))
        elif item.type == ir.AttributeType.TYPE_PROTO and item.value.type and item.value.type.dtype == old:
            changed = ir.TypeAndShape(with_element(item.value.type, new), item.value.shape)
            node.attributes.add(ir.AttrTypeProto(name, changed))
