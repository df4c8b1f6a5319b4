"""Spreads work on separate layers over the cores. Most of numpy takes only one."""

from __future__ import annotations

import ctypes
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Done = TypeVar("Done")

_MOST_WORKERS = 4
"""Each holds a layer's matrices in memory, and more would wait for the interpreter."""


@dataclass(frozen=True)
class Workers:
    pool: Executor
    count: int
    threads_each: int

    def map(self, function: Callable[[Item], Done], items: Iterable[Item]) -> Iterator[Done]:
        """Unlike an executor, this takes an item only when its turn is near, so few are in memory at once."""
        pending = deque[Future[Done]]()
        for item in items:
            pending.append(self.pool.submit(function, item))
            if len(pending) >= 2 * self.count - 1:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


@contextmanager
def workers(threads: int | None, is_concurrent: bool = True) -> Iterator[Workers]:
    """The workers share the threads of matrix products, whose idle ones would spin on the others' cores."""
    threads = threads or os.cpu_count() or 1
    count = min(threads, _MOST_WORKERS if is_concurrent else 1)
    pool = ThreadPoolExecutor(count)
    with threadpool_limits(threads // count, "blas"):
        try:
            yield Workers(pool, count, threads // count)
        finally:
            pool.shutdown(cancel_futures=True)
            _return_free_memory()


def _return_free_memory() -> None:
    """glibc keeps what each thread has freed, which after a large model's layers is gigabytes."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
