"""The values that `--set-input` and `--set-weight` take."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkit.data.arrays import read_arrays
from onnxkit.errors import OptionError
from onnxkit.graph.tensors import Array
from onnxkit.pairs import key_and_text, pair
from onnxkit.verify.feeds.maker import converted


def assignment(text: str) -> tuple[str, Any]:
    """`NAME=VALUE`, where the value is a number, a list, `true`, `false`, a string in quotes or an .npy file."""
    if text.lower().endswith(".npy"):
        name, file = key_and_text(text)
        return name, Path(file)
    name, value = pair(text)
    spelled = {"True": "true", "False": "false"}.get(value, value)
    numbers = json.loads(f"[{spelled}]")
    return name, numbers[0] if len(numbers) == 1 else numbers


def read(name: str, value: Any, dtype: ir.DataType, kind: str) -> Array:
    """The given value as an array of this type."""
    try:
        array = np.asarray(read_arrays(Path(value)) if is_file(value) else value)
    except ValueError:
        raise OptionError(f"the rows of the value for {name!r} differ in length") from None
    found: Array = converted(name, array, dtype, kind)
    if dtype.is_floating_point() and array.dtype.kind in "iuf" and (np.isfinite(array) & ~np.isfinite(found)).any():
        raise OptionError(f"{kind} {name!r} takes {dtype.name.lower()}, in which a given number would be infinite")
    return found


def is_file(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and value.lower().endswith(".npy"))


def fingerprint(value: Any) -> str:
    """A text that is the same for the same data, wherever that is stored."""
    given = read_arrays(Path(value)) if is_file(value) else value
    array = given if isinstance(given, np.ndarray) else np.array(given, object)
    data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return f"{list(array.shape)} {hashlib.sha256(data).hexdigest()}"
