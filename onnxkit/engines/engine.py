"""The engine that a model is meant for, as onnxkit questions it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxkit.engines.session import Feed, Outputs, RunError


class RefusedError(RunError):
    """An engine does not take a model. The message is in the engine's own words."""


class CrashError(RefusedError):
    """An engine died, or did not answer in time."""


class UnrunnableError(RunError):
    """This machine cannot run a model that the engine has loaded, which says nothing against the model."""


@dataclass(frozen=True)
class Loaded:
    """What an engine makes of a model that it takes."""

    run: Callable[[Feed], Outputs] | None = None
    """Gives the outputs by name. None if the engine cannot run on this machine."""
    on_cpu: Sequence[str] = ()
    """The names of the nodes that an accelerator leaves to the CPU."""
    partitions: int = 1
    """The number of pieces in which the accelerator runs the model, which is 0 if it runs none of it."""

    @property
    def is_whole(self) -> bool:
        return not self.on_cpu and self.partitions <= 1


class Engine(ABC):
    """Loads a model file, or refuses it. Only `load` has to be written."""

    target = "onnx"
    """The target whose table says beforehand what the engine lacks."""
    precision = "float32"
    """The type in which it computes float32 tensors, which sets the tolerance: `float32` or `float16`."""

    is_the_reference = False
    """Whether it is the runtime whose numbers count as right, so that its crashes would end this process too."""

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def load(self, model: Path, feed: Feed) -> Loaded:
        """Raise RefusedError for a model that the engine does not take. `feed` shows typical sizes of the inputs."""

    def close(self) -> None:  # noqa: B027 (most engines hold nothing)
        """Give back whatever the last model holds."""


class PackagedEngine(Engine):
    """An engine that comes as a Python package, in the extra of the engine's name."""

    module: str
    distributions: tuple[str, ...]
    """The names under which pip may know it."""

    def version(self) -> str:
        from importlib import metadata

        installed = (found for name in self.distributions for found in metadata.distributions(name=name))
        return next((distribution.version for distribution in installed), "unknown")
