"""Repairs element types: wrong declarations, types that need a later opset, and on request operands that differ.

Every run of `slim` comes by here, so types are followed by the schemas alone, which is far quicker than inference.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from functools import cache

import numpy as np
import onnx_ir as ir

from onnxkit.errors import ModelError
from onnxkit.graph import constants, edges, schemas, traits, walk
from onnxkit.graph.schemas import Schema
from onnxkit.passes.repair.forms import raised_for
from onnxkit.rewrite import VERBATIM, Rewriter
from onnxkit.targets.releases import installed

_Type = ir.DataType


class Promotion(Enum):
    """Which operands of different types are cast to the type that holds both."""

    NONE = 0
    FLOATS = 1
    ALL = 2


def settle_types(model: ir.Model, promotion: Promotion) -> Iterator[str]:
    """Raises ModelError for operands of different types that may not be promoted."""
    tracer = _Tracer(model, promotion)
    tracer.trace(model.graph)
    if tracer.casts:
        with Rewriter(model, VERBATIM) as rewriter:
            for node, position, dtype in tracer.casts:
                rewriter.rewire(node, position, rewriter.at(node).Cast(node.inputs[position], to=dtype))
        for node, dtype in {node: dtype for node, _, dtype in tracer.casts}.items():
            yield f"cast the operands of {walk.describe(node)} to {_spelled(dtype)}"

    wrong = [value for value, dtype in tracer.types.items() if _declared(value) not in (None, dtype)]
    for value in wrong[:1]:
        others = f", and the types of {len(wrong) - 1} other tensors" if len(wrong) > 1 else ""
        old, new = _spelled(_declared(value)), _spelled(tracer.types[value])
        yield f"corrected the declared type of {value.name!r} from {old} to {new}{others}"
    for value in wrong:
        value.type = ir.TensorType(tracer.types[value])

    if tracer.later_opsets:
        node, opset = max(tracer.later_opsets.items(), key=lambda item: item[1])
        yield from raised_for(model, node, opset)


class _Tracer:
    """Follows the types that are certain: those of inputs and weights, and what standard ops make of them."""

    def __init__(self, model: ir.Model, promotion: Promotion) -> None:
        self._model, self._opset, self._promotion = model, model.opset_imports.get("", 0), promotion
        self.types = {value: dtype for value in model.graph.inputs if (dtype := _declared(value))}
        self.casts: list[tuple[ir.Node, int, ir.DataType]] = []
        self.later_opsets: dict[ir.Node, int] = {}
        """The nodes whose types only a later version of their op takes."""
        self._calls: dict[object, Sequence[ir.DataType | None]] = {}

    def trace(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None:
                self.types.setdefault(value, value.const_value.dtype)
        for node in graph:
            if node.domain and (function := self._model.functions.get(node.op_identifier())) is not None:
                results = self._of_call(node, function)
            elif (schema := schemas.understood(node, self._opset)) is not None:
                results = self._of_bodies(node) if schema.has_subgraphs else self._of_op(node, schema)
            else:
                continue
            self.types.update((value, dtype) for value, dtype in zip(node.outputs, results, strict=False) if dtype)

    def _of_call(self, node: ir.Node, function: ir.Function) -> Sequence[ir.DataType | None]:
        """Types differ from call to call, so nothing inside the function is repaired."""
        key = function, tuple(None if value is None else self.types.get(value) for value in node.inputs)
        if key not in self._calls and function.opset_imports.get("", self._opset) == self._opset:
            self._calls[key] = []  # in case it calls itself
            inner = _Tracer(self._model, Promotion.NONE)
            inner._calls = self._calls
            inner.types = {value: dtype for value, dtype in zip(function.inputs, key[1], strict=False) if dtype}
            inner.trace(function.graph)
            self._calls[key] = [inner.types.get(value) for value in function.outputs]
        return self._calls.get(key, [])

    def _of_bodies(self, node: ir.Node) -> Sequence[ir.DataType | None]:
        bodies = walk.subgraphs(node)
        for body in bodies:
            self.types.update((value, dtype) for value in body.inputs if (dtype := _declared(value)))
            for inner, outer in _carried(node, body):
                if outer in self.types:
                    self.types[inner] = self.types[outer]
            self.trace(body)
        if node.op_type not in ("If", "Loop", "Scan"):
            return []
        returned = [[self.types.get(value) for value in body.outputs] for body in bodies]
        agreed = [
            first if others.count(first) == len(others) else None for first, *others in zip(*returned, strict=False)
        ]
        return agreed[1:] if node.op_type == "Loop" else agreed  # its body first returns the condition

    def _of_op(self, node: ir.Node, schema: Schema) -> Sequence[ir.DataType | None]:
        bound: dict[str, ir.DataType] = {}
        for position, value in enumerate(node.inputs):
            if (dtype := self.types.get(value)) is None:  # type: ignore[arg-type]
                continue
            variable = schema.type_variable(position)
            if variable in schema.allowed_types and bound.setdefault(variable, dtype) != dtype:
                bound[variable] = self._promoted(node, schema, variable)
            elif not _accepts(node.op_type, self._opset, position, dtype):
                self._note_later_opset(node, position, dtype)
        if node.op_type == "Constant":
            tensor = constants.tensor_of(node.outputs[0])
            return [None if tensor is None else tensor.dtype]
        if node.op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            return [_Type.FLOAT if fill is None else fill.dtype]
        if node.op_type == "QuantizeLinear" and len(walk.operands(node)) < 3:
            return [_NUMBERED.get(node.attributes.get_int("output_dtype") or 0, _Type.UINT8)]
        if node.op_type == "Cast":
            return [_NUMBERED.get(edges.attributes(node)["to"].value)]
        results = [bound.get(variable, fixed) for variable, fixed in _result_types(node.op_type, self._opset)]
        return [*results, *results[-1:] * (len(node.outputs) - len(results))]  # the last may be variadic

    def _promoted(self, node: ir.Node, schema: Schema, variable: str) -> ir.DataType:
        operands = {
            position: self.types[value]
            for position, value in enumerate(node.inputs)
            if value in self.types and schema.type_variable(position) == variable
        }
        mixed = list(dict.fromkeys(operands.values()))
        are_floats = all(dtype.is_floating_point() for dtype in mixed)
        if self._promotion is Promotion.NONE or (self._promotion is Promotion.FLOATS and not are_floats):
            flags = "--promote-types casts them to the wider" + (", and --fp32 makes all float32" if are_floats else "")
            raise ModelError(f"{walk.describe(node)} mixes {' and '.join(map(_spelled, mixed))}; {flags}")
        common = _common_type(mixed)
        loses_digits = common.is_floating_point() and not any(dtype.is_floating_point() for dtype in mixed)
        if loses_digits or node.op_type in traits.PAIR_OPS or not schema.accepts(next(iter(operands)), common):
            spelled = " and ".join(map(_spelled, mixed))
            raise ModelError(f"{walk.describe(node)} mixes {spelled}, and takes no type that stands for both")
        if all(cast[0] is not node for cast in self.casts):
            self.casts += [(node, position, common) for position, dtype in operands.items() if dtype != common]
        return common

    def _note_later_opset(self, node: ir.Node, position: int, dtype: ir.DataType) -> None:
        later = range(self._opset + 1, installed().newest_opset + 1)
        if (
            opset := next((opset for opset in later if _accepts(node.op_type, opset, position, dtype)), None)
        ) is not None:
            self.later_opsets[node] = max(opset, self.later_opsets.get(node, 0))


def _carried(node: ir.Node, body: ir.Graph) -> Iterable[tuple[ir.Value, ir.Value | None]]:
    """The inputs of a body that have the type of one of their node's."""
    if node.op_type == "Loop":
        return zip(body.inputs[2:], node.inputs[2:], strict=False)
    return zip(reversed(body.inputs), reversed(node.inputs), strict=False) if node.op_type == "Scan" else ()


_NUMBERED = {dtype.value: dtype for dtype in _Type if dtype.value}


@cache
def _accepts(op: str, opset: int, position: int, dtype: ir.DataType) -> bool:
    schema = schemas.schema(op, opset)
    return schema is not None and bool(schema.input_types) and schema.accepts(position, dtype)


@cache
def _result_types(op: str, opset: int) -> list[tuple[str, ir.DataType | None]]:
    """For each output its type variable, and its type if the schema allows only one."""
    schema = schemas.schema(op, opset)
    assert schema is not None
    by_spelling = {f"tensor({dtype.name.lower()})": dtype for dtype in _Type}
    found = []
    for formal in schema.raw.outputs:
        only, *others = schema.allowed_types.get(formal.type_str, [formal.type_str])
        found.append((formal.type_str, None if others else by_spelling.get(only)))
    return found


def _common_type(mixed: Sequence[ir.DataType]) -> ir.DataType:
    """As torch promotes: the widest float if there is one, and otherwise the integer type that holds all."""
    floats = [dtype for dtype in mixed if dtype.is_floating_point()]
    if not floats:
        return _Type.from_numpy(np.result_type(*(dtype.numpy() for dtype in mixed)))
    widest = [dtype for dtype in floats if dtype.bitwidth == max(other.bitwidth for other in floats)]
    return widest[0] if len(widest) == 1 else _Type.FLOAT


def _declared(value: ir.Value) -> ir.DataType | None:
    return value.type.dtype or None if isinstance(value.type, ir.TensorType) else None


def _spelled(dtype: ir.DataType | None) -> str:
    return "float32" if dtype == _Type.FLOAT else str(dtype).lower()
