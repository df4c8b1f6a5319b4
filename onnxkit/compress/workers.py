"""Spreads work on separate layers over the cores. Most of numpy takes only one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

from threadpoolctl import threadpool_limits

_MOST_WORKERS = 4
"""Each holds a layer's matrices in memory, and more would wait for the interpreter."""


@contextmanager
def workers(threads: int | None) -> Iterator[Executor]:
    """The workers share the threads of matrix products, whose idle ones would spin on the others' cores."""
    threads = threads or os.cpu_count() or 1
    count = min(threads, _MOST_WORKERS)
    with threadpool_limits(threads // count, "blas"), ThreadPoolExecutor(count) as pool:
        yield pool
