"""Works on several models at once, each in a process of its own."""

from __future__ import annotations

import io
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TypeVar

from onnxkit.cli import startup
from onnxkit.errors import OnnxkitError

_Result = TypeVar("_Result")


def each(work: Callable[[Path], _Result], models: Sequence[Path], jobs: int) -> Iterator[tuple[Path, _Result]]:
    """Models that share a file take turns, since the work on one may replace it. Their output does not mix."""
    if len(groups := _sharing_files(models)) < 2:
        yield from ((model, work(model)) for model in models)
        return
    # A fork would inherit the runtime's locks without its threads.
    with ProcessPoolExecutor(min(jobs, len(groups)), multiprocessing.get_context("spawn"), _begin) as pool:
        try:
            futures = [pool.submit(_captured, work, group) for group in groups]
            for group, future in zip(groups, futures, strict=True):
                results, out, err = future.result()
                print(err, end="", file=sys.stderr)
                print(out, end="", flush=True)
                yield from zip(group, results, strict=True)
        except BrokenProcessPool as error:
            raise OnnxkitError("a job was killed, perhaps for lack of memory; try fewer --jobs") from error
        except BaseException:
            for worker in multiprocessing.active_children():
                worker.terminate()
            raise


def _sharing_files(models: Sequence[Path]) -> list[list[Path]]:
    from onnxkit.io.folder import folder_at
    from onnxkit.io.load import data_paths
    from onnxkit.io.naming import real

    groups: list[tuple[list[Path], set[Path]]] = []
    for model in models:
        inner = [model]
        with suppress(OnnxkitError):  # the model's own job will say so
            if (folder := folder_at(model)) is not None:
                inner = [model / name for name in folder.names]
        files = {real(path) for it in inner for path in (it, *data_paths(it))}
        joined = [group for group in groups if not files.isdisjoint(group[1])]
        groups = [group for group in groups if group not in joined]
        groups.append(([*(it for group, _ in joined for it in group), model], files.union(*(it for _, it in joined))))
    return [group for group, _ in groups]


def _begin() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes it on
    startup.own_process()
    startup.import_library()


def _captured(work: Callable[[Path], _Result], models: Sequence[Path]) -> tuple[list[_Result], str, str]:
    """When it is told to end, it removes its temporary files first, and takes no further work."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            return [*map(work, models)], out.getvalue(), err.getvalue()
    except KeyboardInterrupt:
        os._exit(130)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
