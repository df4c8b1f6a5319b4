"""Models, with the way in which their user runs them. The package `workloads` has the ways that take several."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, Self

import onnx_ir as ir

from onnxkit.engines.session import Feed, Outputs, RunError, Runtime
from onnxkit.verify.emulation import with_rounding
from onnxkit.verify.executable import Executable


class Workload(ABC):
    """Checks know only this interface, so a single model, a chain and a decode loop all get the same ones."""

    does_not_run: ClassVar[str] = "the result does not run"
    """How a message says that it failed."""
    differs: ClassVar[str] = "output {!r} differs"
    """How a message says that an output of a result is not as this workload gives it."""
    outputs_name: ClassVar[str] = ""
    """What a message calls its outputs after "differs from", if that is not plain."""

    def __init__(self, models: Mapping[str, Executable]) -> None:
        self.models = dict(models)
        self.provider: str | None = None
        """The provider that really ran it last."""

    @abstractmethod
    def each_run(self, cases: Sequence[Feed], runtime: Runtime, optimize: bool = False) -> Iterator[Outputs]:
        """The outputs on each case. Raises RunError if a model does not load or run."""

    def run(self, cases: Sequence[Feed], runtime: Runtime, optimize: bool = False) -> list[Outputs]:
        return list(self.each_run(cases, runtime, optimize))

    @property
    def single(self) -> Executable | None:
        """The model whose own inputs and outputs are the workload's, if there is one. Checks can look inside it."""
        return None

    @property
    def random_outputs(self) -> list[str]:
        return [name for model in self.models.values() for name in model.random_outputs]

    def changed(self, change: Callable[[Executable], Executable]) -> Self:
        """The same workload, with each model changed."""
        other = copy.copy(self)
        other.models = {name: change(model) for name, model in self.models.items()}
        return other

    def rounded(self, half: ir.DataType) -> Self:
        """The same workload, as hardware that really rounds to the half type would run it."""
        return self.changed(lambda executable: Executable(with_rounding(executable.model, half)))


class Single(Workload):
    """One model, which runs once on each feed."""

    def __init__(self, model: Executable) -> None:
        super().__init__({"": model})

    @property
    def single(self) -> Executable:
        return self.models[""]

    def each_run(self, cases: Sequence[Feed], runtime: Runtime, optimize: bool = False) -> Iterator[Outputs]:
        with self.single.opened(runtime, optimize) as session:
            self.provider = session.provider
            for index, feed in enumerate(cases):
                try:
                    yield session.run(self.single.adapted(feed))
                except RunError as error:
                    error.feed, error.is_loaded = index, True
                    raise
