"""Keeps large arrays on disk, so that memory holds only those of the layer at hand."""

from __future__ import annotations

import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from onnxkit.graph.tensors import Array

Spooled: TypeAlias = Callable[[], Array]
"""Gives a fresh copy of an array."""

_LARGEST_IN_MEMORY = 1 << 16


class Spool:
    """Its file has no name, and goes when the last of its arrays does."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(prefix="onnxkit-"), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, array: Array) -> Spooled:
        if array.nbytes <= _LARGEST_IN_MEMORY:
            return array.copy().copy
        with self._lock:
            offset, shape, dtype = self._file.seek(0, 2), array.shape, array.dtype
            self._file.write(np.ascontiguousarray(array).data)

        def read() -> Array:
            with self._lock:
                self._file.seek(offset)
                self._file.readinto((found := np.empty(shape, dtype)).data)
            return found

        return read
