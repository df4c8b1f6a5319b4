"""Attributes from the text of a flag."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph.tensors import from_array

_Kind = ir.AttributeType

_LISTS = {_Kind.INTS: _Kind.INT, _Kind.FLOATS: _Kind.FLOAT, _Kind.STRINGS: _Kind.STRING}


def attribute(name: str, value: Any, kind: ir.AttributeType | None) -> ir.Attr:
    """An attribute of this kind, or of the first that the value fits. In a text, a list is `1,2`, `1/2` or `[1,2]`."""
    if isinstance(value, np.ndarray) and kind in (None, _Kind.TENSOR):
        return ir.AttrTensor(name, from_array(value))
    for candidate in [kind] if kind else _likely_kinds(value):
        try:
            converted = _converted(value, candidate)
        except (ValueError, TypeError, ArithmeticError):
            continue
        return ir.Attr(name, candidate, converted)
    wanted = f", of type {kind.name}" if kind else ""
    raise OptionError(f"{value!r} is no value for the attribute {name!r}{wanted}")


def _likely_kinds(value: Any) -> list[ir.AttributeType]:
    """Integers come before floats, and those before strings."""
    is_spelled_list = isinstance(value, str) and re.search(r"^\[|\d\s*[,/]\s*-?\.?\d", value) is not None
    return list(_LISTS if is_spelled_list or np.ndim(value) > 0 else _LISTS.values())


def _converted(value: Any, kind: ir.AttributeType) -> Any:
    """The value as an attribute of this kind holds it. Raises ValueError if it does not fit."""
    if kind in _LISTS:
        items = re.split("[,/]", value.strip("[]")) if isinstance(value, str) else np.ravel(value).tolist()
        return [_element(item, _LISTS[kind]) for item in items if item != ""]
    if kind not in _LISTS.values() or value == "":
        raise ValueError
    return _element(value, kind)


def _element(item: Any, kind: ir.AttributeType) -> Any:
    if kind == _Kind.INT:
        return int(np.int64(int({"true": "1", "false": "0"}.get(str(item).lower(), str(item)))))
    if kind != _Kind.FLOAT:
        return str(item).strip("\"'")
    with np.errstate(over="raise"):
        return float(np.float32(float(item)))
