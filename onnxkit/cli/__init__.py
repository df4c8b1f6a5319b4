"""The `onnxkit` command. The library is imported only once the arguments are parsed, so that `--help` is quick."""

from __future__ import annotations

import argparse
import gc
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from onnxkit.cli import commands, console, startup
from onnxkit.cli.parser import parse_arguments
from onnxkit.errors import OnnxkitError

_INTERRUPTED = 130
_BROKEN_PIPE = 141
"""What a shell reports for a program that SIGINT or SIGPIPE has ended."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code.

    That is 0 when done; 1 if outputs differ, --check would change a file, or --strict could not verify; and 2 for bad
    input.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    parsed = parse_arguments(sys.argv[1:] if arguments is None else arguments)
    try:
        with _signals_as_interrupts():
            return _run(parsed)
    except OnnxkitError as error:
        return console.fail(error)
    except KeyboardInterrupt:
        with suppress(OSError):  # after a hang-up there is no terminal
            console.say("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE


def launch() -> int:
    """Run `main` in a process of its own, which need not free its graphs before it exits."""
    startup.own_process()
    exit_code = main()
    gc.freeze()
    return exit_code


def _run(arguments: argparse.Namespace) -> int:
    startup.import_library()
    from onnxkit.cli.invocation import Invocation
    from onnxkit.terminal import showing_progress

    with showing_progress():
        exit_code: int = commands.module_of(arguments.command).run(Invocation.of(arguments))
    sys.stdout.flush()
    return exit_code


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """Let SIGTERM and SIGHUP end the run as Ctrl-C does, so that temporary files are removed."""
    previous = {}
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores one
            previous[number] = signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
