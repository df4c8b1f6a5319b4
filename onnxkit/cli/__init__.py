"""The `onnxkit` command. A command's module imports the library only when it runs, so that `--help` is quick."""

from __future__ import annotations

import argparse
import gc
import importlib
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from onnxkit.cli import commands, console, startup
from onnxkit.errors import OnnxkitError

_EXAMPLES = """examples:
  onnxkit slim model.onnx       write model.slim.onnx, verified against the original
  onnxkit inspect model.onnx    its inputs, outputs, ops, parameters and FLOPs
  onnxkit slim --help           the flags of one command
"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit codes: 0 done; 1 outputs differ, --check would change a file, or --strict could not verify; 2 bad input."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    options = _parse(sys.argv[1:] if arguments is None else list(arguments))
    # These end the run as Ctrl-C does, so that temporary files are removed. Under nohup, SIGHUP stays ignored.
    stops = (it for it in signal.Signals if it.name in ("SIGTERM", "SIGHUP") and signal.getsignal(it) != signal.SIG_IGN)
    previous = {number: signal.signal(number, signal.default_int_handler) for number in stops}
    try:
        startup.import_library()
        from onnxkit.terminal import showing_progress

        with showing_progress():
            code: int = options.run(options)
        sys.stdout.flush()
        return code
    except OnnxkitError as error:
        return console.fail(error)
    except KeyboardInterrupt:
        with suppress(OSError):  # after a hang-up there is no terminal
            console.say("interrupted")
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def launch() -> int:
    """`main` for a process of its own, which need not take its graphs apart before it exits."""
    startup.own_process()
    code = main()
    gc.freeze()
    return code


def _parse(arguments: list[str]) -> argparse.Namespace:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "onnxkit", description="ONNX graph surgery.", epilog=_EXAMPLES, formatter_class=layout
    )
    parser.add_argument("--version", action=console.ShowVersion, nargs=0, help="show the version and exit")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    names = [found.name for found in pkgutil.iter_modules(commands.__path__)]
    for name in [it for it in arguments[:1] if it in names] or names:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        summary = module.SUMMARY
        command = choices.add_parser(
            name, help=summary, description=summary, epilog=module.EXAMPLES, formatter_class=layout, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    if arguments and arguments[0] in choices.choices:  # file names may stand between flags
        return choices.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)
