"""One node on its way to another opset: its arguments by name, whether they are inputs or attributes."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxkit.graph import constants, edges, schemas
from onnxkit.graph.names import Names
from onnxkit.graph.schemas import Schema
from onnxkit.graph.tensors import Array
from onnxkit.rewrite import Rewriter
from onnxkit.rewrite.arguments import arrange
from onnxkit.shapes import dims

_Kind = ir.AttributeType
_ELEMENT_TYPES = frozenset(onnx.helper.get_all_tensor_dtypes())
_CONSTANT_ATTRIBUTES = {_Kind.INT: "value_int", _Kind.INTS: "value_ints", _Kind.FLOAT: "value_float"}


class InconvertibleError(Exception):
    """Why the opset cannot express a node."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise InconvertibleError(reason)


class NodeAdapter:
    """A node that is being converted. Steps edit `op` and `arguments`, and emit the nodes needed around the op."""

    def __init__(self, node: ir.Node, schema: Schema, rewriter: Rewriter, names: Names) -> None:
        self.node = node
        self.schema = schema
        self.b = rewriter.at(node)
        self.names = names
        self.facts = rewriter.facts(node.graph)
        self.opset = self.b.opset
        self.op = node.op_type
        self.is_up = self.opset > self.facts.opset
        given = {name: value for name, value in zip(schema.inputs, node.inputs, strict=False) if value is not None}
        self.arguments: dict[str, Any] = {**given, **edges.attributes(node)}
        self._as_given = dict(self.arguments)
        self.afterwards: Callable[[ir.Value], ir.Value] | None = None
        """What to do to the first output."""

    @property
    def data(self) -> ir.Value:
        """The original node's first input."""
        require(self.node.inputs and self.node.inputs[0] is not None, "it has no input")
        return self.node.inputs[0]  # type: ignore[return-value]

    def shape(self, value: ir.Value | None = None) -> dims.Shape:
        value = value or self.data
        if (shape := self.facts[value].shape) is None:
            raise InconvertibleError(f"the rank of {value.name!r} is unknown")
        return shape

    def dtype(self, value: ir.Value | None = None) -> ir.DataType:
        value = value or self.data
        if (dtype := self.facts[value].dtype) is None:
            raise InconvertibleError(f"the type of {value.name!r} is unknown")
        return dtype

    def known(self, name: str) -> Any:
        """The argument, or its default, as a number, string or list. None if it has none or varies."""
        given = self.arguments.get(name, self.schema.defaults.get(name))
        if isinstance(given, ir.Attr):
            given = given.value
        elif isinstance(given, ir.Value):
            given = self._array_of(given)
        if isinstance(given, np.ndarray):
            return given.tolist()
        return list(given) if isinstance(given, tuple) else given

    def _array_of(self, value: ir.Value) -> Array | None:
        source = value.producer()
        if source is not None and source.op_type == "Identity" and source.inputs[0] is not None:
            value = source.inputs[0]  # as a Constant node may have become
        if value.graph is None:
            return None
        if (tensor := constants.tensor_of(value)) is not None:
            return tensor.numpy()
        contents = self.facts[value].contents
        return contents if contents is not None and dims.static(contents.flat) is not None else None

    def constant(self, name: str) -> Any:
        """The argument as `known` gives it. One that varies cannot be converted."""
        found = self.known(name)
        require(found is not None or name not in self.arguments, f"its {name} is not a constant")
        return found

    def drop(self, *names: str) -> None:
        for name in names:
            self.arguments.pop(name, None)

    def rename(self, old: str, new: str) -> None:
        """Give an argument its new name when going up, or its old one when going down."""
        source, target = (old, new) if self.is_up else (new, old)
        if source in self.arguments:
            self.arguments[target] = self.arguments.pop(source)

    def uses_output(self, index: int) -> bool:
        """Whether this output, or a later one, is read."""
        return any(map(edges.is_read, self.node.outputs[index:]))

    def like_data(self, number: Any) -> ir.Value:
        """A number, or a float attribute, as a tensor of the first input's type."""
        if self.facts[self.data].dtype is None or (isinstance(number, ir.Attr) and number.is_ref()):
            return self.emit("CastLike", number, self.data)
        with np.errstate(over="ignore"):
            return self._operand(np.array(getattr(number, "value", number)).astype(self.dtype().numpy()))

    def size(self, axis: int) -> ir.Value:
        """The size of an axis of the first input, as a list of one."""
        return self.emit("Slice", self.emit("Shape", self.data), starts=[axis], ends=[axis + 1 or dims.LARGEST_SIZE])

    def emit(self, op: str, /, *inputs: Any, **arguments: Any) -> ir.Value:
        """Build a node of the wanted opset, and return its result."""
        return self._emit(op, inputs, arguments, 1).outputs[0]

    def is_unchanged(self) -> bool:
        """Whether the original node is right as it stands."""
        after = schemas.schema(self.op, self.opset)
        given = self._as_given
        if after is None or self.op != self.node.op_type or self.afterwards or self.arguments.keys() != given.keys():
            return False
        same_places = after.inputs[: len(self.node.inputs)] == self.schema.inputs[: len(self.node.inputs)]
        is_untouched = all(self.arguments[name] is item for name, item in given.items())
        return is_untouched and same_places and _has_room(after, self.node)

    def build(self) -> list[ir.Value]:
        """Emit the op with its arguments in the places that the wanted opset has for them."""
        if (after := schemas.schema(self.op, self.opset)) is None:
            raise InconvertibleError("that opset has no such op")
        placed = {}
        for name, given in self.arguments.items():
            if name in after.attribute_types:
                placed[name] = self._as_attribute(name, after) if isinstance(given, ir.Value) else given
            elif name in after.inputs:
                placed[name] = self._operand(given)
            else:
                is_default = name in self.schema.defaults and self.known(name) == self.schema.defaults[name]
                require(is_default, f"its {name} does not exist there")
        require(not self.uses_output(after.max_outputs), "it has fewer outputs there")
        repeated = self.node.inputs[len(self.schema.inputs) :]
        node = self._emit(self.op, (), placed, min(len(self.node.outputs), after.max_outputs), repeated)
        node.name, node.doc_string = self.node.name, self.node.doc_string
        require(_has_room(after, node), "an input or attribute that it leaves out is required there")
        first, *rest = node.outputs
        return [self.afterwards(first) if self.afterwards else first, *rest]

    def _as_attribute(self, name: str, after: Schema) -> Any:
        numbers = np.ravel(self.constant(name)).tolist()
        kind = after.attribute_types[name]
        if kind in (_Kind.INTS, _Kind.FLOATS):
            return numbers
        require(len(numbers) == 1, f"its {name} is not one number")
        return float(numbers[0]) if kind == _Kind.FLOAT else numbers[0]

    def _emit(self, op: str, inputs: Any, arguments: dict[str, Any], outputs: int, repeated: Any = ()) -> ir.Node:
        if (schema := schemas.schema(op, self.opset)) is None:
            raise InconvertibleError(f"it would need {op}, which that opset lacks")
        for name, given in arguments.items():
            is_place = name in schema.inputs or (name in schema.attribute_types and not isinstance(given, ir.Value))
            require(is_place or given is None, f"it would need {op} with a variable {name}")
        operands, attributes = arrange(op, schema, inputs, arguments)
        operands = [None if operand is None else self._operand(operand) for operand in (*operands, *repeated)]
        results = getattr(self.b, op)(*operands, outputs=outputs, **{item.name: item for item in attributes})
        for value in results:
            value.name = self.fresh(op)
        node: ir.Node = results[0].producer()
        node.metadata_props.update(self.node.metadata_props)
        return node

    def _operand(self, given: Any) -> ir.Value:
        if isinstance(given, ir.Value):
            return given
        if isinstance(given, ir.Attr) and given.is_ref():  # a parameter of the function around the node
            require(self.opset >= 12 and given.type in _CONSTANT_ATTRIBUTES, f"its {given.name} is not a constant")
            name = _CONSTANT_ATTRIBUTES[given.type]
            return self.emit("Constant", **{name: ir.Attr(name, given.type, None, given.ref_attr_name)})
        given = getattr(given, "value", given)
        if not isinstance(given, np.ndarray):
            is_float = np.size(given) and np.asarray(given).dtype.kind == "f"
            given = np.array(given, np.float32 if is_float else np.int64)
        return self.store(given, self.fresh("constant"))

    def store(self, data: Any, name: str) -> ir.Value:
        value = self.b.constant(data)
        value.name = name
        return value

    def fresh(self, role: str) -> str:
        return self.names.fresh(f"{self.node.outputs[0].name}/{role}")


def _has_room(schema: Schema, node: ir.Node) -> bool:
    """Whether the node fits the schema. Unlike `Schema.fits`, it lets attributes be a function's parameters."""
    inputs = node.inputs
    given = edges.attributes(node)
    return (
        schema.required_inputs <= len(inputs) <= schema.max_inputs
        and len(node.outputs) <= schema.max_outputs
        and all(value is not None or index in schema.optional_inputs for index, value in enumerate(inputs))
        and schema.required_attributes <= given.keys() <= schema.attribute_types.keys()
    )


def require_types(adapter: NodeAdapter) -> None:
    """The wanted opset must allow the types of the node's inputs and outputs."""
    if (after := schemas.schema(adapter.op, adapter.opset)) is None:
        return
    inputs = [(adapter.arguments.get(name), kind) for name, kind in zip(after.inputs, after.input_types, strict=True)]
    outputs = zip(adapter.node.outputs, (formal.type_str for formal in after.raw.outputs), strict=False)
    bound: dict[str, str] = {}
    for value, variable in (*inputs, *outputs):
        if not isinstance(value, ir.Value) or value.graph is None or not value.name:
            continue
        fact = adapter.facts[value]
        if found := f"tensor({fact.dtype.name.lower()})" if fact.dtype else _spelled(fact.container):
            require(found in after.allowed_types.get(variable, (variable,)), f"it does not take {found} there")
            is_consistent = after.has_subgraphs or bound.setdefault(variable, found) == found
            require(is_consistent, f"it cannot mix {bound.get(variable)} and {found} there")


def _spelled(proto: onnx.TypeProto | None) -> str:
    """A type as schemas write it; empty when it is not known."""
    kind = None if proto is None else proto.WhichOneof("value")
    if proto is not None and kind == "tensor_type" and proto.tensor_type.elem_type in _ELEMENT_TYPES:
        return f"tensor({onnx.TensorProto.DataType.Name(proto.tensor_type.elem_type).lower()})"
    if kind in ("sequence_type", "optional_type") and (inner := _spelled(getattr(proto, kind).elem_type)):
        return f"{'seq' if kind == 'sequence_type' else 'optional'}({inner})"
    return ""


@cache
def loses_types(op: str, source: int, opset: int) -> bool:
    """Whether some type that the op took is gone. Where none is, no type need be inferred."""
    before, after = schemas.schema(op, source), schemas.schema(op, opset)
    if before is None or after is None:
        return True
    kept = after.allowed_types
    return before.since != after.since and (
        opset < source or any(not kinds <= kept.get(name, kinds) for name, kinds in before.allowed_types.items())
    )
