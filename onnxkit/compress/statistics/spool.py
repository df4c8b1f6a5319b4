"""Keeps large arrays on disk, so that memory holds only those of the layer at hand."""

from __future__ import annotations

import os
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
    """A file without a name, which goes when the last of its arrays does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="onnxkit-")  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def put(self, array: Array) -> Spooled:
        if array.nbytes <= _LARGEST_IN_MEMORY:
            return array.copy().copy
        shape, dtype = array.shape, array.dtype
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(np.ascontiguousarray(array).data)

        def read() -> Array:
            stored = np.empty(shape, dtype)
            with self._lock:
                self._file.seek(offset)
                self._file.readinto(stored.data)
            return stored

        return read
