"""Reads ranges of a file of weights, and notices if the file has changed."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnxkit.errors import ModelError

_SMALL_BYTES, _MOST_SMALL_READS = 16 << 10, 2048


@dataclass(frozen=True)
class DataFile:
    """A file that holds weights, and how it looked when the model was loaded."""

    path: Path
    size: int
    stamp: tuple[int, ...]
    """A copy can keep a file's size and date, but not its inode and the time at which that last changed."""
    _small_reads: dict[tuple[int, int], npt.NDArray[Any]] = field(default_factory=dict, compare=False, repr=False)
    """Each round of rules asks for the same biases. They go with the load: a write through a map leaves no stamp."""

    @classmethod
    def at(cls, path: Path) -> DataFile:
        status = path.stat()
        return cls(path.resolve(), status.st_size, _stamp(status))

    def is_unchanged(self) -> bool:
        try:
            return _stamp(self.path.stat()) == self.stamp
        except OSError:
            return False

    def require_unchanged(self) -> None:
        if not self.is_unchanged():
            raise ModelError(f"{self.path} changed after the model was loaded from it; load the model again")

    def read(self, offset: int, length: int) -> npt.NDArray[Any]:
        if length > _SMALL_BYTES:
            return self._read(offset, length)
        if (data := self._small_reads.get((offset, length))) is None:
            if len(self._small_reads) >= _MOST_SMALL_READS:
                self._small_reads.clear()
            data = self._small_reads[offset, length] = self._read(offset, length)
        return data.copy()

    def _read(self, offset: int, length: int) -> npt.NDArray[Any]:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                file.readinto((data := np.empty(length, np.uint8)).data)
        except OSError as error:
            raise ModelError(f"cannot read the weights in {self.path}: {error.strerror}") from error
        self.require_unchanged()  # and so was not too short
        return data

    def mapped(self, offset: int, dtype: ir.DataType, shape: Sequence[int]) -> npt.NDArray[Any]:
        """Never keep it: Windows cannot replace a file that is mapped."""
        self.require_unchanged()
        start = offset - offset % mmap.ALLOCATIONGRANULARITY
        count = math.prod(shape)
        with self.path.open("rb", buffering=0) as file:
            length = offset - start + count * int(dtype.itemsize)
            pages = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=start)
        return np.frombuffer(pages, dtype.numpy(), count, offset - start).reshape(shape)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns
