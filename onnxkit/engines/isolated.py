"""Runs an engine in a child process with a deadline, since engines abort and hang."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from onnxkit.engines.engine import CrashError, Engine, Loaded, RefusedError, UnrunnableError
from onnxkit.engines.session import Feed, Outputs
from onnxkit.engines.timing import TimedOutputs
from onnxkit.errors import OptionError

DEADLINE = 900.0
"""In seconds, for one load or one run. QNN takes minutes to compile some published models."""
_LONGEST_MESSAGE = 400
_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from onnxkit.engines.isolated import serve; serve()"


class IsolatedEngine(Engine):
    """One child serves load after load, and is replaced when it dies. Only the last model that it loaded can run."""

    def __init__(self, engine: Engine, deadline: float = DEADLINE) -> None:
        self.engine, self._deadline = engine, deadline
        self.target, self.precision = engine.target, engine.precision
        self.is_the_reference = engine.is_the_reference
        self._child: _Child | None = None

    @property
    def name(self) -> str:
        return self.engine.name

    def load(self, model: Path, feed: Feed) -> Loaded:
        loaded, can_run = self._ask("load", self.engine, model, dict(feed))
        return replace(loaded, run=self._run if can_run else None)  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
            self._child = None

    def _run(self, feed: Feed) -> Outputs:
        try:
            return self._ask("run", dict(feed))  # type: ignore[no-any-return]
        except RefusedError:
            self.close()  # a failed run can leave the device unusable
            raise

    def _ask(self, *request: Any) -> Any:
        self._child = self._child or _Child()
        try:
            answer = self._child.exchange(request, self._deadline)
        except BaseException:
            self.close()
            raise
        if isinstance(answer, Exception):
            raise answer
        return answer


class _Child:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVE, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        self.close = weakref.finalize(self, _end, self._process, self._log)

    def exchange(self, request: object, deadline: float) -> Any:
        self._log.seek(0)
        self._log.truncate()
        with ThreadPoolExecutor(1) as waiter:
            reply = waiter.submit(self._round_trip, request)
            try:
                return reply.result(deadline)
            except TimeoutError:
                raise CrashError(f"it gave no answer within {deadline:g} s") from None
            except (EOFError, OSError, pickle.UnpicklingError):
                raise CrashError(f"{ending(self._process.wait())} {last_words(self._log)}".strip()) from None
            finally:
                if not reply.done():
                    stop(self._process)

    def _round_trip(self, request: object) -> Any:
        assert self._process.stdin is not None and self._process.stdout is not None
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


def _end(process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
    stop(process)
    for stream in (process.stdin, process.stdout, log):
        with suppress(BrokenPipeError):
            stream.close()  # type: ignore[union-attr]


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ends a process that leads its own session, with all that it started."""
    if process.poll() is None:
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def ending(code: int) -> str:
    return f"it crashed ({signal.strsignal(-code)})." if code < 0 else f"it exited with code {code}."


def last_words(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 4 * _LONGEST_MESSAGE))
    return " ".join(log.read().decode(errors="replace").split())[-_LONGEST_MESSAGE:]


def serve() -> None:
    """The child's loop. What the engine prints goes to the log, so that the pipe carries only answers."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    loaded = Loaded()
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        action, *arguments = pickle.load(sys.stdin.buffer)
        answer: object
        try:
            if action == "load":
                engine, model, feed = arguments
                loaded = Loaded()  # the last model's memory goes first
                loaded = engine.load(model, feed)
                answer = replace(loaded, run=None), loaded.run is not None
            else:
                assert loaded.run is not None
                answer = TimedOutputs.of(partial(loaded.run, *arguments))
        except UnrunnableError as error:
            answer = UnrunnableError(str(error))
        except (ImportError, OptionError) as error:
            answer = OptionError(f"the engine does not start: {error}")
        except Exception as error:  # noqa: BLE001 (engines' errors have no common base)
            answer = RefusedError(" ".join(str(error).split())[:_LONGEST_MESSAGE] or type(error).__name__)
        pickle.dump(answer, answers)
        answers.flush()
