"""A converter or a compiler that stands for an engine."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import IO

from onnxkit.engines.engine import CrashError, Engine, Loaded, RefusedError
from onnxkit.engines.isolated import DEADLINE, ending, last_words, stop
from onnxkit.engines.session import Feed
from onnxkit.errors import OptionError

PLACEHOLDER = "{}"
_OUTPUT = "{out}"


class CommandEngine(Engine):
    """A command that exits with 0 if it takes the model whose path stands for `{}`. No shell runs it.

    Some converters exit with 0 whatever happens, so a command with `{out}` must also write something there.
    """

    def __init__(self, line: str, deadline: float = DEADLINE) -> None:
        try:
            self._words = shlex.split(line.replace("\\", "\\\\") if os.name == "nt" else line)
        except ValueError as error:
            raise OptionError(f"cannot read the engine's command {line!r}: {error}") from None
        if not any(PLACEHOLDER in word for word in self._words[1:]):
            raise OptionError(f"the engine's command {line!r} needs {PLACEHOLDER} where the model's path goes")
        if shutil.which(self._words[0]) is None:
            raise OptionError(f"the engine's command {self._words[0]!r} is not a program that can be run")
        self._deadline = deadline

    @property
    def name(self) -> str:
        """The program's name, or that of the script if an interpreter runs one."""
        program, first = Path(self._words[0]), Path(self._words[1])
        return (first if first.suffix in (".py", ".sh", ".js") else program).name

    def load(self, model: Path, feed: Feed) -> Loaded:
        with tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory() as scratch:
            output = str(Path(scratch, "converted"))
            words = [word.replace(_OUTPUT, output).replace(PLACEHOLDER, str(model)) for word in self._words]
            process = _started(words, log)
            try:
                code = process.wait(self._deadline)
            except subprocess.TimeoutExpired:
                raise CrashError(f"it did not end within {self._deadline:g} s") from None
            finally:
                stop(process)
            if code < 0:
                raise CrashError(f"{ending(code)} {last_words(log)}".strip())
            if code > 0:
                raise RefusedError(last_words(log) or ending(code))
            if any(_OUTPUT in word for word in self._words) and not any(Path(scratch).iterdir()):
                raise RefusedError(last_words(log) or "it wrote nothing")
        return Loaded()


def _started(words: list[str], log: IO[bytes]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    except OSError as error:
        raise OptionError(f"cannot start the engine's command {words[0]!r}: {error.strerror}") from None
