"""Asks onnx's own shape inference about the ops that have no function here."""

from __future__ import annotations

from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir

from onnxkit.graph import constants, edges, marks, schemas, walk
from onnxkit.graph.tensors import Tensor, from_array
from onnxkit.io.encode import encode_node
from onnxkit.shapes import dims
from onnxkit.shapes.dims import Shape
from onnxkit.shapes.fact import MOST_CONTENTS, Fact
from onnxkit.shapes.polynomial import Dim

if TYPE_CHECKING:
    from onnxkit.shapes.facts import Facts

_SIZES_UNRELIABLE = frozenset(
    "AveragePool ConvTranspose Einsum LpPool MaxPool MaxUnpool Range Resize Slice STFT Squeeze Upsample".split()  # noqa: SIM905
)
"""In corner cases onnx and the runtimes disagree about these. Where the functions here give up, only ranks count."""
_FAILURES = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)


def infer(facts: Facts, node: ir.Node) -> list[Fact]:
    """A fact for each output. What the model declares is used only where nothing can be inferred."""
    schema = schemas.schema(node.op_type, facts.opsets.get(node.domain, 0), node.domain)
    if schema is None or not schema.raw.has_type_and_shape_inference_function or walk.subgraphs(node):
        return [_as_declared(facts, node, value) for value in node.outputs]
    symbolic: list[Dim] = []
    types = _output_types(facts, node, schema, symbolic)
    return [_fact(facts, node, value, types.get(f"out{index}"), symbolic) for index, value in enumerate(node.outputs)]


def _as_declared(facts: Facts, node: ir.Node, value: ir.Value) -> Fact:
    """Stored sizes may date from before the inputs were resized, so they count only where the operands bear them out.

    That is an assumption, which is made for an op whose meaning is nowhere in the model or the standard.
    """
    fact = facts.declared(value)
    if fact.shape is None:
        return fact
    is_defined = not node.domain or node.op_identifier() in facts.root.meta.get(marks.FUNCTIONS, ())
    operands = [(facts[operand].shape, constants.tensor_of(operand) is not None) for operand in walk.operands(node)]
    data = [shape for shape, is_weight in operands if not is_weight]
    widths = {size for shape, is_weight in operands if is_weight for size in shape or ()} - {1}

    def is_borne_out(declared: Shape, shape: Shape | None) -> bool:
        if shape is None or len(shape) != len(declared):
            return False
        pairs = [(size, given) for size, given in zip(declared, shape, strict=True) if isinstance(size, int)]
        return all(size == given or (size in widths and isinstance(given, int)) for size, given in pairs)

    def may_follow(declared: Shape, shape: Shape | None) -> bool:
        """Whether a stored number may be what a dynamic size of this further operand was."""
        if shape is None or dims.static(data[0]) is not None:
            return dims.static(shape) is None
        pairs = zip(declared, shape, strict=True) if len(shape) == len(declared) else ()
        return any(isinstance(size, int) and not isinstance(given, int) for size, given in pairs)

    is_trusted = not is_defined and (not data or is_borne_out(fact.shape, data[0]))
    is_trusted = is_trusted and not any(may_follow(fact.shape, shape) for shape in data[1:])
    return fact if is_trusted else facts.without_sizes(value)


def _output_types(
    facts: Facts, node: ir.Node, schema: schemas.Schema, symbolic: list[Dim]
) -> dict[str, onnx.TypeProto]:
    given = {f"in{index}": value for index, value in enumerate(node.inputs) if value is not None}
    types = {name: _type(facts[value], symbolic) for name, value in given.items()}
    if not schema.fits(node) or not all(proto.WhichOneof("value") for proto in types.values()):
        return {}
    if any(
        item.type == ir.AttributeType.TENSOR and item.value.size > 1 << 16 for item in edges.attributes(node).values()
    ):
        return {}
    tensors = {name: constants.tensor_of(value) or _proved(facts[value]) for name, value in given.items()}
    data = {
        name: ir.serde.serialize_tensor(tensor)
        for name, tensor in tensors.items()
        if tensor is not None and tensor.size <= MOST_CONTENTS
    }
    inputs = ["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)]
    outputs = ["" if value.name == "" else f"out{index}" for index, value in enumerate(node.outputs)]
    opsets = [onnx.helper.make_opsetid(*item) for item in facts.opsets.items()]
    try:
        proto = encode_node(node, inputs, outputs)
        return onnx.shape_inference.infer_node_outputs(schema.raw, proto, types, data, opset_imports=opsets)
    except _FAILURES:
        facts.note_failure(node)
        return {}


def _proved(fact: Fact) -> Tensor | None:
    """The tensor that folding will make of a value."""
    if fact.contents is None or fact.dtype is None or dims.static(fact.elements) is None:
        return None
    return from_array(fact.contents.astype(fact.dtype.numpy()))


def _type(fact: Fact, symbolic: list[Dim]) -> onnx.TypeProto:
    if fact.dtype is None:
        return fact.container or onnx.TypeProto()
    if fact.shape is None:
        return onnx.helper.make_tensor_type_proto(fact.dtype, None)
    symbolic += [dim for dim in fact.shape if not isinstance(dim, int)]
    spelled = [dim if isinstance(dim, int) else f"\0{symbolic.index(dim)}" for dim in fact.shape]
    return onnx.helper.make_tensor_type_proto(fact.dtype, spelled)


def _fact(facts: Facts, node: ir.Node, value: ir.Value, proto: onnx.TypeProto | None, symbolic: list[Dim]) -> Fact:
    if proto is None or not proto.WhichOneof("value"):
        declared = facts.declared(value)
        return Fact(declared.dtype, container=declared.container and _without_sizes(declared.container))
    if not proto.HasField("tensor_type"):
        return Fact(container=_without_sizes(proto))
    dtype = ir.DataType(proto.tensor_type.elem_type) or None
    if not proto.tensor_type.HasField("shape") or node.op_type == "Squeeze":
        return Fact(dtype)

    def size(axis: int, dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if node.op_type not in _SIZES_UNRELIABLE:
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                return dim.dim_value
            if dim.dim_param.startswith("\0"):
                return symbolic[int(dim.dim_param[1:])]
        return facts.size_of(value, axis)

    return Fact(dtype, tuple(size(axis, dim) for axis, dim in enumerate(proto.tensor_type.shape.dim)))


def _without_sizes(proto: onnx.TypeProto) -> onnx.TypeProto:
    """The elements of a sequence may differ in shape, whatever the first one has."""
    result = inner = onnx.TypeProto.FromString(proto.SerializeToString())
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return result
