"""Lets one process at a time rename files in a folder."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with its process, however that ends, and leaves no file behind."""
    descriptor = _acquire(folder)
    try:
        yield
    finally:
        os.close(descriptor)


if sys.platform == "win32":
    import msvcrt

    def _acquire(folder: Path) -> int:
        descriptor = os.open(folder / ".onnxkit.lock", os.O_CREAT | os.O_RDWR | os.O_TEMPORARY)
        msvcrt.locking(descriptor, msvcrt.LK_LOCK, 1)
        return descriptor

else:
    import fcntl

    def _acquire(folder: Path) -> int:
        descriptor = os.open(folder, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return descriptor
