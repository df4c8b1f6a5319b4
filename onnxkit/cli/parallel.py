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
    """Each model with the result of the work on it. What the jobs print does not mix.

    Models that share a file take turns, since the work on one may replace that file.
    """
    groups = _sharing_files(models)
    if len(groups) < 2:
        yield from ((model, work(model)) for model in models)
        return
    # A fork would inherit the runtime's locks without its threads.
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(jobs, len(groups)), spawning, initializer=_start_worker) as pool:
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
    """The models in groups, such that no two groups have a file in common."""
    groups: list[tuple[list[Path], set[Path]]] = []
    for model in models:
        own_files = _files_of(model)
        members, files, apart = [], set(own_files), []
        for other_members, other_files in groups:
            if own_files.isdisjoint(other_files):
                apart.append((other_members, other_files))
            else:
                members += other_members
                files |= other_files
        groups = [*apart, ([*members, model], files)]
    return [members for members, _ in groups]


def _files_of(model: Path) -> set[Path]:
    """The real paths of a model, or of a folder's models, and of their weights."""
    # A worker imports this module before it has set up its start, so the library waits until here.
    from onnxkit.io.folder import folder_at
    from onnxkit.io.load import data_paths
    from onnxkit.io.naming import real

    graphs = [model]
    with suppress(OnnxkitError):  # the model's own job will say so
        if (folder := folder_at(model)) is not None:
            graphs = [model / name for name in folder.names]
    return {real(file) for graph in graphs for file in (graph, *data_paths(graph))}


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes it on
    startup.own_process()
    startup.import_library()


def _captured(work: Callable[[Path], _Result], models: Sequence[Path]) -> tuple[list[_Result], str, str]:
    """The results of a worker's job, with its stdout and stderr.

    A worker that is told to end removes its temporary files first, and takes no further job.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            return [*map(work, models)], out.getvalue(), err.getvalue()
    except KeyboardInterrupt:
        os._exit(130)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
