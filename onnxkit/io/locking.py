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
    import errno
    import msvcrt

    def _acquire(folder: Path) -> int:
        descriptor = os.open(folder / ".onnxkit.lock", os.O_CREAT | os.O_RDWR | os.O_TEMPORARY)
        while True:
            try:
                msvcrt.locking(descriptor, msvcrt.LK_LOCK, 1)
                return descriptor
            except OSError as error:
                if error.errno != errno.EDEADLOCK:  # which only says that ten seconds have passed
                    raise

else:
    import fcntl

    def _acquire(folder: Path) -> int:
        descriptor = os.open(folder, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return descriptor
