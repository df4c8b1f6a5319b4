"""Attributes from the text of a flag."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.errors import OptionError
from onnxkit.graph.tensors import from_array

_Kind = ir.AttributeType
_ELEMENTS = {_Kind.INT: int, _Kind.FLOAT: float, _Kind.STRING: str}
_LISTS = {_Kind.INTS: _Kind.INT, _Kind.FLOATS: _Kind.FLOAT, _Kind.STRINGS: _Kind.STRING}


def attribute(name: str, value: Any, kind: ir.AttributeType | None) -> ir.Attr:
    """Without a `kind`, the value's own decides. In a text, a list is `1,2`, `1/2` or `[1,2]`."""
    if isinstance(value, np.ndarray) and kind in (None, _Kind.TENSOR):
        return ir.AttrTensor(name, from_array(value))
    is_list = np.ndim(value) > 0 or (
        isinstance(value, str) and re.search(r"^\[|\d\s*[,/]\s*-?\.?\d", value) is not None
    )
    items = re.split("[,/]", value.strip("[]")) if isinstance(value, str) else np.ravel(value).tolist()
    for option in [kind] if kind else _LISTS if is_list else _ELEMENTS:
        if (element := _LISTS.get(option, option)) not in _ELEMENTS:
            break
        try:
            found = [_element(it, element) for it in (items if option in _LISTS else [value]) if it != ""]
        except (ValueError, TypeError, ArithmeticError):
            continue
        if option in _LISTS or found:
            return ir.Attr(name, option, found if option in _LISTS else found[0])
    raise OptionError(f"{value!r} is no value for the attribute {name!r}" + (f", of type {kind.name}" if kind else ""))


def _element(item: Any, kind: ir.AttributeType) -> Any:
    if kind == _Kind.INT:
        return int(np.int64(int({"true": "1", "false": "0"}.get(str(item).lower(), str(item)))))
    if kind != _Kind.FLOAT:
        return str(item).strip("\"'")
    with np.errstate(over="raise"):
        return float(np.float32(float(item)))
