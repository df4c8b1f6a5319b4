"""Whether a constant or an attribute is the one that a pattern spells out."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxkit.graph.tensors import Array, Tensor
from onnxkit.rewrite.pattern.language import Numbers


def holds(tensor: Tensor, pattern: Numbers) -> bool:
    """The tensor has as many elements as the pattern."""
    pairs = zip(tensor.numpy().ravel().tolist(), pattern.values.ravel().tolist(), strict=True)
    return all(_is_number(given, wanted, tensor.dtype, pattern.rounded) for given, wanted in pairs)


def _is_number(given: float, wanted: float, dtype: ir.DataType, rounded: bool) -> bool:
    if not dtype.is_floating_point():
        return given == wanted
    if rounded:
        # Exporters round to float32 first, or compute in it, which may cost one more unit in the last place.
        return abs(given - wanted) <= abs(wanted) * float(ml_dtypes.finfo(dtype.numpy()).eps)  # type: ignore[no-untyped-call]
    with np.errstate(over="ignore", under="ignore"):
        stored = float(np.array(wanted, np.float64).astype(dtype.numpy()))
    return repr(given) == repr(stored) and bool(stored) == bool(wanted) and np.isinf(stored) == np.isinf(wanted)


def is_attribute(given: object, wanted: object, rank: int | None = None) -> bool:
    """With a rank the numbers are axes, which may be counted from either end."""
    given, wanted = _plain(given), _plain(wanted)
    if isinstance(wanted, (list, tuple)):
        if not isinstance(given, (list, tuple)) or len(given) != len(wanted):
            return False
        return all(is_attribute(*pair, rank) for pair in zip(given, wanted, strict=True))
    if isinstance(wanted, float) and isinstance(given, float):
        with np.errstate(over="ignore"):
            return bool(np.float32(wanted) == np.float32(given))  # which is how attributes are stored
    if rank is not None and isinstance(wanted, int) and isinstance(given, int):
        return given + rank * (given < 0) == wanted + rank * (wanted < 0)
    return given == wanted


def _plain(item: object) -> object:
    if isinstance(item, ir.TensorProtocol):
        array: Array = item.numpy()
        return array.tolist()
    return item.tolist() if isinstance(item, (np.ndarray, np.generic)) else item
