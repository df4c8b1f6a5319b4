"""Turns the Python arguments of a builder call into the inputs and attributes that the opset expects."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.errors import RuleError
from onnxkit.graph.schemas import Schema
from onnxkit.graph.tensors import from_array

_Kind = ir.AttributeType


def arrange(
    op: str, schema: Schema | None, inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], list[ir.Attr]]:
    """A keyword such as `axes` is an attribute at one opset and an input at another."""
    operands, attributes = list(inputs), []
    for name, given in keywords.items():
        if given is None:
            continue
        if schema is None or name in schema.attribute_types:
            attributes.append(_attribute(name, given, _Kind(schema.attribute_types[name]) if schema else None))
        elif name in schema.inputs:
            index = schema.inputs.index(name)
            operands += [None] * (index + 1 - len(operands))
            operands[index] = given
        else:
            raise TypeError(f"{op} has no attribute or input named {name!r} at this opset")
    while operands and operands[-1] is None:
        operands.pop()
    return operands, attributes


def _attribute(name: str, given: Any, kind: ir.AttributeType | None) -> ir.Attr:
    if isinstance(given, ir.Attr):
        return given if given.name == name else ir.Attr(name, given.type, given.value)
    if isinstance(given, np.ndarray) and kind in (None, _Kind.TENSOR):
        given = from_array(given)
    elif isinstance(given, np.generic | np.ndarray):
        given = given.tolist()
    return ir.convenience.convert_attribute(name, list(given) if isinstance(given, range) else given, kind)


def literal_type(
    schema: Schema | None, index: int, operands: Sequence[Any], dtype_of: Callable[[ir.Value], ir.DataType | None]
) -> ir.DataType:
    """The type that a Python number or list takes as this input: that of the inputs that it must agree with."""
    if schema is not None:
        for other, operand in enumerate(operands):
            if isinstance(operand, ir.Value) and schema.type_variable(other) == schema.type_variable(index):
                if (dtype := dtype_of(operand)) is None:
                    raise UnbuildableError(f"the type of {operand.name!r} is unknown")
                return dtype
    kind = np.asarray(operands[index]).dtype.kind if np.size(operands[index]) else "i"
    natural = {"b": ir.DataType.BOOL, "i": ir.DataType.INT64, "U": ir.DataType.STRING}.get(kind, ir.DataType.FLOAT)
    return natural if schema is None or schema.accepts(index, natural) else ir.DataType.FLOAT


class UnbuildableError(RuleError):
    """What a rule asked for cannot be built here, so the rule declines."""
