"""The two half types, and which magnitudes they hold."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxkit.errors import unknown_name
from onnxkit.graph.tensors import Array

MARGIN = 8
"""Other data than that which was seen may give values this many times larger."""


@dataclass(frozen=True)
class HalfType:
    dtype: ir.DataType
    largest: float
    smallest: float
    """Below this, numbers lose digits, and some hardware makes them zero."""

    @classmethod
    def named(cls, name: str) -> HalfType:
        known = {dtype.name.lower(): dtype for dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)}
        if name not in known:
            raise unknown_name("half type", name, known)
        limits = ml_dtypes.finfo(known[name].numpy())  # type: ignore[no-untyped-call]
        return cls(known[name], float(limits.max), float(limits.smallest_normal))

    @property
    def name(self) -> str:
        return self.dtype.name.lower()

    def overflows(self, magnitude: float) -> bool:
        return magnitude > self.largest

    def may_overflow(self, magnitude: float) -> bool:
        return magnitude * MARGIN > self.largest

    def vanishes(self, magnitude: float) -> bool:
        return 0 < magnitude < self.smallest

    def rounded(self, array: Array) -> Array:
        """Finite numbers stay finite."""
        with np.errstate(over="ignore"):
            result = array.astype(self.dtype.numpy())
        if self.overflows(peak(array)):
            saturated = np.clip(array, -self.largest, self.largest).astype(result.dtype)
            return np.where(np.isfinite(array), saturated, result)
        return result


def peak(array: Array) -> float:
    """The largest finite magnitude. Infinity and NaN exist in every float type."""
    if np.isfinite(largest := max(float(array.max(initial=0)), -float(array.min(initial=0)))):
        return largest
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def least(array: Array) -> float:
    """The smallest magnitude that is not zero; infinity if there is none."""
    magnitudes = np.abs(array)
    return float(magnitudes[magnitudes > 0].min(initial=np.inf))
