"""One loaded model, whichever engine runs it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from onnxkit.errors import OnnxkitError

Feed: TypeAlias = Mapping[str, Any]
Outputs: TypeAlias = dict[str, Any]

REFERENCE = "onnx.reference"
OPENVINO = "openvino"
CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
_OUT_OF_MEMORY = re.compile("bad.alloc|failed to allocate|out of memory|cannot allocate|ALLOC_FAILED", re.IGNORECASE)


class RunError(OnnxkitError):
    """The runtime could not load or run a model."""

    feed = 0
    """How many feeds it ran before, where that is known."""
    is_loaded = False
    """Whether it is known to have failed only as it ran."""


class ResourceError(RunError):
    """A run took too long or too much memory, which says nothing about what it would have computed."""


class DeadlineError(ResourceError):
    pass


@dataclass(frozen=True)
class Runtime:
    """Where models run."""

    provider: str | None = None
    timeout: float = 30.0
    """In seconds, for a run of a model that has a Loop. Any other model ends by itself."""
    libraries: tuple[str, ...] = ()
    """Shared libraries with the kernels of custom ops."""
    is_for_small_models: bool = False
    """Their runs end before a second thread would wake."""
    threads: int | None = None
    """For each run. By default the engine chooses."""
    takes_turns: bool = False
    """Whether a session that is timed leaves the cores to the next one as soon as its run ends."""
    is_isolated: bool = False
    """Whether sessions run in a child process, since the model may crash them."""
    is_profiled: bool = False
    """Whether sessions time each node."""


@dataclass(frozen=True)
class NodeTime:
    node: str
    """Its name once the engine has optimised the model."""
    op: str
    ms: float
    """In one run of the model."""


class Session(Protocol):
    provider: str
    """The one that really runs, which is not always the one that was asked for."""

    def run(self, feed: Feed) -> Outputs: ...

    def close(self) -> None:
        """Give its memory back now, whoever still refers to it."""


@runtime_checkable
class ProfiledSession(Session, Protocol):
    def node_times(self) -> list[NodeTime]:
        """The medians of the runs so far. It can be asked once."""


def shapes_in(feed: Feed) -> dict[str, list[int]]:
    """As reports give them. What is no array has none."""
    return {name: list(getattr(data, "shape", ())) for name, data in feed.items()}


def spell_feed(shapes: Mapping[str, list[int]]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in shapes.items())


@contextmanager
def reporting_failure() -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except Exception as error:  # the runtimes' errors have no common base
        message = " ".join(str(error).split())
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(message):
            raise ResourceError("it ran out of memory") from error
        raise RunError(message[:400] or type(error).__name__) from error


def too_slow(deadline: float | None) -> DeadlineError:
    return DeadlineError(
        f"a run did not end within {deadline:g} s, so a Loop may never end on this data; --timeout allows longer"
    )
